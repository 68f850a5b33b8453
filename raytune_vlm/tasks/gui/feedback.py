"""Reads a `table` or `steps` record's rejected answer, or its label. A bad answer is kept as a rejected one alone."""

from typing import Any

from raytune_vlm.data.fields import Fields, as_list
from raytune_vlm.data.unread import is_blank
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.feedback import lacking, verdict
from raytune_vlm.tasks.gui.geometry import Place, Size, on_screen
from raytune_vlm.tasks.gui.records import Context, numbers

BOX, POINT = ("rejected_box", "rejected_bbox"), ("rejected_point", "rejected_position")
OF_ELEMENT = (*BOX, *POINT, "rejected")
OF_STEP = ("rejected_action", "rejected_value", "rejected_position", "rejected_x", "rejected_y", "rejected")


def label(fields: Fields, context: Context) -> bool | None:
    return verdict(fields, "gui") if context.source.feedback == "labels" else None


def _require_any(given: Any, fields: Fields, names: tuple[str, ...]) -> None:
    if not given and fields.labelled:
        is_empty = any(map(fields.has, names))
        raise RecordError("its rejected answer is empty" if is_empty else lacking(names[0], fields, "gui"))


def rejected_place(fields: Fields, span: Size, order: str) -> Place | None:
    """A box, a point, or `rejected` for either."""
    spellings = {BOX: (4,), POINT: (2,), ("rejected",): (2, 4)}
    filled = {names: value for names in spellings if not is_blank(value := fields.get(*names))}
    _require_any(filled, fields, (POINT[0], *OF_ELEMENT))
    if len(filled) > 1:
        raise RecordError("it has both a rejected box and a rejected point; give one")
    places = (on_screen(numbers(value, names[0], *spellings[names]), span, order) for names, value in filled.items())
    return next(places, None)


def rejected_step(fields: Fields) -> Fields | None:
    """From an object under `rejected`, or from `rejected_` fields. Without an action, it is the step's own, changed."""
    if not is_blank(whole := fields.get("rejected")):
        return Fields(as_list(f"[{whole}]")[0] if isinstance(whole, str) else whole, fields.renamed)
    own = {name.partition("_")[2]: value for name in OF_STEP[:-1] if not is_blank(value := fields.get(name))}
    _require_any(own, fields, OF_STEP)
    if own and "action" not in own:
        kept = ("action", "value", *(() if own.keys() & {"position", "x", "y"} else ("position", "x", "y")))
        own = {name: fields.get(name) for name in kept} | own
    return Fields(own) if own else None
