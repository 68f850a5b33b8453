"""Teaches SmolVLM to click, and sets its accuracy beside the untuned model's and the best constant click's."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import report, run_verb
from benchmarks.workloads import SHARED, SMOLVLM
from raytune_vlm.tasks.gui.demo import write_screens


def best_constant(boxes: list[list[float]]) -> float:
    """The most that one click, chosen with the answers in view, can hit. Some best click lies on boxes' edges."""
    left, top, right, bottom = np.array(boxes).T
    across = (left <= left[:, None]) & (left[:, None] <= right)
    down = (top <= top[:, None]) & (top[:, None] <= bottom)
    return float((across.astype(int) @ down.T).max() / len(boxes))


def data_of(name: str, folder: Path, screens: int) -> dict[str, Any]:
    if name == "screenagent":
        source = {"path": str(SHARED / "gui/screenagent/clicks"), "format": name}
        return {"train": [source], "validation_share": 0.3, "split_method": "rank"}
    counts = {"train": screens, "validation": 30}
    return {s: [{"path": str(write_screens(folder, s, count)), "format": "showui"}] for s, count in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["generated", "screenagent"])
    parser.add_argument("overrides", nargs="*", help="recipe keys to change")
    parser.add_argument("--screens", type=int, default=240)
    parser.add_argument("--folder", type=Path, help="keep the data, cache and run here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        recipe = {
            "task": "gui",
            "model": {"name": SMOLVLM, "processor": {"do_image_splitting": False}},
            "lora": {"rank": 16, "alpha": 32},
            "data": data_of(arguments.data, folder, arguments.screens) | {"cache": str(folder / "cache")},
            "train": {"epochs": 3, "global_batch_size": 12 if arguments.data == "generated" else 4, "lr": 1e-3},
            "eval": {"max_new_tokens": 16},
            "gui": {"vary_prompts": False, "image_position": "first"},
        }
        measured, result = run_verb("train", recipe, folder / arguments.data, *arguments.overrides)
        lines = (folder / arguments.data / "predictions.jsonl").read_text().splitlines()
    figures = {stage: result[stage] for stage in ("records", "before", "after")}
    constant = best_constant([json.loads(line)["box"] for line in lines])
    report(arguments.data, {**figures, "best_constant_click": constant, "seconds": measured.seconds})


if __name__ == "__main__":
    main()
