"""The two shapes that every GUI format is read into, and the reading of their numbers and screenshots."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.fields import Fields, as_list
from raytune_vlm.data.harmless import declare_class, declare_origin
from raytune_vlm.data.images import ImageReader, Picture
from raytune_vlm.data.unread import is_blank, leave
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.gui.geometry import Place, Size
from raytune_vlm.tasks.gui.settings import GuiSource

_OWN_SIZE = re.compile(r"(img|image)[ _-]?(size|width)")
_OTHER_SIZE = re.compile(
    r"((screen(shot)?|orig(inal)?|viewport|window|display|device)[ _-]?)?(size|width|resolution|dimensions)|viewport"
)


@dataclass
class Element:
    instruction: str
    box: Place | None  # None in a record without its answer
    point: Place | None = None  # where to click; default: the box's centre
    rejected: Place | None = None  # a point or a box that is the worse answer, or without `box` a bad one


@dataclass
class Screen:
    """A screenshot with things to find on it."""

    image: Picture
    elements: list[Element]
    episode: str = ""  # records of one episode stay on one side of a split
    about: dict[str, Any] = field(default_factory=dict)  # JSON values that scoring needs
    task: str | None = None  # always this grounding task
    dropped: list[str] = field(default_factory=list)  # why each other element was left out
    desirable: bool | None = None


@dataclass
class Action:
    name: str
    value: str | None = None
    position: Place | None = None  # one point, or two


@dataclass
class Past:
    image: Any  # whatever ImageReader.load takes; it is loaded only where the history shows screenshots
    actions: list[Action]


@dataclass
class Move:
    """One step of an episode: the screenshot before it, and what to do."""

    image: Picture
    task: str
    space: str
    actions: list[Action]
    history: list[Past]
    episode: str = ""
    about: dict[str, Any] = field(default_factory=dict)
    rejected: list[Action] = field(default_factory=list)  # the worse answer, or without `actions` a bad one
    desirable: bool | None = None


@dataclass(frozen=True)
class Context:
    """What a format's reader has beside the record."""

    source: GuiSource
    images: ImageReader
    steps: int  # of history that will be shown

    def recent(self, history: Any) -> list[Any]:
        return as_list(history)[-self.steps :] if self.steps else []


@dataclass(frozen=True)
class Format:
    read: Callable[[Fields, Context], Screen | Move]
    fields: Sequence[str] = ()  # those that `fields` may rename
    settings: Sequence[str] = ()  # which of a source's `box`, `units`, `turns`, `task`, `feedback`, … it uses


def published(record: Any) -> Fields:
    """A part of a record in a published layout, which has many fields that training has no use for."""
    (fields := Fields(record)).metadata()
    declare_class(fields)
    return fields


def _flat(value: Any) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list | tuple) else [value]


def numbers(value: Any, what: str, *counts: int) -> list[float]:
    """From a list, nested or not, or from a table's cell such as `[1, 2, 3, 4]` or `1 2 3 4`."""
    items = re.findall(r"[^\s,;\[\]()]+", value) if isinstance(value, str) else _flat(value)
    if unclear := [item for item in items if isinstance(item, str) and re.fullmatch(r"[1-9]\d?,\d{3}", item)]:
        raise RecordError(f"the comma in '{unclear[0]}' could mark thousands or decimals; write it without")
    try:
        found = [float(item.replace(",", ".") if isinstance(item, str) else item) for item in items]
    except (TypeError, ValueError, OverflowError):
        found = [math.nan]
    if (counts and len(found) not in counts) or not all(map(math.isfinite, found)):
        raise RecordError(f"its '{what}' must be {' or '.join(map(str, counts))} numbers, not {value!r:.60}")
    return found


def in_columns(fields: Fields, columns: Sequence[str], units: str | None) -> list[Any]:
    cells = [fields.get(column) for column in columns]
    for cell in cells if units == "pixels" else ():
        if isinstance(cell, str) and re.fullmatch(r"[1-9]\.\d{3}", cell):
            raise RecordError(f"the point in '{cell}' could mark thousands or decimals; write whole pixels")
    return cells


def screenshot(fields: Fields, context: Context, names: Sequence[str]) -> Picture:
    declare_origin(fields, reference := fields.need(*names))
    declare_class(fields)
    return context.images.load(reference)


def size_in(value: Any, name: str = "img_size") -> Size:
    """From `[1920, 1080]`, `1920x1080` or `{width: 1920, height: 1080}`."""
    value = [value.get("width"), value.get("height")] if isinstance(value, dict) else value
    size = numbers(re.sub("[x\u00d7]", " ", value) if isinstance(value, str) else value, name, 2)
    if min(size) <= 0:
        raise RecordError(f"its {name} is {size[0]:g}x{size[1]:g}")
    return size


def _other_sizes(fields: Fields, image: Picture, names: re.Pattern[str]) -> dict[str, Size]:
    """Those under such names that are not the file's own."""
    found = {}
    for name in filter(names.fullmatch, fields.values):
        value, height = fields.values[name], name.replace("width", "height")
        with suppress(RecordError):
            size = size_in(value if height == name else [value, fields.values.get(height)])
            if sorted(size) != sorted((image.width, image.height)):
                found[name] = size
    return found


def declared_size(fields: Fields, image: Picture, *taken: str) -> Size:
    """The size that a record's pixels refer to. The file may be a scaled copy, but not one of another shape.

    Pixels may or may not refer to a size such as `screen_size`, so the source must say. `taken` names are no sizes.
    """
    if not is_blank(given := fields.get("img_size")):
        width, height = size_in(given)
    elif own := _other_sizes(fields, image, _OWN_SIZE):
        name, (width, height) = own.popitem()
        for one in (name, name.replace("width", "height")):
            fields.get(one)
    else:
        for name in _other_sizes(fields, image, _OTHER_SIZE).keys() - {fields.renamed.get(one, one) for one in taken}:
            leave(name, fields.values[name])
        return image.width, image.height
    if not math.isclose(width / height, image.width / image.height, rel_tol=0.02):
        raise RecordError(
            f"its img_size is {width:g}x{height:g}, but the upright image is {image.width}x{image.height}"
        )
    return width, height


def with_suffix(name: Any, suffix: str) -> Any:
    has_one = not isinstance(name, str) or name.lower().endswith((".png", ".jpg", ".jpeg", ".webp"))
    return name if has_one else name + suffix
