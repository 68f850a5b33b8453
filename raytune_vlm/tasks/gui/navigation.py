"""The formats whose records are the steps of episodes."""

import re
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.data.harmless import declare_class
from raytune_vlm.data.unread import is_blank
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.gui import feedback, leftovers
from raytune_vlm.tasks.gui.geometry import Place, Size, centre, clipped, corners, divided, on_screen, span_of
from raytune_vlm.tasks.gui.grounding import IMAGE
from raytune_vlm.tasks.gui.records import (
    Action,
    Context,
    Move,
    Past,
    declared_size,
    in_columns,
    numbers,
    published,
    screenshot,
    size_in,
    with_suffix,
)
from raytune_vlm.tasks.gui.settings import GuiSource

_WITHOUT_VALUE = ("CLICK", "HOVER", "TAP", "SELECT_TEXT", "SWIPE", "ENTER")
_WITHOUT_POINT = ("ANSWER", "COPY", "SCROLL", "ENTER")


def _value(value: Any) -> str | None:
    return as_text(value) or None


def _position(value: Any, span: Size = (1, 1)) -> Place | None:
    if is_blank(value):
        return None
    found = numbers(value, "position", 2, 4)
    return [number for at in range(0, len(found), 2) for number in on_screen(found[at : at + 2], span)]


def _answered(fields: Fields, name: str) -> bool:
    return fields.labelled or bool(fields.get(name))


def _several(value: Any) -> list[Fields]:
    if not (actions := as_list(value)):
        raise RecordError("a step has no action")
    return [published(action) for action in actions]


def _first_screen(fields: Fields) -> str:
    """Names an episode in the formats that do not."""
    first = next(map(published, as_list(fields.get("step_history"))), fields)
    return as_text(first.get("img_url"))


def guiact_space(source: GuiSource) -> str | None:
    name = storage.name(source.path).lower()
    return "phone" if "smartphone" in name else "web" if "web-" in name else None


def _guiact_action(action: Fields) -> Action:
    """Its records also fill in fields that an action does not take."""
    name = action.text("action_type").strip().upper()
    value = _value(action.get("action_value")) if name not in _WITHOUT_VALUE else None
    return Action(name, value, _position(action.get("point")) if name not in _WITHOUT_POINT else None)


def read_guiact(fields: Fields, context: Context) -> Move:
    fields.metadata()

    def actions(step: Fields) -> list[Action]:
        return list(map(_guiact_action, _several(step.get("step")) if step.has("step") else [step]))

    earlier = map(published, context.recent(fields.get("step_history")))
    history = [Past(with_suffix(step.get("img_url"), ".png"), actions(step)) for step in earlier]
    space = guiact_space(context.source) or ("phone" if isinstance(fields.get("step"), dict) else "web")
    image = context.images.load(with_suffix(fields.need("img_url"), ".png"))
    answer = actions(fields) if _answered(fields, "step") else []
    return Move(image, fields.text("task"), space, answer, history, _first_screen(fields))


def _mind2web_box(step: Any) -> Place:
    edges = published(published(step).need("bbox"))
    return numbers([edges.need(name) for name in ("x", "y", "width", "height")], "bbox", 4)


def _mind2web_action(step: Any, summary: Any, size: Size) -> Action:
    """A click's value is its element's label, which `step_repr` holds as in `[button] Search -> CLICK`."""
    operation = published(published(step).need("operation"))
    name, label = operation.text("op").strip().upper(), re.search(r"\](.*)->", as_text(summary), re.DOTALL)
    value = as_text(operation.get("value")) if name != "CLICK" else label[1].strip() if label else None
    return Action(name, value, centre(clipped(divided(corners(_mind2web_box(step), "xywh"), size))))


def read_mind2web(fields: Fields, context: Context) -> Move:
    fields.metadata()
    image, episode = context.images.load(fields.need("img_url")), fields.text("annot_id")
    size, history = declared_size(fields, image), []
    steps, summaries = context.recent(fields.get("step_history")), context.recent(fields.get("repr_history"))
    for at, entry in enumerate(steps):
        if (record := published(entry)).has("step"):
            own = size_in(record.get("img_size") or size)
            action = _mind2web_action(record.get("step"), record.get("step_repr"), own)
            history.append(Past(record.get("img_url"), [action]))
        elif len(summaries) == len(steps):
            action = _mind2web_action(entry, summaries[at], size)
            history.append(Past(f"{episode}-{record.text('action_uid')}.jpg", [action]))
        else:
            raise RecordError("its step_history and repr_history differ in length")
    move = Move(image, fields.text("task"), "mind2web", [], history, episode)
    if _answered(fields, "step"):
        box = on_screen(_mind2web_box(fields.need("step")), size, "xywh")
        action = _mind2web_action(fields.need("step"), fields.get("step_repr"), size)
        part = as_text(fields.get("split")).strip().lower()
        move.actions, move.about = [action], {"benchmark": "mind2web", "part": part, "episode": episode, "box": box}
    return move


def _aitw_action(step: Fields) -> tuple[Action, dict[str, Any]]:
    """The action to write, and the gesture as it was recorded."""
    step = published(step.get("step")) if step.has("step") and not step.has("action_type_text") else step
    name = step.text("action_type_text").strip().upper()
    if name != "CLICK":
        return Action(name, as_text(step.get("type_text")) if name == "TYPE" else None), {}
    touch, lift = (numbers(step.need(end), end, 2) for end in ("touch", "lift"))
    return Action(name, None, on_screen(centre([*touch, *lift]), (1, 1))), {"gesture": [*touch, *lift]}


def read_aitw(fields: Fields, context: Context) -> Move:
    fields.metadata()
    earlier = map(published, context.recent(fields.get("step_history")))
    history = [Past(with_suffix(one.get("img_filename", "img_url"), ".png"), [_aitw_action(one)[0]]) for one in earlier]
    image = context.images.load(with_suffix(fields.need("img_url"), ".png"))
    move = Move(image, fields.text("task"), "aitw", [], history, as_text(fields.get("ep_id")))
    if _answered(fields, "action_type_text"):
        action, gesture = _aitw_action(fields)
        if len(annotations := numbers(fields.get("annot_position") or [], "annot_position")) % 4:
            raise RecordError("its annot_position is not a list of y, x, h, w quadruples")
        part = as_text(fields.get("domain")).strip().lower()
        move.actions, move.about = [action], {"benchmark": "aitw", "part": part, "annotations": annotations, **gesture}
    return move


def _miniwob_action(step: Fields) -> tuple[Action, dict[str, Any]]:
    if (name := step.text("action_type").strip().upper()) != "CLICK":
        return Action(name, as_text(step.get("action_meta"))), {}
    box = on_screen(numbers(step.need("action_meta"), "action_meta", 4), (1, 1))
    return Action(name, None, centre(box)), {"box": box}


def read_miniwob(fields: Fields, context: Context) -> Move:
    fields.metadata()
    earlier = map(published, context.recent(fields.get("step_history")))
    history = [Past(step.get("img_url"), [_miniwob_action(step)[0]]) for step in earlier]
    move = Move(
        context.images.load(fields.need("img_url")), fields.text("task"), "miniwob", [], history, _first_screen(fields)
    )
    if _answered(fields, "action_type"):
        action, move.about = _miniwob_action(fields)
        move.actions = [action]
    return move


def _plain_action(step: Fields, span: Size, units: str | None, path: str, *read: str) -> Action:
    columns = ("x", "y") if is_blank(position := step.get("position")) and step.has("x") and step.has("y") else ()
    if not all(map(is_blank, cells := in_columns(step, columns, units))):
        position = cells
    action = Action(step.text("action").strip().upper(), _value(step.get("value")), _position(position, span))
    leftovers.of_step(step, action, path, *columns, *read)
    return action


def read_steps(fields: Fields, context: Context) -> Move:
    """Our plain form: `action`, `value` and `position`, in the record and in each entry of its `history`."""
    image, units, history = screenshot(fields, context, IMAGE), context.source.units, []
    span = span_of(units or "relative", declared_size(fields, image) if units == "pixels" else ())
    for step in (Fields(entry, context.source.fields) for entry in context.recent(fields.get("history"))):
        declare_class(step)
        own = size_in(step.get("img_size")) if units == "pixels" and step.get("img_size") else span
        history.append(Past(step.get(*IMAGE), [_plain_action(step, own, units, "history.")]))
    desirable, is_pair = feedback.label(fields, context), context.source.feedback == "pairs"
    answer = (
        [_plain_action(fields, span, units, "", *feedback.OF_STEP * is_pair)] if _answered(fields, "action") else []
    )
    other = feedback.rejected_step(fields) if is_pair and answer else None
    rejected = [_plain_action(other, span, units, "rejected.")] if other else []
    answer, rejected = ([], answer) if desirable is False else (answer, rejected)
    space = as_text(fields.get("action_space")) or "web"
    return Move(
        image, fields.text("task"), space, answer, history, as_text(fields.get("episode")), {}, rejected, desirable
    )
