"""The two shapes that every GUI format is read into, and the reading of their numbers and screenshots."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.fields import Fields, as_list
from raytune_vlm.data.images import ImageReader, Picture
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.gui.geometry import Place, Size
from raytune_vlm.tasks.gui.settings import GuiSource


@dataclass
class Element:
    instruction: str
    box: Place | None  # None in a record without its answer
    point: Place | None = None  # where to click; default: the box's centre


@dataclass
class Screen:
    """A screenshot with things to find on it."""

    image: Picture
    elements: list[Element]
    episode: str = ""  # records of one episode stay on one side of a split
    about: dict[str, Any] = field(default_factory=dict)  # JSON values that scoring needs
    task: str | None = None  # always this grounding task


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
    settings: Sequence[str] = ()  # which of a source's `box`, `units`, `turns`, `task` and `action_space` it uses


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


def declared_size(fields: Fields, image: Picture) -> Size:
    """The size that a record's pixels refer to. The file may be a scaled copy, but not one of another shape."""
    if not fields.get("img_size"):
        return image.width, image.height
    width, height = numbers(fields.get("img_size"), "img_size", 2)
    if min(width, height) <= 0 or not math.isclose(width / height, image.width / image.height, rel_tol=0.02):
        raise RecordError(
            f"its img_size is {width:g}x{height:g}, but the upright image is {image.width}x{image.height}"
        )
    return width, height


def with_suffix(name: Any, suffix: str) -> Any:
    has_one = not isinstance(name, str) or name.lower().endswith((".png", ".jpg", ".jpeg", ".webp"))
    return name if has_one else name + suffix
