"""Trains on vqa-rad with a fifth of the images held out, for each group size and seed. Needs no Ray."""

import argparse
import gc
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import report
from benchmarks.workloads import WORKLOADS
from tests import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="recipe keys to change, such as model.quantization=nf4")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, help="a cache to reuse; default: a cold one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        harness.join_group(scratch)
        recipe = WORKLOADS["vqa-rad"].recipe(arguments.cache or Path(scratch, "cache"), arguments.epochs)
        recipe["data"] |= {"validation_share": 0.2, "split_method": "rank"}
        recipe["output"] = f"{scratch}/run"
        for size in arguments.group_sizes:
            scores = []
            for seed in arguments.seeds:
                run = harness.fit(recipe, f"train.group_size={size}", f"train.seed={seed}", *arguments.overrides)
                scores.append(run.result["after"])
                stages = {stage: run.result[stage] for stage in ("before", "after")}
                report(f"group size {size}, seed {seed}", {**stages, "loop_seconds": sum(run.curve("seconds"))})
                del run
                gc.collect()
            report(f"group size {size}", {name: statistics.fmean(one[name] for one in scores) for name in scores[0]})


if __name__ == "__main__":
    main()
