"""Does grouping an image's questions into one step cost quality? Trains on vqa-rad with a fifth of the images held out."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import report, run_verb, steps_of
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="recipe keys to change, such as model.quantization=nf4")
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, help="a cache to reuse; default: a cold one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recipe = WORKLOADS["vqa-rad"].recipe(arguments.cache or Path(scratch, "cache"), epochs=3)
        recipe["data"]["validation_share"] = 0.2
        for size in arguments.group_sizes:
            scores = []
            for seed in arguments.seeds:
                folder = Path(scratch, f"group-{size}-seed-{seed}")
                changes = f"train.group_size={size}", f"train.seed={seed}", *arguments.overrides
                measured, result = run_verb("train", recipe, folder, *changes)
                scores.append(result["after"])
                times = {"seconds": measured.seconds, "loop_seconds": sum(step["seconds"] for step in steps_of(folder))}
                report(
                    folder.name,
                    {"before": result["before"], "after": result["after"], **times, "peak_gb": measured.peak_gb},
                )
            report(f"group-{size}", {name: statistics.fmean(one[name] for one in scores) for name in scores[0]})


if __name__ == "__main__":
    main()
