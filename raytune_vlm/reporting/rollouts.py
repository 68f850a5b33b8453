"""Picks the groups of rollouts that a report shows, and finds what each was asked."""

import json
import logging
import re
from dataclasses import replace
from typing import Any

from raytune_vlm import storage
from raytune_vlm.reporting.examples import Example, Scored
from raytune_vlm.tasks.steps import load_sample
from raytune_vlm.tasks.view import View

_GROUPS = 3  # of a step
_ROLLOUTS = 16  # of a group


def choose_groups(folder: str, steps: int, scored: Scored | None) -> dict[int, list[Example]]:
    """By step: the first, the middle and the last that were kept. A later one is left from an undone attempt."""
    named = (re.fullmatch(r"step-(\d+)\.jsonl", name) for name in storage.listing(folder))
    files = sorted((int(found[1]), found[0]) for found in named if found and int(found[1]) <= steps)
    chosen = dict(files[at] for at in (0, len(files) // 2, -1) if files)
    lines = {step: storage.read(storage.join(folder, name)).splitlines()[:_GROUPS] for step, name in chosen.items()}
    return {step: [_example(json.loads(line), scored) for line in some] for step, some in lines.items()}


def _example(line: dict[str, Any], scored: Scored | None) -> Example:
    line |= {"drawn": len(line["rollouts"]), "rollouts": line["rollouts"][:_ROLLOUTS]}
    try:
        return Example(line, _view(line, scored) if scored and scored.train else View())
    except Exception:  # in a task's own code, which must not cost a finished run its result
        logging.getLogger(__name__).exception("The report's rollouts could not be illustrated.")
        return Example(line)


def _view(line: dict[str, Any], scored: Scored) -> View:
    """Empty where the data has changed since the step, so that another record is in its place."""
    source, shard, row = line["place"]
    stored = load_sample(scored.train[source].shards[shard].uri, row)
    if stored.row["id"] != line["id"]:
        return View()
    sample = replace(stored, seed=tuple(line["seed"]), step=line["step"])
    return scored.task.illustrate_rollouts(sample, [one["text"] for one in line["rollouts"]])
