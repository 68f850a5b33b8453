"""Collects real pages, trains pipelines/gui-pages.yaml on them, and scores clicks on pages and sites it never saw."""

import json
from pathlib import Path
from typing import Any

from benchmarks.gui_collected import (
    collected,
    constant_click,
    likeliest_point,
    newly_named,
    parser_for,
    shipped,
    trained,
)
from benchmarks.measure import evaluated, lines_of, report
from raytune_vlm.tasks.gui.scores import score


def compare(name: str, untuned: list[dict[str, Any]], tuned: list[dict[str, Any]]) -> None:
    figures = {"untuned": score(untuned)["click_accuracy"], "best_constant_click": constant_click(tuned)}
    report(name, {"clicks": len(tuned), **figures, "trained": score(tuned)["click_accuracy"]})


def usual_place(training: list[dict[str, Any]], lines: list[dict[str, Any]]) -> float:
    """Without looking: click where that name was most often hit in training. Sites repeat their menus."""
    boxes: dict[str, list[list[float]]] = {}
    for element in (element for record in training for element in record["element"]):
        boxes.setdefault(element["instruction"], []).append(element["bbox"])
    asked = {line["query"] for line in lines} & boxes.keys()
    guesses = {name: str([round(share, 3) for share in likeliest_point(boxes[name])]) for name in asked}
    relative = {"coordinates": "relative", "span": [1, 1]}
    return score([line | relative | {"prediction": guesses.get(line["query"], "")} for line in lines])["click_accuracy"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--html", action="append", required=True, help="a site to train on; may be repeated")
    parser.add_argument("--unseen", action="append", required=True, help="a site to test on; may be repeated")
    parser.add_argument("--screenagent", type=Path, help="a folder of ScreenAgent's tasks")
    parser.add_argument("--pages", type=int, default=80, help="of each site")
    parser.add_argument("--screens", type=int, default=2, help="of each page")
    parser.add_argument("--phrases", type=int, default=32, help="of each training screenshot")
    parser.add_argument("--viewport", default="384x288")
    parser.add_argument("--workers", type=int, default=2, help="that collect")
    arguments = parser.parse_intermixed_args()
    folder, run = arguments.folder, arguments.folder / arguments.name
    options = [f"--{key}={site}" for key in ("html", "unseen") for site in getattr(arguments, key)]
    options += [f"--{key}={getattr(arguments, key)}" for key in ("pages", "screens", "phrases", "viewport", "workers")]
    report("collected", collected(folder / "data/pages", *options, "--zoom=1.5")["counts"])
    result = trained(shipped("gui-pages", folder, *arguments.overrides), run)
    report("training", {key: result[key] for key in ("records", "steps", "seconds")})
    held_out, untuned = lines_of(run / "predictions.jsonl"), run.with_suffix(".yaml")
    compare("held-out pages", before := lines_of(run / "untuned_predictions.jsonl"), held_out)
    training = lines_of(folder / "data/pages/metadata/elements-train.jsonl")
    report("held-out pages, by name alone", {"click_accuracy": usual_place(training, held_out)})
    named = training + lines_of(folder / "data/pages/metadata/phrases-train.jsonl")
    compare("held-out pages, new names", newly_named(named, before), newly_named(named, held_out))
    unseen = lines_of(run / "test_predictions.jsonl")
    compare("unseen sites", evaluated(untuned, folder / "untuned-test.jsonl", "test"), unseen)
    if arguments.screenagent:
        source = f"data.test={json.dumps([{'path': str(arguments.screenagent.absolute()), 'format': 'screenagent'}])}"
        sides = (untuned, folder / "untuned-screenagent.jsonl"), (run, run / "screenagent.jsonl")
        compare("ScreenAgent", *(evaluated(model, file, "test", source) for model, file in sides))


if __name__ == "__main__":
    main()
