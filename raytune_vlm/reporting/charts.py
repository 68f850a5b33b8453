"""Lays out curves, scatter plots and histograms in the box that the templates draw."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm.reporting.text import number

WIDTH, HEIGHT = 290, 130
_POINTS, _BARS = 300, 24
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]
    log: bool = False

    @classmethod
    def over(cls, values: Sequence[float], whole: bool = False, log: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if low == high:
            return cls(low - (abs(low) or 1), high + (abs(high) or 1), {low: number(low)})
        if log:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            labels = {10.0**power: f"{10.0**power:g}" for power in powers[:: len(powers) // 6 + 1]}
            return cls(10.0 ** powers[0], 10.0 ** powers[-1], labels, log)
        unit = 10.0 ** math.floor(math.log10((high - low) / 4))
        gap = max(next(unit * times for times in (1, 2, 5, 10) if unit * times * 5 >= high - low), whole)
        ticks = [gap * at for at in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
        return cls(ticks[0], ticks[-1], {tick: f"{tick:,.0f}" if whole else f"{tick:.6g}" for tick in ticks})

    def share(self, value: float) -> float:
        low, high, value = (math.log(one) if self.log else one for one in (self.low, self.high, value))
        return (value - low) / (high - low)


@dataclass
class Chart:
    title: str
    across: str  # what the horizontal axis counts
    x: Axis
    y: Axis
    lines: list[dict[str, Any]] = field(default_factory=list)
    dots: list[dict[str, Any]] = field(default_factory=list)
    bars: list[dict[str, Any]] = field(default_factory=list)

    def place(self, x: float, y: float) -> tuple[float, float]:
        return round(WIDTH * self.x.share(x), 1), round(HEIGHT * (1 - self.y.share(y)), 1)


def _thinned(points: Points) -> Points:
    """The means of runs of neighbours, where there are more points than pixels."""
    if len(points) <= _POINTS:
        return points
    return [tuple(part.mean(0).tolist()) for part in np.array_split(np.array(points), _POINTS)]


def curve_chart(title: str, series: Mapping[str, Points], colours: Mapping[str, int] | None = None) -> Chart:
    """The first series is drawn on top."""
    shown = {name: _thinned(points) for name, points in reversed(list(series.items())) if points}
    xs, ys = zip(*(point for points in shown.values() for point in points), strict=True)
    chart = Chart(title, "step", Axis.over([0, *xs], whole=True), Axis.over(ys))
    for name, points in shown.items():
        colour = (colours or {}).get(name, 0)
        chart.lines.append({"places": [chart.place(*point) for point in points], "colour": colour, "hint": name})
        for x, y in points if len(points) <= 20 else ():
            chart.dots.append({"at": chart.place(x, y), "colour": colour, "hint": f"{name}, step {x}: {number(y)}"})
    return chart


def scatter_chart(title: str, across: str, points: Sequence[tuple[Any, float, dict[str, Any]]]) -> Chart:
    """A point is any value, a number, and how to draw it. Values that are not all numbers become categories."""
    values = [value for value, _, _ in points]
    if all(type(value) in (int, float) for value in values):
        whole = all(isinstance(value, int) for value in values)
        x = Axis.over(values, whole, log=0 < 30 * min(values) <= max(values))
    else:
        names = sorted(set(map(number, values)))
        values = [names.index(number(value)) for value in values]
        room = max(48 // len(names), 4)
        x = Axis(-0.5, len(names) - 0.5, {at: n if len(n) <= room else f"…{n[-room:]}" for at, n in enumerate(names)})
    chart = Chart(title, across, x, Axis.over([y for _, y, _ in points]))
    chart.dots = [{"at": chart.place(at, y), **look} for at, (_, y, look) in zip(values, points, strict=True)][::-1]
    return chart


def histogram(title: str, across: str, values: np.ndarray) -> Chart:
    """Of whole numbers, in bins of a whole width."""
    low, high = int(values.min()), int(values.max())
    width = math.ceil((high - low + 1) / _BARS)
    counts = np.bincount((values - low) // width).tolist()
    x = Axis.over([low - 1, low + width * len(counts)], whole=True)
    chart = Chart(title, across, x, Axis.over([0, max(counts)], whole=True))
    for at, count in enumerate(counts):
        first, last = low + at * width, low + (at + 1) * width - 1
        (left, top), (right, _) = chart.place(first - 0.5, count), chart.place(last + 0.5, 0)
        top = min(top, HEIGHT - 3) if count else top  # a lone outlier is what one looks for
        hint = f"{count:,} of {first:,}{f' to {last:,}' * (width > 1)} {across}"
        chart.bars.append({"box": (left, top, round(right - left, 1), round(HEIGHT - top, 1)), "hint": hint})
    return chart
