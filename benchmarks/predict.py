"""Predicts for 10,000 and 100,000 chats with a tiny model, and kills an actor and then the job during the larger."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

import raytune_vlm
from benchmarks.measure import COMMAND, describe_machine, report
from raytune_vlm.jobs.predict.parts import ON_CPU
from tests import harness, tiny

CHECKED = 500  # answers that are compared with a Predictor's


def record(number: int) -> dict[str, Any]:
    text = " ".join(random.Random(number).choices(tiny.WORDS, k=4))
    return {"id": number, "messages": [{"role": "user", "content": text}]}


def actor_of(driver: psutil.Process) -> psutil.Process:
    return next(child for child in driver.children(recursive=True) if "_Actor" in " ".join(child.cmdline()))


def attempt(command: list[str], parts: Path, kills: dict[str, int]) -> float:
    """Kills the `actor` or the `job` once there are so many parts. Returns the driver's highest resident MB."""
    process, peak = subprocess.Popen(command), 0
    driver = psutil.Process(process.pid)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, driver.memory_info().rss)
        written = len(list(parts.glob("*/*.json"))) if kills else 0
        for victim in [name for name, at in kills.items() if written >= at]:
            (driver if victim == "job" else actor_of(driver)).kill()
            report(f"killed the {victim}", {"parts_written": written})
            del kills[victim]
        time.sleep(1 if kills else 0.1)
    if kills:
        sys.exit("the job ended before every kill was made")
    return peak / 1e6


def measure(folder: Path, recipe: str, count: int, killed: bool, workers: int) -> None:
    file, output, parts = folder / f"{count}.jsonl", folder / f"{count}.parquet", count // ON_CPU.samples
    file.write_text("".join(json.dumps(record(number)) + "\n" for number in range(count)))
    command = [*COMMAND, "predict", recipe, f"scale.workers={workers}"]
    command += ["--input", str(file), "--output", str(output)]
    plans, started = [{"actor": parts // 20, "job": parts // 10}, {}] if killed else [{}], time.time()
    peaks = [attempt(command, Path(f"{output}.job/parts"), kills) for kills in plans]
    seconds, found = time.time() - started, pq.read_table(output).to_pydict()
    times, some = Counter(found["id"]), range(0, count, max(count // CHECKED, 1))
    expected = raytune_vlm.load_predictor(recipe).predict(list(map(record, some)))
    figures = {
        "seconds": seconds,
        "driver_peak_mb": peaks,
        "lost": count - len(times),
        "doubled": sum(times.values()) - len(times),
        "in_order": found["id"] == list(range(count)),
        "checked": len(some),
        "as_the_predictor": sum(found["prediction"][at] == one.value for at, one in zip(some, expected, strict=True)),
    }
    report(f"{count} records", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000, help="of the unbroken job; 0 leaves it out")
    parser.add_argument("--killed", type=int, default=100_000, help="records of the job that is killed")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder, source = Path(scratch), {"path": "unused.jsonl", "format": "messages"}
        tree = {"model": {"name": tiny.save_model("llama", folder / "model")}, "eval": {"max_new_tokens": 2}}
        recipe = harness.write_recipe(tree | {"data": {"train": [source]}}, folder / "recipe.yaml")
        for count, killed in ((arguments.records, False), (arguments.killed, True)):
            if count:
                measure(folder, recipe, count, killed, arguments.workers)


if __name__ == "__main__":
    main()
