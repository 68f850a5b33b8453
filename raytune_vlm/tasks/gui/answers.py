"""Reads a model's answer. Nothing in it is ever run."""

import ast
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.gui.geometry import centre, divided, scaled
from raytune_vlm.tasks.gui.records import Action, numbers

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*|\.\d+)(?!\w)")
_LONGEST = 20_000


def parse_place(text: str) -> list[float] | None:
    """A point or a box: the answer must hold exactly two or four numbers, whatever stands around them."""
    found = [float(number) for number in _NUMBER.findall(text[:_LONGEST])]
    return found if len(found) in (2, 4) and all(map(math.isfinite, found)) else None


def _literal(text: str) -> Any:
    readers: tuple[Callable[[str], Any], ...] = (ast.literal_eval, json.loads)
    for read in readers:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
            return read(text)
    return None


def parse_actions(text: str) -> list[Action] | None:
    """One or more dictionaries, in Python's or JSON's spelling, with commas between them."""
    found = _literal(f"[{text.strip()}]") if len(text) <= _LONGEST else None
    if not isinstance(found, list) or not found:
        return None
    actions = []
    for one in found:
        if not isinstance(one, dict) or not isinstance(one.get("action"), str):
            return None
        value, position = one.get("value"), one.get("position")
        try:
            position = None if position is None else numbers(position, "position", 2, 4)
        except RecordError:
            return None
        actions.append(Action(one["action"], None if value is None else str(value), position))
    return actions


def on_screenshot(prediction: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Its actions, in shares of the screenshot and in its pixels. A found element is a click. None if it has none."""

    def placed(action: Action) -> dict[str, Any]:
        shares = divided(action.position or (), prediction["span"])
        position, pixels = [round(one, 4) for one in shares], list(map(round, scaled(shares, prediction["image_size"])))
        return {"action": action.name, "value": action.value, "position": position or None, "pixels": pixels or None}

    if prediction["task"] == "navigation":
        return list(map(placed, parse_actions(prediction["prediction"]) or ())) or None
    if not (place := parse_place(prediction["prediction"])):
        return None
    box = {"box": placed(Action("", None, place))["position"]} if len(place) == 4 else {}
    return [placed(Action("CLICK", None, centre(place))) | box]
