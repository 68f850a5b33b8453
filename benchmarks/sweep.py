"""A 6-trial, 2-epoch sweep of SmolVLM on vqa-rad, without and with ASHA, against six TRL runs at TRL's rate."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.against_trl import TRIED, peer_rates
from benchmarks.measure import report, run_verb
from benchmarks.workloads import WORKLOADS
from raytune_vlm.jobs.ray.runtime import cores

TRIALS, EPOCHS = 6, 2
SPACE = {"train.lr": {"loguniform": [2e-5, 2e-3]}, "lora.rank": {"choice": [4, 8, 16]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-steps", type=int, default=2)
    parser.add_argument("--peer-settings", nargs="+", default=TRIED["vqa-rad"])
    parser.add_argument("--concurrency", type=int, default=cores(), help="trials at a time; default: one a core")
    arguments = parser.parse_args()
    rate = min(peer_rates("vqa-rad", arguments.peer_settings, arguments.peer_steps).values())
    report("TRL", {"seconds_per_sample": rate})
    for scheduler in ("none", "asha"):
        with tempfile.TemporaryDirectory() as scratch:
            recipe = WORKLOADS["vqa-rad"].recipe(Path(scratch, "cache"), EPOCHS)
            recipe["data"] |= {"validation_share": 0.2, "split_method": "rank"}
            recipe["tune"] = {"metric": "exact_match", "trials": TRIALS, "scheduler": scheduler, "space": SPACE}
            recipe["tune"]["concurrency"] = arguments.concurrency
            if scheduler == "asha":  # it can stop a trial only where there is an evaluation
                recipe["eval"]["every"] = 12
            measured, result = run_verb("tune", recipe, Path(scratch, "sweep"))
        peer = rate * TRIALS * EPOCHS * result["records"]["train"]
        trials = [
            (t["id"], t["status"], t["steps"], t["metrics"]["exact_match"], t["params"]) for t in result["trials"]
        ]
        figures = {"seconds": measured.seconds, "trl_seconds": peer, "ratio": peer / measured.seconds}
        report(f"scheduler {scheduler}", {**figures, "peak_gb": measured.peak_gb, "trials": trials})


if __name__ == "__main__":
    main()
