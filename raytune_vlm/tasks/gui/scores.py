"""Click accuracy, box IoU, and the scores of ScreenSpot, Mind2Web and AITW."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from raytune_vlm.tasks import text_scores
from raytune_vlm.tasks.gui import aitw
from raytune_vlm.tasks.gui.answers import parse_actions, parse_place
from raytune_vlm.tasks.gui.geometry import Frame, centre, divided, inside, overlap
from raytune_vlm.tasks.gui.records import Action
from raytune_vlm.tasks.protocol import Direction

Marks = dict[str, Any]  # a prediction's reference, and what it scored
_OPERATIONS = {"CLICK": "4", "SELECT": "2", "TYPE": "3"}
_MIND2WEB = ("element_accuracy", "operation_f1", "step_success", "episode_success")
_HIGHER = (
    *("click_accuracy", "box_iou", "action_accuracy", "exact_match", "anls", "screenspot", "aitw", "aitw_strict"),
    *("mind2web", *(f"mind2web_{name}" for name in _MIND2WEB)),
)
METRICS: dict[str, Direction] = {**dict.fromkeys(_HIGHER, "max"), "format_errors": "min"}


def operation_f1(predicted: Action, name: str, value: str | None) -> float:
    def tokens(name: str, value: str | None) -> set[str]:
        return {_OPERATIONS.get(name, name), *((value or "").lower().split() if name != "CLICK" else ())}

    ours, theirs = tokens(predicted.name, predicted.value), tokens(name, value)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def _fits_mind2web(action: Action) -> bool:
    has_value = action.name == "CLICK" or action.value is not None
    return action.name in _OPERATIONS and len(action.position or ()) == 2 and has_value


def _mark_place(one: Mapping[str, Any]) -> Marks:
    place, frame = parse_place(one["prediction"]), Frame(one["coordinates"], one["span"])
    box = one["box"]
    if frame.units == "thousandths":  # the box is truncated as the answers were
        box = divided(frame.write(box), frame.span)
    place = place and divided(place, frame.span)
    marks: Marks = {"click_accuracy": bool(place and inside(centre(place), box)), "format_errors": not place}
    if one["task"] == "text2bbox":
        whole = place if place and len(place) == 4 else None
        marks |= {"box_iou": overlap(whole, box) if whole else 0.0, "format_errors": not whole}
    return marks


def _mark_action(one: Mapping[str, Any]) -> Marks:
    """Of a step with several actions, all the names count, and the first one's position."""
    actions, benchmark = parse_actions(one["prediction"]) or [], one.get("benchmark")
    fits = aitw.well_formed if benchmark == "aitw" else _fits_mind2web
    if benchmark and (len(actions) != 1 or not fits(actions[0])):
        actions = []
    first = actions[0] if actions else None
    if first and first.position:
        first.position = divided(first.position, one["span"])
    named = [action.name.upper() for action in actions]
    marks: Marks = {"action_accuracy": named == one["actions"], "format_errors": not actions}
    if "box" in one:
        box = [round(edge, 3) for edge in one["box"]] if benchmark == "mind2web" else one["box"]
        marks["click_accuracy"] = bool(first and first.position and inside(first.position[:2], box))
    if benchmark == "mind2web":
        marks["f1"] = operation_f1(first, one["actions"][0], one["value"]) if first else 0.0
        marks["success"] = marks["click_accuracy"] and marks["f1"] == 1
    elif benchmark == "aitw":
        marks |= aitw.judge(first, {**one, "action": one["actions"][0]})
    return marks


def mark(one: Mapping[str, Any]) -> Marks:
    return _mark_action(one) if one["task"] == "navigation" else _mark_place(one)


def first_place(text: str, task: str) -> list[float] | None:
    if task != "navigation":
        return parse_place(text)
    actions = parse_actions(text)
    return actions[0].position if actions else None


def sort_key(one: Mapping[str, Any]) -> tuple[float, ...]:
    """How right an answer is, whether it names the right action, whether it parses, and how near it comes."""
    if one["task"].endswith("2text"):
        figures = text_scores.score([one])
        return figures["anls"], 1, 1, figures["exact_match"] - 1
    marks = mark(one)
    named = marks.get("action_accuracy", not marks["format_errors"])
    strictest = next((marks[name] for name in ("strict", "success", "box_iou") if name in marks), None)
    right = named and marks.get("click_accuracy", True) if strictest is None else strictest
    ours, theirs = (first_place(one[key], one["task"]) for key in ("prediction", "target"))
    distance = math.sqrt(2) * bool(theirs)
    if ours and theirs:
        distance = min(distance, math.dist(*(centre(divided(place, one["span"])) for place in (ours, theirs))))
    return float(right), float(named), float(not marks["format_errors"]), -distance


def _grouped(marks: Sequence[Marks], key: Callable[[Marks], Any]) -> dict[Any, list[Marks]]:
    groups = defaultdict(list)
    for one in marks:
        groups[key(one)].append(one)
    return dict(sorted(groups.items()))


def _means(marks: Sequence[Marks], *names: str) -> dict[str, float]:
    """Of each mark that any sample has, over those that have it."""
    return {name: fmean(values) for name in names if (values := [one[name] for one in marks if name in one])}


def _mind2web(marks: Sequence[Marks]) -> dict[str, float]:
    episodes = list(_grouped(marks, lambda one: one["episode"]).values())
    named = {"element_accuracy": "click_accuracy", "operation_f1": "f1", "step_success": "success"}
    figures = {name: fmean(one[mark] for one in marks) for name, mark in named.items()}
    by_operation = _grouped(marks, lambda one: one["actions"][0]).values()
    figures["operation_f1"] = fmean(fmean(one["f1"] for one in group) for group in by_operation)
    figures["episode_success"] = fmean(all(one["success"] for one in steps) for steps in episodes)
    for name, mark in named.items():
        figures[f"macro_{name}"] = fmean(fmean(one[mark] for one in steps) for steps in episodes)
    return {"": figures["macro_step_success"], **figures}


def _aitw(marks: Sequence[Marks]) -> dict[str, float]:
    figures = {"": fmean(one["match"] for one in marks), **_means(marks, "strict", "type", "text")}
    for kind in ("CLICK", "SCROLL"):
        if matches := [one["match"] for one in marks if one["actions"][0].startswith(kind)]:
            figures[kind.lower()] = fmean(matches)
    return figures


_BENCHMARKS: dict[str, Callable[[Sequence[Marks]], dict[str, float]]] = {
    "screenspot": lambda marks: {"": fmean(one["click_accuracy"] for one in marks)},
    "mind2web": _mind2web,
    "aitw": _aitw,
}


def _name(*words: str) -> str:
    return "_".join(filter(None, words))


def score(predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """A benchmark is scored on each of its parts, and its own figures are their unweighted means."""
    texts = [one for one in predictions if one["task"].endswith("2text")]
    marks = [{**one, **mark(one)} for one in predictions if not one["task"].endswith("2text")]
    metrics = _means(marks, "click_accuracy", "box_iou", "action_accuracy", "format_errors")
    for benchmark, scorer in _BENCHMARKS.items():
        own = [one for one in marks if one.get("benchmark") == benchmark]
        parts = {part: scorer(group) for part, group in _grouped(own, lambda one: one["part"]).items()}
        names = dict.fromkeys(name for figures in parts.values() for name in figures)
        metrics |= {_name(benchmark, name): mean for name, mean in _means(list(parts.values()), *names).items()}
        for part, figures in parts.items() if len(parts) > 1 else ():
            shown = figures if benchmark == "mind2web" else {"": figures[""]}
            metrics |= {_name(benchmark, part, name): value for name, value in shown.items()}
    return metrics | (text_scores.score(texts) if texts else {})


def names(references: Iterable[Mapping[str, Any]]) -> set[str]:
    """The metrics that samples with these references yield, found by scoring one of each kind."""
    kinds = {(one["task"], one.get("benchmark"), "box" in one): one for one in references if one["target"]}
    return set(score([{**one, "prediction": ""} for one in kinds.values()]))
