"""Turns a task's figure into what the templates draw: an embedded picture, and shapes in its frame."""

import base64
import functools
import io
import math
from typing import Any

import numpy as np

from raytune_vlm.data.images import decode
from raytune_vlm.tasks.view import Cells, Figure, Mark

_SIDE = 400  # of the frame's longer edge, which is about its size on the page
_PIXELS = 1000  # of the embedded picture's longer edge, for when it is enlarged
_MARGIN = 18  # around marks on a blank square


@functools.lru_cache(8)
def _embedded(content: bytes) -> tuple[str, int, int]:
    image = decode(content)
    width, height = image.size
    image.thumbnail((_PIXELS, _PIXELS))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}", width, height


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
    source, wide, high = _embedded(figure.image) if figure.image else ("", 1, 1)
    width, height = (max(round(_SIDE * side / max(wide, high)), 1) for side in (wide, high))
    nodes = sum(mark.shape == "node" for mark in figure.marks)
    radius = round(min(max(50 / math.sqrt(nodes or 1), 4), 11), 1)
    order = ("line", "box", "arrow", "node", "point")
    marks = sorted(figure.marks, key=lambda mark: order.index(mark.shape))
    return {
        "source": source,
        "size": f"{wide} by {high}" if source else "",
        "width": width,
        "height": height,
        "radius": radius,
        "shapes": [_shape(mark, width, height, 0 if source else _MARGIN, radius) for mark in marks],
        "cells": figure.cells and _cells(figure.cells),
    }
