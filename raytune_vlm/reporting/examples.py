"""Picks the predictions that a report shows, and finds what each was asked."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.shards import SampleSet, read_rows
from raytune_vlm.tasks.protocol import TaskPresenter
from raytune_vlm.tasks.steps import load_sample
from raytune_vlm.tasks.view import View

Line = dict[str, Any]
_EACH = 6  # of the best, and of the worst


@dataclass(frozen=True)
class Scored:
    """What a run's predictions.jsonl and its rollouts were made from."""

    task: TaskPresenter
    validation: Sequence[SampleSet]
    train: Sequence[SampleSet] = ()


@dataclass(frozen=True)
class Example:
    line: Mapping[str, Any]
    view: View = field(default_factory=View)
    untuned: Mapping[str, Any] | None = None  # the same sample's line from before training


def choose_examples(file: str, scored: Scored | None, untuned: str = "") -> dict[str, list[Example]]:
    """By heading. Where the predictions cannot be ranked, a spread of them as text."""
    lines = _lines(file)
    before = _paired(lines, _lines(untuned) if untuned else [])
    if scored and lines:
        try:
            return _ranked(lines, before, scored)
        except Exception:  # in a task's own code, which must not cost a finished run its result
            logging.getLogger(__name__).exception("The report's predictions could not be ranked or illustrated.")
    spread = range(0, len(lines), len(lines) // (2 * _EACH) + 1)
    return {"Example predictions": [Example(lines[at], untuned=before.get(at)) for at in spread]}


def _lines(file: str) -> list[Line]:
    return [json.loads(line) for line in storage.read(file).splitlines()] if storage.exists(file) else []


def _paired(lines: Sequence[Line], untuned: Sequence[Line]) -> dict[int, Line]:
    """By place, since ids may repeat. There are none if the run went on with other samples."""
    same = [(one["id"], one.get("target")) for one in lines] == [(one["id"], one.get("target")) for one in untuned]
    return dict(enumerate(untuned)) if same else {}


def _with_untuned(view: View, before: View) -> View:
    """Each image also gets the places that the untuned model named on it."""
    figures = list(view.figures)
    for at, (figure, earlier) in enumerate(zip(view.figures, before.figures, strict=False)):
        marks = [replace(mark, role="untuned") for mark in earlier.marks if figure.image and mark.role == "prediction"]
        figures[at] = replace(figure, marks=[*marks, *figure.marks])
    return replace(view, figures=figures)


def _ranked(lines: list[Line], before: Mapping[int, Line], scored: Scored) -> dict[str, list[Example]]:
    """A sample without a target cannot be ranked, and is shown only where none has one."""
    places = _places(lines, scored.validation)
    answered = {at: scored.task.sort_key(line) for at, line in enumerate(lines) if line["target"] is not None}
    keys = answered or dict.fromkeys(range(len(lines)), ())
    # Equal ones are taken from all over the split, since neighbours are usually about one picture.
    order = sorted(keys, key=lambda at: (keys[at], at * 0.618034 % 1))
    worst = order[: min(_EACH, len(order) // 2)]
    best = order[len(worst) :][::-1][:_EACH]

    def example(at: int) -> Example:
        if at not in places:
            return Example(lines[at], untuned=before.get(at))
        view = scored.task.illustrate(sample := load_sample(*places[at]), lines[at])
        if at in before:
            view = _with_untuned(view, scored.task.illustrate(sample, before[at]))
        return Example(lines[at], view, before.get(at))

    if keys[order[0]] == keys[order[-1]]:
        heading = "Predictions, which all score the same" if answered else "Example predictions"
        return {heading: [example(at) for at in sorted(worst + best)]}
    return {"Worst predictions": list(map(example, worst)), "Best predictions": list(map(example, best))}


def _places(lines: Sequence[Mapping[str, Any]], sets: Sequence[SampleSet]) -> dict[int, tuple[str, int]]:
    """Each line's shard and row. Ids may repeat, so a line is placed only if every row with its id was scored."""
    rows: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for shard in (shard for one in sets for shard in one.shards):
        ids = read_rows(shard.uri, ["id"])[0].to_pylist()
        for row in shard.rows().tolist():
            rows[ids[row]].append((shard.uri, row))
    named: dict[str, list[int]] = defaultdict(list)
    for at, line in enumerate(lines):
        if line.get("turn", 1) == 1:
            named[line["id"].removesuffix("#1") if "turn" in line else line["id"]].append(at)
    whole = (name for name in named if len(named[name]) == len(rows[name]))
    first = {at: place for name in whole for at, place in zip(named[name], rows[name], strict=True)}
    starts = (at - line.get("turn", 1) + 1 for at, line in enumerate(lines))  # a row's turns follow each other
    return {at: first[start] for at, start in enumerate(starts) if start in first}
