"""Picks the predictions that a report shows, and finds what each was asked."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.shards import SampleSet, read_rows
from raytune_vlm.tasks.protocol import TaskPresenter
from raytune_vlm.tasks.steps import load_sample
from raytune_vlm.tasks.view import View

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


def choose_examples(file: str, scored: Scored | None) -> dict[str, list[Example]]:
    """By heading. Where the predictions cannot be ranked, a spread of them as text."""
    lines = [json.loads(line) for line in storage.read(file).splitlines()] if storage.exists(file) else []
    if scored and lines:
        try:
            return _ranked(lines, scored)
        except Exception:  # in a task's own code, which must not cost a finished run its result
            logging.getLogger(__name__).exception("The report's predictions could not be ranked or illustrated.")
    return {"Example predictions": [Example(line) for line in lines[:: len(lines) // (2 * _EACH) + 1]]}


def _ranked(lines: list[dict[str, Any]], scored: Scored) -> dict[str, list[Example]]:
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
            return Example(lines[at])
        return Example(lines[at], scored.task.illustrate(load_sample(*places[at]), lines[at]))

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
        named[line["id"]].append(at)
    whole = (name for name in named if len(named[name]) == len(rows[name]))
    return {at: place for name in whole for at, place in zip(named[name], rows[name], strict=True)}
