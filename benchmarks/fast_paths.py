"""What each fast path contributes: the same steps of vqa-rad, with one more path on each time. Needs no Ray."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import report, steps_of
from benchmarks.workloads import WORKLOADS
from tests import harness

PATHS = ["features", "packing", "shared_prefix", "label_logits", "fused_layers"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--cache", type=Path, help="a cache to reuse; default: a cold one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        harness.join_group(scratch)
        recipe = WORKLOADS["vqa-rad"].recipe(arguments.cache or Path(scratch, "cache"), 3) | {
            "output": f"{scratch}/run"
        }
        variants = {
            f"+ {PATHS[count - 1]}" if count else "none": [f"fast.{path}=false" for path in PATHS[count:]]
            for count in range(len(PATHS) + 1)
        }
        variants["LoRA on the last 5 layers"] = ["lora.last=35", "fast.lower_layers=false"]
        for visit in ("first", "later"):
            variants[f"+ lower_layers, {visit} visit"] = ["lora.last=35", "fast.lower_layers=true"]
        for name, overrides in variants.items():
            folder = harness.fit(recipe, f"train.max_steps={arguments.steps}", *overrides).folder
            steps = steps_of(folder)[1:]
            seconds = sum(step["seconds"] for step in steps) / sum(step["samples"] for step in steps)
            report(name, {"seconds_per_sample": seconds, "last_loss": f"{steps[-1]['loss']:.6f}"})


if __name__ == "__main__":
    main()
