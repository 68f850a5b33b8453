"""Android in the Wild's rules for matching a predicted action with the recorded one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from raytune_vlm.tasks.gui.geometry import inside
from raytune_vlm.tasks.gui.prompts import ACTION_SPACES
from raytune_vlm.tasks.gui.records import Action

_TAP_LENGTH, _TAP_DISTANCE, _ENLARGEMENT = 0.04, 0.14, 1.4
_SCROLLS = {  # touch, then lift
    "SCROLL DOWN": (0.5, 0.8, 0.5, 0.2),
    "SCROLL UP": (0.5, 0.2, 0.5, 0.8),
    "SCROLL LEFT": (0.2, 0.5, 0.8, 0.5),
    "SCROLL RIGHT": (0.8, 0.5, 0.2, 0.5),
}


def _kind(name: str) -> str:
    return "GESTURE" if name == "CLICK" or name in _SCROLLS else name


def _way(gesture: Sequence[float]) -> tuple[str, bool]:
    """`tap`, or a drag's dominant axis and whether it goes towards larger values."""
    across, down = gesture[2] - gesture[0], gesture[3] - gesture[1]
    if math.hypot(across, down) <= _TAP_LENGTH:
        return "tap", True
    return ("x", across > 0) if abs(across) > abs(down) else ("y", down > 0)


def _taps_match(a: Sequence[float], b: Sequence[float], annotations: Sequence[float]) -> bool:
    for y, x, height, width in zip(*[iter(annotations)] * 4, strict=True):
        left, top = max(x - _ENLARGEMENT / 2 * width, 0), max(y - _ENLARGEMENT / 2 * height, 0)
        box = left, top, left + min((1 + _ENLARGEMENT) * width, 1), top + min((1 + _ENLARGEMENT) * height, 1)
        if inside(a, box) and inside(b, box):
            return True
    return math.dist(a, b) <= _TAP_DISTANCE


def well_formed(action: Action) -> bool:
    name = action.name.upper()
    if name == "CLICK":
        return len(action.position or ()) == 2
    return action.value is not None if name == "TYPE" else name in (*ACTION_SPACES["aitw"], "SELECT")


def judge(predicted: Action | None, truth: Mapping[str, Any]) -> dict[str, bool]:
    """`strict` also wants a drag's direction and the typed text right. Only a typed truth has `text`."""
    true_name, verdict = truth["action"], {"match": False, "strict": False, "type": False}
    verdict |= {"text": False} if true_name == "TYPE" else {}
    if predicted is None or _kind(name := predicted.name.upper()) != _kind(true_name):
        return verdict
    verdict |= {"match": True, "strict": True, "type": True}
    if name == "TYPE":
        ours, theirs = (" ".join(text.lower().split()) for text in (predicted.value or "", truth["value"] or ""))
        verdict |= {
            "text": ours == theirs or (bool(ours) and (ours in theirs or theirs in ours)),
            "strict": ours == theirs,
        }
    elif _kind(name) == "GESTURE":
        made, recorded = (
            _SCROLLS.get(name) or [*(predicted.position or ())] * 2,
            _SCROLLS.get(true_name) or truth["gesture"],
        )
        way, true_way = _way(made), _way(recorded)
        close = way[0] != "tap" or _taps_match(made[:2], recorded[:2], truth["annotations"])
        verdict |= {"match": close and way[0] == true_way[0], "strict": close and way == true_way}
    return verdict
