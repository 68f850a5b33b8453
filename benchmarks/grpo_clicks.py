"""From a briefly tuned SmolVLM, GRPO beside more supervised steps, by their click accuracy on drawn screens."""

import argparse
import functools
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from benchmarks.measure import report, run_verb, steps_of
from raytune_vlm.tasks.gui.demo import quartered, write_grpo_demo, write_quarters, write_screens

TEST_SCREENS = 40


def recipes(folder: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The GRPO demo's phases as runs of their own: the first, and each way to go on from it."""
    demo = yaml.safe_load(write_grpo_demo(folder))
    unseen = functools.partial(quartered, write_quarters(folder / "data"))
    test = write_screens(folder / "data", "test", TEST_SCREENS, unseen, type_size=44)
    demo["data"] |= {"test": [{"path": str(test), "format": "showui"}], "cache": str(folder / "cache")}
    demo["eval"]["before"], demo["fast"] = False, {"features": True}
    first, second = (demo["train"] | phase for phase in demo["train"].pop("phases"))
    objective, model = second.pop("objective"), demo["model"] | {"init_from": str(folder / "sft")}
    return demo | {"train": first}, {
        "grpo": demo | {"model": model, "train": second, "objective": objective},
        "more-sft": demo | {"model": model, "train": second | {"lr": first["lr"]}},
    }


def measure(recipe: dict[str, Any], folder: Path, *overrides: str) -> float:
    _, result = run_verb("train", recipe, folder, *overrides)
    scores = {"validation": result["after"]["click_accuracy"], "test": result["test"]["click_accuracy"]}
    cost = {"steps": result["steps"], "loop_seconds": sum(line["seconds"] for line in steps_of(folder))}
    report(folder.name, {**scores, "records": result["records"], **cost})
    return scores["test"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="recipe keys to change in every run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ways", nargs="+", choices=["grpo", "more-sft"], default=["grpo", "more-sft"])
    parser.add_argument("--folder", type=Path, help="keep the data, cache and runs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        start, onward = recipes(folder)
        measure(start, folder / "sft", *arguments.overrides)
        for way in arguments.ways:
            scores = [
                measure(onward[way], folder / f"{way}-{seed}", f"train.seed={seed}", *arguments.overrides)
                for seed in arguments.seeds
            ]
            report(way, {"mean_test": fmean(scores)})


if __name__ == "__main__":
    main()
