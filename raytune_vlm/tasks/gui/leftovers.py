"""Finds the positions and the typed text that a `table` or `steps` record holds under names that are not read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from raytune_vlm.data.fields import Fields, as_text
from raytune_vlm.data.tables import worded
from raytune_vlm.data.unread import is_blank, leave
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.gui.actions import POINTING
from raytune_vlm.tasks.gui.geometry import Place, Size, centre, divided, is_near
from raytune_vlm.tasks.gui.records import Action, numbers

_NO_PLACE = re.compile(r".*(size|resolution|dim|dimension|shape|viewport|screen|id|history|version|time|date)s?")
_POINT = re.compile(r"(\w+_)?(point|position|pos|coord(inate)?s?|location|click|tap|target|touch|xy|x)")
_END = re.compile(r"(\w+_)?(end|to|lift|destination)(_\w+)?|(coordinate|point|position)_?2")
_TYPED = re.compile(r"(typed?|input|entered|action|keyboard)_(text|value)|text_(input|to_type)|typed|keys|hotkey")
_ARGUMENT = re.compile(r"text|string|key|direction|answer|option|url|app(_name)?|amount|arg(ument)?s?|param(eter)?s")


def _others(fields: Fields, *read: str) -> dict[str, Any]:
    taken = {fields.renamed.get(name, name) for name in read} | {*fields.renamed.values(), *worded(read)}
    return {name: value for name, value in fields.values.items() if name not in taken and not is_blank(value)}


def _word(name: str) -> str:
    return re.sub(r"\W+", "_", name)


def _places(values: dict[str, Any]) -> Iterator[tuple[str, Place]]:
    """Two or four numbers in one field, or in a pair such as `click_x` and `click_y`. None above 0 is a filler."""
    for name, value in values.items():
        if (partner := re.sub(r"(?<![a-z])x(?![a-z])", "y", name)) != name and partner in values:
            value = [value, values[partner]]
        with suppress(RecordError):
            found = numbers(list(value.values()) if isinstance(value, dict) else value, name, 2, 4)
            if max(found) > 0 and not _NO_PLACE.fullmatch(name):
                yield name, found


def of_step(step: Fields, action: Action, path: str, *read: str) -> None:
    """`path` leads to the step in its record."""
    values = _others(step, "position", "value", *read)
    for name, _ in _places(values):
        if not action.position or (len(action.position) == 2 and _END.fullmatch(_word(name))):
            leave(path + name, values[name])
    lacks = not action.value and not POINTING.fullmatch(action.name)
    for name, value in values.items():
        text, word = as_text(value).strip(), _word(name)
        is_text = _TYPED.fullmatch(word) or (lacks and _ARGUMENT.fullmatch(word))
        is_button = word in ("button", "mouse_button") and text.lower() in ("right", "middle")
        is_shown = text.lower() in f"{action.name} {action.value or ''}".lower()
        is_drawn = word == "direction" and len(action.position or ()) == 4
        if (is_text or is_button) and not is_shown and not is_drawn:
            leave(path + name, value)


def of_element(fields: Fields, box: Place, span: Size, *read: str) -> None:
    """A point that is the box's own centre or corner, in these units or as fractions, adds nothing."""
    values = _others(fields, "point", *read)
    for name, place in _places(values):
        if len(place) == 2 and _POINT.fullmatch(_word(name)):
            spots = [(one, own) for one in (place, divided(place, span)) for own in (centre(box), box[:2])]
            if not any(is_near(*pair, span) for pair in spots):
                leave(name, values[name])
    for name in values:
        if _TYPED.fullmatch(_word(name)):
            leave(name, values[name])
