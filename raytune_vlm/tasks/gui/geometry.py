"""Positions on a screenshot. Inside, every one is a flat list x, y, x, y… from 0 to 1, on the upright image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from raytune_vlm.errors import RecordError

Place = list[float]  # a point, or a box's top left and bottom right corners
Size = Sequence[float]  # width and height


def scaled(place: Sequence[float], size: Size) -> Place:
    return [value * size[at % 2] for at, value in enumerate(place)]


def divided(place: Sequence[float], size: Size) -> Place:
    return [value / size[at % 2] for at, value in enumerate(place)]


def span_of(units: str, pixels: Size) -> Size:
    """The numbers that stand for the right and bottom edge."""
    return {"relative": (1, 1), "thousandths": (1000, 1000), "pixels": pixels}[units]


def clipped(place: Sequence[float]) -> Place:
    return [min(max(value, 0.0), 1.0) for value in place]


def centre(place: Sequence[float]) -> Place:
    return [(place[0] + place[-2]) / 2, (place[1] + place[-1]) / 2]


def inside(point: Sequence[float], box: Sequence[float]) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def overlap(a: Sequence[float], b: Sequence[float]) -> float:
    """Intersection over union."""

    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(right - left, 0) * max(bottom - top, 0)

    common = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return common / (area(*a) + area(*b) - common) if common else 0.0


def corners(numbers: Sequence[float], order: str) -> Place:
    a, b, c, d = (numbers[at] for at in ((1, 0, 3, 2) if order.startswith("y") else range(4)))
    if order == "cxcywh":
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [a, b, c, d] if order in ("xyxy", "yxyx") else [a, b, a + c, b + d]


def is_near(a: Sequence[float], b: Sequence[float], span: Size) -> bool:
    """Whether two points of the inner frame differ only by rounding: to whole units, or to two decimals."""
    return all(abs(a[at] - b[at]) <= (1 / span[at] if span[at] > 1 else 0.01) + 1e-9 for at in (0, 1))


def on_screen(numbers: Sequence[float], span: Size, order: str = "xyxy") -> Place:
    """A point or a box in the inner frame. A box may overhang the screen, as long as its centre is on it."""
    is_box = len(numbers) == 4
    if min(span) > 1 and 0 < max(numbers) <= 1.05 and (is_box or any(value % 1 for value in numbers)):
        raise RecordError(f"{list(numbers)} looks like fractions of the screen, not like {span[0]:g}ths of its width")
    numbers = corners(numbers, order) if is_box else numbers[::-1] if order.startswith("y") else numbers
    place = divided(numbers, span)
    if place[0] > place[-2] or place[1] > place[-1]:
        raise RecordError(f"the box with corners {list(numbers)} is inside out; check the order of its numbers")
    if not inside(centre(place), (0, 0, 1, 1)):
        raise RecordError(f"{list(numbers)} is off a screen of {span[0]:g} by {span[1]:g}; check its units and order")
    return clipped(place)


def require_area(box: Sequence[float] | None) -> None:
    if box and (box[0] >= box[2] or box[1] >= box[3]):
        raise RecordError("the box has no area")


@dataclass(frozen=True)
class Frame:
    """The numbers in which a model reads and writes one screenshot's positions."""

    units: str
    span: Size

    def write(self, place: Sequence[float]) -> list[float]:
        if self.units == "relative":
            return [round(value, 2) for value in place]
        if self.units == "pixels":
            return [round(value) for value in scaled(place, self.span)]
        return [math.floor(value + 1e-9) for value in scaled(place, self.span)]  # 0.57 * 1000 is just under 570


@dataclass(frozen=True)
class Window:
    """A rectangle of pixels to show in place of a screenshot. Where it overhangs, it is white."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def draw(cls, size: Sequence[int], scales: tuple[float, float], rng: np.random.RandomState) -> Self:
        width, height = (max(round(side * rng.uniform(*scales)), 1) for side in size)
        left, top = (
            int(rng.randint(old - new + 1)) if new <= old else (old - new) // 2
            for old, new in zip(size, (width, height), strict=True)
        )
        return cls(left, top, width, height)

    def place(self, place: Sequence[float], size: Size) -> Place | None:
        """Where a place of the screenshot is in the window, if it is wholly there."""
        shifted = [value - (self.left, self.top)[at % 2] for at, value in enumerate(scaled(place, size))]
        moved = divided(shifted, (self.width, self.height))
        return clipped(moved) if all(-1e-9 <= v <= 1 + 1e-9 for v in moved) else None

    def cut(self, image: Image.Image) -> Image.Image:
        canvas = Image.new("RGB", (self.width, self.height), "white")
        canvas.paste(image, (-self.left, -self.top))
        return canvas
