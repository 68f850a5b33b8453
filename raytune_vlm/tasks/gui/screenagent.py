"""ScreenAgent's folders: a JSON file for each step of a task, with its screenshot in `images/` beside it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.tasks.gui.geometry import Place, Size, on_screen
from raytune_vlm.tasks.gui.records import Action, Context, Element, Move, Past, Screen, numbers, published

_KEPT = ("task_prompt", "current_task", "status", "actions", "saved_image_name")
_VALUES = ("keyboard_text", "keyboard_key", "keyboard_input", "scroll_repeat", "wait_time")


def _load(file: str) -> Any:
    try:
        ((_, record),) = (one for unit in tables.units(file, ()) for one in unit.read())
        step = {name: Fields(record).get(name) for name in _KEPT}
    except (UserError, RecordError, ValueError) as error:
        return RecordError(f"{storage.name(file)} is not one step: {error}")
    if "_neg_" in storage.name(file):
        return EmptyRecord(f"{storage.name(file)} is an example of a wrong answer")
    if as_text(step["status"]).strip().lower() != "acting" or not step["actions"]:
        return EmptyRecord(f"{storage.name(file)} plans or judges, and does not act")
    folder = storage.parent(file)
    image = storage.join(folder, "images", as_text(step.pop("saved_image_name")))
    return step | {
        "id": f"{storage.name(folder)}/{storage.name(file)}",
        "episode": storage.name(folder),
        "image": image,
    }


def step_units(files: Sequence[str], history: int) -> Iterator[tables.Unit]:
    """A unit for each task. Its file names sort into the order of its steps."""
    for folder, names in itertools.groupby(sorted(files), storage.parent):
        records: list[Any] = []
        done: list[Any] = []
        for step in map(_load, names):
            if isinstance(step, dict):
                records.append(step | {"history": done[-history:] if history else []})
                done.append(step)
            else:
                records.append(step)
        yield from (replace(unit, file=folder) for unit in tables.inline_units(folder, enumerate(records, 1)))


def _pixels(position: Any) -> list[float]:
    """It calls x `width` and y `height`."""
    return numbers([published(position).need(name) for name in ("width", "height")], "position", 2)


def _point(action: Fields, size: Size) -> Place | None:
    return on_screen(_pixels(action.get("mouse_position")), size) if action.get("mouse_position") else None


def _area(actions: Sequence[Fields], size: Size) -> tuple[Place, Place | None] | None:
    """The first clickable area of a step, and where it was clicked."""
    for action in actions:
        if area := action.get("clickable_area"):
            ends = [_pixels(published(area).need(f"{end}_position")) for end in ("upper_left", "lower_right")]
            return on_screen([*ends[0], *ends[1]], size), _point(action, size)
    return None


def read_click(fields: Fields, context: Context) -> Screen:
    fields.metadata()
    image = context.images.load(fields.need("image"))
    area = _area([published(action) for action in as_list(fields.get("actions"))], (image.width, image.height))
    if area is None:
        raise EmptyRecord(f"{fields.get('id')} has no clickable area")
    return Screen(image, [Element(fields.text("current_task"), *area)], fields.text("episode"))


def read_step(fields: Fields, context: Context) -> Move:
    fields.metadata()
    image = context.images.load(fields.need("image"))
    size = image.width, image.height

    def action(one: Fields) -> Action:
        name = one.text("mouse_action_type", "keyboard_action_type", "action_type").strip().upper()
        name = name.removesuffix("ACTION")
        button = as_text(one.get("mouse_button")).replace("left", "")
        return Action(name, as_text(one.get(*_VALUES)).replace("\n", "+") or button or None, _point(one, size))

    own = [published(one) for one in as_list(fields.get("actions"))]
    history = [
        Past(step["image"], [action(published(one)) for one in as_list(step["actions"])])
        for step in fields.get("history")
    ]
    area = _area(own[:1], size)
    about = {"box": area[0]} if area else {}
    return Move(
        image, fields.text("task_prompt"), "desktop", list(map(action, own)), history, fields.text("episode"), about
    )
