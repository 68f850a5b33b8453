"""Runs DPO and GRPO in TRL and then in raytune_vlm, from a cold cache, and prints the ratios of their whole times."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measure import describe_machine, report, run, run_verb, steps_of
from benchmarks.objectives.workloads import WORK
from raytune_vlm.jobs.ray.runtime import ALLOCATOR


def peer_seconds(name: str, file: Path, micro_batch: int, records: int) -> float:
    """Its start-up, and its work on some records scaled to the job. It gets our workers' allocator settings."""
    measured = run([sys.executable, "-m", "benchmarks.objectives.peer", name, file, micro_batch, records], ALLOCATOR)
    figures = json.loads(measured.output.splitlines()[-1])
    figures["start_up"] = measured.seconds - figures["timed"]
    report(f"{name}, TRL, {records} records in micro-batches of {micro_batch}", figures)
    return figures["start_up"] + figures["scaled"]


def compare(name: str, file: Path, peer: float) -> None:
    measured, result = run_verb("train", WORK[name].recipe(file, file.parent / "cache"), file.parent / "run")
    steps = steps_of(file.parent / "run")
    figures = {
        "trl_seconds": peer,
        "process_seconds": measured.seconds,
        "whole_process_ratio": peer / measured.seconds,
        "loop_seconds": sum(step["seconds"] for step in steps),
        "encoding_seconds": result["encoding_seconds"],
        "records": result["records"]["train"],
        "peak_gb": measured.peak_gb,
    }
    means = {key: fmean(step[key] for step in steps) for key in ("rollout_tokens", "zero_spread") if key in steps[0]}
    report(name, figures | means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--pairs", type=Path, help="for dpo-text: LLaMA-Factory's data/dpo_en_demo.json")
    parser.add_argument("--records", type=int, help="in the job; more make start-up count for less")
    parser.add_argument("--peer-records", type=int, help="that TRL is timed on; default: a step's")
    parser.add_argument("--peer-micro-batches", type=int, nargs="+", help="the fastest counts")
    parser.add_argument("--peer-only", action="store_true", help="to find TRL's best micro-batch")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORK):
        parser.error(f"there is no workload '{min(unknown)}'")
    if "dpo-text" in arguments.workloads and not arguments.pairs:
        parser.error("dpo-text needs --pairs")
    describe_machine()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            work, file = WORK[name], Path(scratch, "train.jsonl")
            work.write(file, arguments.pairs, arguments.records)
            sizes = arguments.peer_micro_batches or work.peer_sizes
            peer = min(peer_seconds(name, file, size, arguments.peer_records or work.batch_size) for size in sizes)
            if not arguments.peer_only:
                compare(name, file, peer)


if __name__ == "__main__":
    main()
