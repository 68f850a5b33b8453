"""Prepares and streams 20,000 and 200,000 small records, from JSONL and from Parquet."""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pyarrow.json
import pyarrow.parquet

from benchmarks.measure import report, run
from raytune_vlm.jobs.prepare.splits import read_splits, training_plan
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.steps import StepMaker

BATCH_SIZE = 256


def measure(file: Path, model: str, stream: bool) -> dict[str, float]:
    """Runs in a process of its own, which is the driver."""
    from raytune_vlm.jobs.ray.datasets import stream_steps

    data = {"train": [{"path": str(file), "format": "pairs"}], "cache": f"{file}.cache"}
    recipe = load_recipe({"model": {"name": model}, "data": data, "train": {"global_batch_size": BATCH_SIZE}})
    memory, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            memory.append(psutil.Process().memory_info().rss)

    with Runtime(recipe.scale) as runtime:
        runtime.start()
        threading.Thread(target=watch).start()
        started, task = time.perf_counter(), recipe.make_task()
        splits = read_splits(task, recipe.data, runtime, lambda event: None)
        done.set()
        figures = {"prepare_seconds": time.perf_counter() - started, "driver_peak_mb": max(memory) / 1e6}
        if not stream:
            return figures
        plan = training_plan(recipe, task, splits)
        steps, started = plan.steps, time.perf_counter()

        def read(first: int, last: int) -> int:
            maker = StepMaker(task, plan, 0, 1, 4096, training=True)
            return sum(len(step.samples) for step in stream_steps(maker, range(first, last + 1), loaders=2))

        if read(1, steps) != splits.counts()["train"]:
            sys.exit("the stream lost or repeated samples")
        figures["stream_seconds"] = time.perf_counter() - started
        for name, first in (("0", 1), ("90", int(0.9 * steps))):
            times = []
            for _ in range(5):
                started = time.perf_counter()
                read(first, first)
                times.append(time.perf_counter() - started)
            figures[f"first_step_at_{name}_percent_seconds"] = sorted(times)[2]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        file, model = arguments.measure
        return print(json.dumps(measure(Path(file), model, stream=file.endswith("jsonl"))))
    from tests import tiny

    with tempfile.TemporaryDirectory() as scratch:
        model, rng = tiny.save_model("llama", Path(scratch, "model")), random.Random(0)
        for count in arguments.records:
            lines = Path(scratch, f"{count}.jsonl")
            with lines.open("w") as out:
                for _ in range(count):
                    prompt, response = (" ".join(rng.choices(tiny.WORDS, k=words)) for words in (12, 4))
                    print(json.dumps({"prompt": prompt, "response": response}), file=out)
            pyarrow.parquet.write_table(pyarrow.json.read_json(lines), lines.with_suffix(".parquet"), 10_000)
            for file in (lines, lines.with_suffix(".parquet")):
                output = run([sys.executable, "-m", "benchmarks.scale", "--measure", file, model]).output
                report(file.name, json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    main()
