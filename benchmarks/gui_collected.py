"""What the benchmarks on collected GUI data share: their arguments, the collection, and a shipped recipe's run."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gui_clicks import best_constant
from benchmarks.measure import COMMAND, run, run_verb
from raytune_vlm import load_recipe
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.gui.geometry import Place, centre, inside

PIPELINES = Path(__file__).parents[1] / "pipelines"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help="keeps the data, cache and runs")
    parser.add_argument("overrides", nargs="*", help="recipe keys to change")
    parser.add_argument("--name", default="run", help="of the run, to try other keys on the same data and features")
    return parser


def collected(folder: Path, *options: Any) -> dict[str, Any]:
    """Its summary. A collection that is there already is used as it is."""
    if not (summary := folder / "collection.json").exists():
        run([*COMMAND, "collect", folder, *options])
    return json.loads(summary.read_text())


def shipped(name: str, folder: Path, *overrides: str) -> Recipe:
    """From a copy in `folder`, so that its relative paths lead to `folder/data`."""
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / f"{name}.yaml").write_text((PIPELINES / f"{name}.yaml").read_text())
    return load_recipe(file, [f"data.cache={folder}/cache", *overrides])


def trained(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """result.json. Beside the folder is its recipe, which `evaluate` takes for the untuned model."""
    return run_verb("train", recipe.to_dict(), folder)[1]


def constant_click(lines: list[dict[str, Any]]) -> float:
    return best_constant([line["box"] for line in lines if "box" in line])


def newly_named(training: list[dict[str, Any]], lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The predictions for names that no training element has, which the model can only find by looking."""
    known = {element["instruction"] for record in training for element in record["element"]}
    return [line for line in lines if line["query"] not in known]


def likeliest_point(boxes: Sequence[Place]) -> Place:
    """The centre of one of them that lies in the most; without any, the screen's."""
    return max(map(centre, boxes), key=lambda at: sum(inside(at, box) for box in boxes), default=[0.5, 0.5])
