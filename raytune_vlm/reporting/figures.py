"""Turns a task's figure into what the templates draw: an embedded picture, and shapes in its frame."""

import base64
import functools
import io
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raytune_vlm.data.images import decode
from raytune_vlm.data.video import as_clip
from raytune_vlm.tasks.view import Cells, Figure, Mark, Seen

_SIDE = 400  # of the frame's longer edge, which is about its size on the page
_PIXELS = 1000  # of the embedded picture's longer edge, for when it is enlarged
_SEEN_PIXELS = 4096  # the same, of one that is shown as the model gets it
_PAGE, _SCREEN = 1100, 900  # the room across and down; a picture beyond either is scrolled when it is enlarged
_WHOLE = (0, 0, 1, 1)
_MARGIN = 18  # around marks on a blank square


class _Embedded(NamedTuple):
    source: str
    size: tuple[int, int]  # at which it stands on the page
    file: tuple[int, int]


def _source(image: Image.Image, **options: Any) -> str:
    image.save(file := io.BytesIO(), "JPEG", **options)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@functools.lru_cache(8)
def _embedded(content: bytes, seen: Seen | None) -> _Embedded:
    """What a crop cuts off is kept, at the same scale, so that marks stay in their places."""
    image = decode(content)
    file = image.size
    if not seen:
        image.thumbnail((_PIXELS, _PIXELS))
        return _Embedded(_source(image, quality=80), _within(file, _SIDE), file)
    (left, top, right, bottom), clip = seen.box, as_clip(content)
    frames = (file[0] // clip.width, file[1] // clip.height) if clip else (1, 1)
    size = round(frames[0] * seen.size[0] / (right - left)), round(frames[1] * seen.size[1] / (bottom - top))
    image = image.resize(_within(size, min(max(size), _SEEN_PIXELS)), Image.Resampling.BICUBIC)
    return _Embedded(_source(image, quality=90, subsampling=0), size, file)


def _within(size: tuple[int, int], longer: int) -> tuple[int, int]:
    width, height = (max(round(longer * side / max(size)), 1) for side in size)
    return width, height


def _sizes(figure: Figure, embedded: _Embedded) -> str:
    file = "{} by {}".format(*embedded.file)
    if not (seen := figure.seen):
        return file
    clip = as_clip(figure.image or b"")
    what, original = f"{len(clip.indices)} frames of " if clip else "", figure.original or embedded.file
    text = "The model gets {}{} by {}".format(what, *seen.size) + f" in {seen.tiles} tiles" * (seen.tiles > 1)
    text += "; {} {} by {}.".format("they are stored at" if clip else "the file is", *original)
    text += " The shaded part is cropped off." * (seen.box != _WHOLE)
    return text + f" This copy is reduced to {_SEEN_PIXELS:,} pixels a side." * (max(embedded.size) > _SEEN_PIXELS)


def _cropped_off(seen: Seen | None, width: int, height: int) -> str:
    if not seen or seen.box == _WHOLE:
        return ""
    at = (round(share * side, 1) for share, side in zip(seen.box, (width, height) * 2, strict=True))
    return f"M0 0H{width}V{height}H0z" + "M{0} {1}V{3}H{2}V{1}z".format(*at)


def _cells(cells: Cells) -> dict[str, Any]:
    """Paths in units of a cell: the borders between groups, and the cells that are dropped."""
    groups = cells.groups
    borders = [f"M{x + 1} {y}v1" for y, x in np.argwhere(groups[:, 1:] != groups[:, :-1])]
    borders += [f"M{x} {y + 1}h1" for y, x in np.argwhere(groups[1:] != groups[:-1])]
    dropped = [f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(~cells.kept)]
    return {"shape": groups.shape, "borders": "".join(borders), "dropped": "".join(dropped)}


def _arrow(x: float, y: float, to_x: float, to_y: float, gap: float) -> tuple[str, list[float]]:
    """Bowed to its left, so that a way there and back shows as two. Returns its path and its label's place."""
    length = math.hypot(to_x - x, to_y - y) or 1
    dx, dy = (to_x - x) / length, (to_y - y) / length
    bow, gap = min(length / 4, 22), min(gap, length / 3)
    bend = (x + to_x) / 2 + dy * bow, (y + to_y) / 2 - dx * bow
    tip = to_x - dx * gap + dy * gap / 3, to_y - dy * gap - dx * gap / 3
    angle = math.atan2(tip[1] - bend[1], tip[0] - bend[0])
    wings = [(tip[0] - 6 * math.cos(angle + turn), tip[1] - 6 * math.sin(angle + turn)) for turn in (-0.45, 0.45)]
    start = x + dx * gap + dy * gap / 3, y + dy * gap - dx * gap / 3
    at = ["{:.1f} {:.1f}".format(*point) for point in (start, bend, tip, *wings)]
    return f"M{at[0]}Q{at[1]} {at[2]}M{at[3]}L{at[2]}L{at[4]}", [round(value, 1) for value in bend]


def _shape(mark: Mark, width: float, height: float, margin: float, radius: float) -> dict[str, Any]:
    sides = [width - 2 * margin, height - 2 * margin] * 2
    at = [round(margin + share * side, 1) for share, side in zip(mark.at, sides, strict=False)]
    path, label_at = "", at[:2]
    if mark.shape == "arrow":
        path, label_at = _arrow(at[0], at[1], at[2], at[3], radius + 1)
    elif len(at) == 4:
        path = ("M{0} {1}L{2} {3}" if mark.shape == "line" else "M{0} {1}H{2}V{3}H{0}z").format(*at)
    if mark.shape == "line":
        label_at = [round((at[0] + at[2]) / 2, 1), round((at[1] + at[3]) / 2, 1)]
    return {"mark": mark, "at": at, "path": path, "label_at": label_at}


def draw(figure: Figure) -> dict[str, Any]:
    embedded = _embedded(figure.image, figure.seen) if figure.image else _Embedded("", (_SIDE, _SIDE), (0, 0))
    source, shown = embedded.source, embedded.size
    frame = _within(shown, max(max(shown), _SIDE))  # lines and labels are sized in it, so it is no wider than the page
    width, height = _within(frame, round(max(frame) * min(_PAGE / frame[0], 1)))
    nodes = sum(mark.shape == "node" for mark in figure.marks)
    radius = round(min(max(50 / math.sqrt(nodes or 1), 4), 11), 1)
    order = ("line", "box", "arrow", "node", "point")
    marks = sorted(figure.marks, key=lambda mark: order.index(mark.shape))
    return {
        "source": source,
        "size": _sizes(figure, embedded) if source else "",
        "shown": shown,
        "large": shown[0] > _PAGE or shown[1] > _SCREEN,
        "cropped_off": _cropped_off(figure.seen, width, height),
        "width": width,
        "height": height,
        "radius": radius,
        "shapes": [_shape(mark, width, height, 0 if source else _MARGIN, radius) for mark in marks],
        "cells": figure.cells and _cells(figure.cells),
    }
