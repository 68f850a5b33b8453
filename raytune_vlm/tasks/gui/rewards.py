"""The built-in rewards of a GUI agent. Each is a score of one line of predictions."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from raytune_vlm.lm.thoughts import without_thoughts
from raytune_vlm.tasks.gui import scores
from raytune_vlm.tasks.gui.actions import POINTING
from raytune_vlm.tasks.gui.answers import parse_actions
from raytune_vlm.tasks.gui.geometry import centre, divided
from raytune_vlm.tasks.protocol import BuiltInReward
from raytune_vlm.tasks.text_rewards import likeness

Line = Mapping[str, Any]


def _click(line: Line) -> float | None:
    hit = scores.mark(line).get("click_accuracy")
    return None if hit is None else float(hit)


def _point(line: Line, key: str) -> list[float] | None:
    """A box stands for its centre, and a drag for where it starts."""
    if not (place := scores.first_place(line[key], line["task"])):
        return None
    return centre(divided(place[:2] if line["task"] == "navigation" else place, line["span"]))


def _distance(line: Line) -> float | None:
    """SE-GUI's: 1 at the box's centre, falling with the square of the distance to 0 at the farthest corner."""
    if not (goal := centre(line["box"]) if line.get("box") else _point(line, "target")):
        return None
    given, farthest = _point(line, "prediction"), math.hypot(*(max(value, 1 - value) for value in goal))
    return 1 - min(math.dist(given, goal) / farthest, 1) ** 2 if given else 0.0


def _values(text: str) -> list[list[str]]:
    """A click's value only describes its element."""
    actions = (one for one in parse_actions(text) or () if not (one.position and POINTING.fullmatch(one.name.upper())))
    return [(one.value or "").lower().split() for one in actions]


def _action(line: Line) -> float | None:
    if line["task"] != "navigation":
        return None
    marks = scores.mark(line)
    matches = marks["action_accuracy"] and _values(line["prediction"]) == _values(line["target"])
    return float(bool(marks.get("strict", matches)))


def _format(line: Line) -> float:
    return float(not scores.mark(line)["format_errors"] and not line.get("cut_off"))


def _of_places(reward: BuiltInReward, line: Line) -> float | None:
    return reward(without_thoughts(line)) if line["target"] and not line["task"].endswith("2text") else None


def _of_texts(metric: str, line: Line) -> float | None:
    return likeness(metric, line) if line["task"].endswith("2text") else None


_PLACED = {"click": _click, "distance": _distance, "action": _action, "format": _format}
OFFERED: dict[str, BuiltInReward] = {
    **{name: functools.partial(_of_places, reward) for name, reward in _PLACED.items()},
    **{name: functools.partial(_of_texts, name) for name in ("exact_match", "anls")},
}
