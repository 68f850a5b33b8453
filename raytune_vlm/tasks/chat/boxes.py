"""Fills ms-swift's `<bbox>` and `<ref-object>` marks from a record's `objects`, in the model's own coordinates."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.data.images import Picture
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Text
from raytune_vlm.lm.tokens import Tokeniser

_MARK = re.compile("<bbox>|<ref-object>")


def _objects(fields: Fields) -> Fields:
    try:
        found = json.loads(value) if isinstance(value := fields.get("objects"), str) else value
    except ValueError:
        raise RecordError("its 'objects' is not valid JSON") from None
    return Fields(found or {})


def _boxes(objects: Fields, pictures: Sequence[Picture]) -> Iterator[tuple[list[float], Picture]]:
    """Each point or pair of corners, from 0 to 1, with its image."""
    boxes, units = as_list(objects.get("bbox")), objects.get("bbox_type") or "real"
    owners = as_list(objects.get("image_id")) or [0] * len(boxes)
    if units not in ("real", "norm1") or len(owners) != len(boxes):
        raise RecordError("its bbox_type must be `real` or `norm1`, and its image_id as long as its bbox")
    for box, owner in zip(boxes, owners, strict=True):
        if not isinstance(owner, int) or not 0 <= owner < len(pictures):
            raise RecordError(f"a box is on image {owner!r:.20}, counted from 0, and it has {len(pictures)} image(s)")
        if not isinstance(box, list) or len(box) not in (2, 4) or not all(isinstance(n, int | float) for n in box):
            raise RecordError(f"a box must be 2 or 4 numbers, not {box!r:.60}")
        picture = pictures[owner]
        span = (picture.width, picture.height) if units == "real" else (1, 1)
        place = [value / span[at % 2] for at, value in enumerate(box)]
        if not all(-0.02 <= value <= 1.02 for value in place) or place[0] > place[-2] or place[1] > place[-1]:
            raise RecordError(f"the box {box} is inside out, or off an image of {span[0]} by {span[1]}")
        if units == "real" and max(box) <= 1 and any(value % 1 for value in box):
            raise RecordError(f"the box {box} looks like fractions; give it `bbox_type: norm1`")
        yield [min(max(value, 0), 1) for value in place], picture


def _written(place: list[float], picture: Picture, tokeniser: Tokeniser, model_type: str) -> str:
    """Qwen2.5-VL counts pixels of the resized image, and every other family thousandths."""
    span: Any = tokeniser.resized((picture.width, picture.height)) if model_type == "qwen2_5_vl" else (1000, 1000)
    numbers = [math.floor(value * span[at % 2] + 0.5) for at, value in enumerate(place)]
    if model_type != "qwen2_vl":
        return str(numbers)
    return _wrapped(",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True)), "box", tokeniser)


def _wrapped(text: str, kind: str, tokeniser: Tokeniser) -> str:
    start, end = f"<|{kind}_start|>", f"<|{kind}_end|>"
    return start + text + end if {start, end} <= tokeniser.template.kept else text


def with_boxes(
    conversation: Conversation, fields: Fields, pictures: Sequence[Picture], tokeniser: Tokeniser, model_type: str
) -> Conversation:
    """Marks are text in a record that has neither an image nor `objects`, and so is a pair of `<bbox>` tags."""
    texts = "".join(part.text for turn in conversation.turns for part in turn.parts if isinstance(part, Text))
    if not (marks := _MARK.findall(texts)) or not (fields.has("objects") or (pictures and "</bbox>" not in texts)):
        return conversation
    objects = _objects(fields)
    names = [_wrapped(as_text(name), "object_ref", tokeniser) for name in as_list(objects.get("ref"))]
    values = {
        "<ref-object>": names,
        "<bbox>": [_written(*box, tokeniser, model_type) for box in _boxes(objects, pictures)],
    }
    for mark, given in values.items():
        if marks.count(mark) != len(given):
            raise RecordError(f"it has {marks.count(mark)} {mark} mark(s), but its 'objects' has {len(given)} for them")

    def filled(part: Any) -> Any:
        return (
            replace(part, text=_MARK.sub(lambda m: values[m[0]].pop(0), part.text)) if isinstance(part, Text) else part
        )

    return replace(conversation, turns=[replace(one, parts=list(map(filled, one.parts))) for one in conversation.turns])
