"""Runs TRL and then raytune_vlm from a cold cache, on the same work, and prints the ratios."""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import describe_machine, report, run, run_verb, steps_of
from benchmarks.workloads import WORKLOADS
from raytune_vlm.jobs.ray.runtime import ALLOCATOR

EPOCHS = {"vqa-rad": [3], "chartqa": [3, 1], "alpaca": [3]}
TRIED = {"vqa-rad": ["micro-2", "micro-4"], "chartqa": ["micro-2", "micro-4"], "alpaca": ["micro-1", "by-length-4"]}


def peer_rates(name: str, settings: list[str], steps: int) -> dict[str, float]:
    """TRL's seconds a sample under each setting. It gets the same allocator settings as our workers."""
    outputs = {
        s: run([sys.executable, "-m", "benchmarks.peer_trl", name, s, steps], ALLOCATOR).output for s in settings
    }
    return {setting: json.loads(text.splitlines()[-1])["seconds_per_sample"] for setting, text in outputs.items()}


def compare(name: str, epochs: int, rates: dict[str, float], scratch: Path, warm: bool, workers: int = 1) -> None:
    recipe = WORKLOADS[name].recipe(scratch / "cache", epochs) | {"scale": {"workers": workers}}
    measured, result = run_verb("train", recipe, scratch / "cold")
    steps = steps_of(scratch / "cold")
    loop = sum(step["seconds"] for step in steps)
    peer = min(rates.values()) * sum(step["samples"] for step in steps)
    figures = {
        "trl_seconds_per_sample": rates,
        "trl_seconds": peer,
        "loop_seconds": loop,
        "encoding_seconds": result["encoding_seconds"],
        "process_seconds": measured.seconds,
        "loop_plus_encoding_ratio": peer / (loop + result["encoding_seconds"]),
        "whole_process_ratio": peer / measured.seconds,
        "data_wait_share": sum(step["data_wait_seconds"] for step in steps) / loop,
        "peak_gb": measured.peak_gb,
    }
    if warm:
        again, _ = run_verb("train", recipe, scratch / "warm", "train.max_steps=2")
        figures["warm_seconds_to_finish_step_1"] = steps_of(scratch / "warm")[0]["time"] - again.started
    report(f"{name}, {epochs} epoch(s), {workers} worker(s)", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(EPOCHS))
    parser.add_argument("--peer-steps", type=int, default=2, help="steps that TRL is timed on")
    parser.add_argument("--peer-settings", nargs="+", help="names from benchmarks/peer_trl.py; the fastest counts")
    parser.add_argument("--workers", type=int, nargs="+", default=[1], help="ours, which share the same cores")
    parser.add_argument("--epochs", type=int, nargs="+", help="default: those of each workload's goals")
    arguments = parser.parse_args()
    describe_machine()
    report("--help", {"seconds": run([sys.executable, "-m", "raytune_vlm", "--help"]).seconds})
    for name in arguments.workloads:
        rates = peer_rates(name, arguments.peer_settings or TRIED[name], arguments.peer_steps)
        for epochs, workers in itertools.product(arguments.epochs or EPOCHS[name], arguments.workers):
            with tempfile.TemporaryDirectory() as scratch:
                compare(name, epochs, rates, Path(scratch), name == "vqa-rad" and workers == 1, workers)


if __name__ == "__main__":
    main()
