"""Runs the peers and then raytune_vlm from a cold cache, on the same work, and prints the ratios."""

import argparse
import itertools
import tempfile
from pathlib import Path

from benchmarks.measure import COMMAND, describe_machine, first_step, report, run, run_verb, steps_of
from benchmarks.peers import Peer, time_peers
from benchmarks.sweep import compare_sweep
from benchmarks.workloads import WORKLOADS

EPOCHS = {"vqa-rad": [3], "chartqa": [3, 1], "alpaca": [3]}


def compare(name: str, epochs: int, workers: int, peer: Peer, scratch: Path) -> None:
    recipe = WORKLOADS[name].recipe(scratch / "cache", epochs) | {"scale": {"workers": workers}}
    measured, result = run_verb("train", recipe, scratch / "cold")
    steps = steps_of(scratch / "cold")
    loop = sum(step["seconds"] for step in steps)
    theirs = peer.rate * sum(step["samples"] for step in steps)
    figures = {
        "peer_seconds": theirs,
        "loop_seconds": loop,
        "encoding_seconds": result["encoding_seconds"],
        "process_seconds": measured.seconds,
        "loop_plus_encoding_ratio": theirs / (loop + result["encoding_seconds"]),
        "whole_process_ratio": theirs / measured.seconds,
        "data_wait_share": sum(step["data_wait_seconds"] for step in steps) / loop,
        "peak_gb": measured.peak_gb,
        "losses_at_steps_1_2_last": [f"{step['loss']:.6f}" for step in (*steps[:2], steps[-1])],
    }
    if name == "vqa-rad" and workers == 1:
        again, _ = run_verb("train", recipe, scratch / "warm", "train.max_steps=2")
        for moment, at in first_step(scratch / "warm").items():
            ours, trl = at - again.started, peer.step_1[moment]
            figures[f"warm_seconds_to_{moment}_step_1"] = {"ours": ours, "trl": trl, "multiple": ours / trl}
    report(f"{name}, {epochs} epoch(s), {workers} worker(s)", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(EPOCHS))
    parser.add_argument("--peer-steps", type=int, default=2, help="steps that TRL is timed on")
    parser.add_argument("--peer-settings", nargs="+", help="names from benchmarks/peer_trl.py; the fastest counts")
    parser.add_argument("--swift", help="the Python of an environment with ms-swift, which then runs the text too")
    parser.add_argument("--workers", type=int, nargs="+", default=[1], help="ours, which share the same cores")
    parser.add_argument("--epochs", type=int, nargs="+", help="default: those of each workload's goals")
    parser.add_argument("--sweep", action="store_true", help="also tune vqa-rad, as benchmarks/sweep.py does")
    arguments = parser.parse_args()
    describe_machine()
    report("--help", {"seconds": run([*COMMAND, "--help"]).seconds})
    for name in arguments.workloads:
        peer = time_peers(name, arguments.peer_settings, arguments.peer_steps, arguments.swift)
        for epochs, workers in itertools.product(arguments.epochs or EPOCHS[name], arguments.workers):
            with tempfile.TemporaryDirectory() as scratch:
                compare(name, epochs, workers, peer, Path(scratch))
        if arguments.sweep and name == "vqa-rad":
            compare_sweep("none", peer.rate)


if __name__ == "__main__":
    main()
