"""Runs a command and measures it, together with every process it starts."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

import raytune_vlm
from raytune_vlm.training.journal import read_metrics

COMMAND = [sys.executable, "-m", "raytune_vlm"]


@dataclass
class Measured:
    started: float
    seconds: float
    peak_gb: float  # proportional set size, so that shared libraries count once
    driver_gb: float
    output: str
    worker_gb: float  # the highest resident size that any training worker reached


def _workers_peak(process: psutil.Process) -> int:
    if not process.name().startswith("ray::RayTrainW"):
        return 0
    found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def run(command: Sequence[Any], environment: Mapping[str, str] | None = None) -> Measured:
    started, peak, driver, worker = time.time(), 0, 0, 0
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env={**os.environ, **(environment or {})}
    )
    watched = psutil.Process(process.pid)
    while True:
        try:
            output = process.communicate(timeout=5)[0]  # reading memory maps takes CPU from what is measured
            break
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error, OSError):
                family = [watched, *watched.children(recursive=True)]
                worker = max(worker, *map(_workers_peak, family))
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
                driver = max(driver, watched.memory_info().rss)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output}")
    return Measured(started, time.time() - started, peak / 1e9, driver / 1e9, output, worker / 1e9)


def run_verb(verb: str, recipe: Mapping[str, Any], folder: Path, *overrides: str) -> tuple[Measured, dict[str, Any]]:
    """Run the command on a recipe whose output is `folder`, and return its result.json too."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    file = folder.with_suffix(".yaml")
    file.write_text(yaml.safe_dump({**recipe, "output": str(folder)}))
    measured = run([*COMMAND, verb, file, *overrides])
    return measured, json.loads((folder / "result.json").read_text())


def evaluated(model: Path, output: Path, split: str, *overrides: str) -> list[dict[str, Any]]:
    """The lines of its predictions or episodes, which are kept for the next call."""
    if not output.exists():
        run([*COMMAND, "evaluate", model, *overrides, "--split", split, "--output", output])
    return lines_of(output)


def lines_of(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def worker_memory(recipe: Path, measured: Measured, *overrides: str) -> dict[str, float]:
    """What `check` expects a worker to need, and what one took."""
    with redirect_stdout(sys.stderr):
        estimate = sum(raytune_vlm.check(recipe, overrides)["memory"]["bytes"].values())
    return {"estimated_worker_gb": estimate / 1e9, "worker_gb": measured.worker_gb}


def steps_of(folder: Path) -> list[dict[str, Any]]:
    return [line for line in read_metrics(str(folder)) if "loss" in line]


def first_step(folder: Path) -> dict[str, float]:
    """The times at which a run would "begin" and "finish" it."""
    line = steps_of(folder)[0]
    return {"begin": line["time"] - line["seconds"], "finish": line["time"]}


def report(name: str, figures: Mapping[str, Any]) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps({"benchmark": name, **rounded}), flush=True)


def describe_machine() -> None:
    report(
        "machine",
        {"cores": psutil.cpu_count(), "memory_gb": psutil.virtual_memory().total / 1e9, "arch": platform.machine()},
    )
