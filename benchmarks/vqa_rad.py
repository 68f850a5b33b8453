"""A whole job from a cold cache: SmolVLM for 3 epochs on vqa-rad, with a fifth of the images held out."""

import tempfile
from pathlib import Path

from benchmarks.measure import report, run_verb
from benchmarks.workloads import WORKLOADS


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        recipe = WORKLOADS["vqa-rad"].recipe(Path(scratch, "cache"), epochs=3)
        split = "data.validation_share=0.2", "data.split_method=rank"
        measured, result = run_verb("train", recipe, Path(scratch, "run"), *split)
    figures = {"seconds": measured.seconds, "peak_gb": measured.peak_gb, "in_mlflow": result["tracking"]["delivered"]}
    report("vqa-rad", {**figures, "before": result["before"], "after": result["after"]})


if __name__ == "__main__":
    main()
