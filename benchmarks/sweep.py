"""A 6-trial, 2-epoch sweep of SmolVLM on vqa-rad, without and with ASHA, against six TRL runs at TRL's rate."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measure import first_step, report, run_verb
from benchmarks.peers import time_peers
from benchmarks.workloads import WORKLOADS
from raytune_vlm.jobs.ray.runtime import cores
from raytune_vlm.training.journal import read_metrics

TRIALS, EPOCHS = 6, 2
SPACE = {"train.lr": {"loguniform": [2e-5, 2e-3]}, "lora.rank": {"choice": [4, 8, 16]}}


def mean_gap(trials: list[Path], concurrency: int) -> float:
    """From the last thing that a trial recorded to the first step of the one that took its place."""
    ends = sorted(read_metrics(str(trial))[-1]["time"] for trial in trials)
    starts = sorted(first_step(trial)["begin"] for trial in trials)
    return fmean(start - end for start, end in zip(starts[concurrency:], ends, strict=False))


def compare_sweep(scheduler: str, rate: float, concurrency: int | None = None) -> None:
    concurrency = min(concurrency or cores(), TRIALS)
    with tempfile.TemporaryDirectory() as scratch:
        recipe, sweep = WORKLOADS["vqa-rad"].recipe(Path(scratch, "cache"), EPOCHS), Path(scratch, "sweep")
        recipe["data"] |= {"validation_share": 0.2, "split_method": "rank"}
        if scheduler == "asha":  # it can stop a trial only where there is an evaluation
            recipe["eval"]["every"] = 12
        tune = {"metric": "exact_match", "trials": TRIALS, "scheduler": scheduler, "space": SPACE}
        measured, result = run_verb("tune", recipe | {"tune": tune | {"concurrency": concurrency}}, sweep)
        peer = rate * TRIALS * EPOCHS * result["records"]["train"]
        figures = {"seconds": measured.seconds, "trl_seconds": peer, "ratio": peer / measured.seconds}
        folders = [sweep / "trials" / trial["id"] for trial in result["trials"]]
        lines = [line for folder in folders for line in read_metrics(str(folder))]
        figures["trials_training_seconds"] = sum(line["seconds"] for line in lines if "loss" in line)
        figures["trials_scoring_seconds"] = sum(line["seconds"] for line in lines if "validation" in line)
        if concurrency < TRIALS:  # beside a start of new processes that has nothing to prepare, encode or score
            again, _ = run_verb("train", recipe, Path(scratch, "alone"), "train.max_steps=1")
            gap, start = mean_gap(folders, concurrency), first_step(Path(scratch, "alone"))["begin"] - again.started
            figures |= {"gap_seconds": gap, "start_seconds": start, "gap_share": gap / start}
    trials = [(t["id"], t["status"], t["steps"], t["metrics"]["exact_match"], t["params"]) for t in result["trials"]]
    report(f"sweep, scheduler {scheduler}", {**figures, "peak_gb": measured.peak_gb, "trials": trials})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-steps", type=int, default=2)
    parser.add_argument("--peer-settings", nargs="+")
    parser.add_argument("--concurrency", type=int, help="trials at a time; default: one a core")
    parser.add_argument("--schedulers", nargs="+", default=["none", "asha"])
    arguments = parser.parse_args()
    rate = time_peers("vqa-rad", arguments.peer_settings, arguments.peer_steps).rate
    for scheduler in arguments.schedulers:
        compare_sweep(scheduler, rate, arguments.concurrency)


if __name__ == "__main__":
    main()
