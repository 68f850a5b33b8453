"""Shows a sample's screenshots, with the places that it asks for and those that a model gave."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from raytune_vlm.tasks.gui.answers import parse_actions, parse_place
from raytune_vlm.tasks.gui.geometry import centre, clipped, divided
from raytune_vlm.tasks.gui.records import Action, Element
from raytune_vlm.tasks.protocol import Sample
from raytune_vlm.tasks.view import Figure, Mark, Piece, View

Role = Literal["context", "target", "prediction", "rejected"]


def _element_marks(element: Element, task: str, label: str = "") -> list[Mark]:
    rejected = []
    if place := element.rejected:
        rejected = [_mark("box", place if "bbox" in task else centre(place), "rejected", "rejected", "")]
    if element.box is None:
        return rejected
    box = Mark("box", element.box, "target", label, element.instruction)
    point = Mark("point", element.point or centre(element.box), "target", hint=element.instruction)
    return ([box] if "bbox" in task else [box, point]) + rejected


def _action_marks(actions: Sequence[Action], role: Role, span: Sequence[float] = (1, 1)) -> list[Mark]:
    placed = [(action, divided(action.position, span)) for action in actions if action.position]
    return [_mark("arrow", place, role, action.name, action.value or "") for action, place in placed]


def _mark(pair: Literal["box", "arrow"], place: Sequence[float], role: Role, label: str, hint: str) -> Mark:
    """A model may name a place beyond the screen, which is then drawn at its edge, or a box inside out."""
    at = clipped(place)
    label = label if at == list(place) else f"{label} off screen".strip()
    if len(at) == 4 and pair == "box":
        at = [*map(min, at[:2], at[2:]), *map(max, at[:2], at[2:])]
    return Mark(pair if len(at) == 4 else "point", at, role, label[:24], hint)


def _move_marks(example: Mapping[str, Any], reference: Mapping[str, Any]) -> list[list[Mark]]:
    """For each screenshot shown, what was done on it."""
    *earlier, own = ([Action(**one) for one in step] for step in [*example["history"], example["actions"]])
    box = [Mark("box", reference["box"], "target")] if reference.get("box") else []
    history = [_action_marks(step, "context") for step in earlier if len(example["sizes"]) > 1]
    rejected = _action_marks([Action(**one) for one in example.get("rejected", ())], "rejected")
    return [*history, box + _action_marks(own, "target") + rejected]


def view(stored: Sample, chat: Sample, passages: dict[str, Sequence[Piece]]) -> View:
    """`chat` is what `collate.visit` made of the stored sample."""
    example, row = json.loads(stored.row["example"]), chat.row
    facts: dict[str, Any] = {"task": "navigation", "tokens": len(row["tokens"]), "trained": sum(row["labelled"])}
    if asked := row["asked"]:
        facts["task"], several = asked.task, len(asked.elements) > 1
        numbered = enumerate(asked.elements, 1)
        marks = [[mark for at, one in numbered for mark in _element_marks(one, asked.task, str(at) * several)]]
        captions = ["Cropped or padded" * row["cropped"]]  # the page adds the size
    else:
        marks = _move_marks(example, json.loads(stored.row["reference"]))
        captions = [*(f"{back} step(s) earlier" for back in range(len(marks) - 1, 0, -1)), "This step"]
    if cells := row["cells"]:
        facts["components"] = sum(len(set(one.groups.flat)) for one in cells)
        facts["dropped"] = sum(int((~one.kept).sum()) for one in cells)
    figures = [
        Figure(chat.image(key), marks[at], cells[at] if cells else None, captions[at], original=tuple(size))
        for at, (key, size) in enumerate(zip(row["images"], example["sizes"], strict=True))
    ]
    return View(figures, passages, facts)


def _answer_marks(answer: str, reference: Mapping[str, Any]) -> list[Mark]:
    task, span = reference["task"], reference["span"]
    if task == "navigation":
        return _action_marks(parse_actions(answer) or [], "prediction", span)
    place = parse_place(answer) if task.startswith("text") else None
    return [_mark("box", divided(place, span), "prediction", "", answer)] if place else []


def _answered(sample: Sample, shown: Sample, answers: Sequence[Mark]) -> View:
    """Only the screenshot that was acted on. `shown` is the stored sample, or what a visit made of it."""
    example, reference = json.loads(sample.row["example"]), json.loads(shown.row["reference"])
    task, query = reference["task"], [Piece(reference["query"])]
    passages: dict[str, Sequence[Piece]]
    if task == "navigation":
        marks, passages = _move_marks(example, reference)[-1], {"Task": query}
    else:
        element = asked.elements[-1] if (asked := shown.row.get("asked")) else Element(**example["elements"][0])
        marks = _element_marks(element, task)
        passages = {"Instruction": query} if task.startswith("text") else {}  # otherwise the instruction is the answer
    caption = "Cropped or padded" * shown.row.get("cropped", False)
    figure = Figure(shown.image(shown.row["images"][-1]), [*marks, *answers], caption=caption)
    return View([figure], passages, {"task": task})


def illustrate(sample: Sample, prediction: Mapping[str, Any]) -> View:
    return _answered(sample, sample, _answer_marks(prediction["prediction"], json.loads(sample.row["reference"])))


def illustrate_rollouts(stored: Sample, chat: Sample, answers: Sequence[str]) -> View:
    """Each place is labelled with the numbers of the answers that name it."""
    reference, places = json.loads(chat.row["reference"]), dict[tuple[float, ...], Mark]()
    for number, answer in enumerate(answers, 1):
        for mark in _answer_marks(answer, reference):
            label = f"{earlier.label},{number}" if (earlier := places.get(tuple(mark.at))) else str(number)
            places[tuple(mark.at)] = replace(mark, label=label, hint=answer)
    return _answered(stored, chat, list(places.values()))
