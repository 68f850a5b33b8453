"""report.html: one self-contained page of a run's curves, scores and example predictions."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from raytune_vlm import storage
from raytune_vlm.reporting.terminal import number
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import curves, read_metrics

_EXAMPLES, _POINTS = 20, 500
_pages = jinja2.Environment(loader=jinja2.PackageLoader(__name__.rpartition(".")[0], "."), autoescape=True)
_pages.filters["number"] = number


def _chart(name: str, points: Sequence[tuple[int, float]]) -> dict[str, Any]:
    """Points scaled into the template's 300 by 120 box."""
    shown = [*points[: -1 : len(points) // _POINTS + 1], points[-1]]
    low, high = min(value for _, value in shown), max(value for _, value in shown)
    first, last = shown[0][0], shown[-1][0]
    places = [
        (round(300 * (step - first) / (last - first or 1), 1), round(120 * (high - value) / (high - low or 1), 1))
        for step, value in shown
    ]
    return {"name": name, "places": places, "low": low, "high": high, "first": first, "last": last}


def write_report(folder: RunFolder, result: Mapping[str, Any]) -> None:
    series: dict[str, list[tuple[int, float]]] = {}
    for line in read_metrics(folder.uri):
        for name, value in curves(line).items():
            if name in ("loss", "lr", "grad_norm") or name.startswith("validation/"):
                series.setdefault(name, []).append((line["step"], value))
    file = folder.path("predictions.jsonl")
    lines = storage.read(file).splitlines() if storage.exists(file) else []
    stages = {stage: result[stage] for stage in ("before", "plain", "after", "test") if result.get(stage)}
    page = _pages.get_template("report.html.jinja").render(
        name=storage.name(folder.uri),
        result=result,
        stages=stages,
        metrics=list(dict.fromkeys(name for scores in stages.values() for name in scores)),
        charts=[_chart(name, points) for name, points in series.items()],
        examples=[json.loads(line) for line in lines[:: len(lines) // _EXAMPLES + 1]],
    )
    storage.write(folder.path("report.html"), page.encode(errors="replace"))
