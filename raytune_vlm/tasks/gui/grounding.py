"""The formats whose records are elements to find."""

import re
from typing import get_args

from raytune_vlm.data.fields import IMAGE as COMMON_IMAGE
from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.data.unread import is_blank
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.gui import feedback, leftovers
from raytune_vlm.tasks.gui.geometry import Place, Size, centre, inside, is_near, on_screen, span_of
from raytune_vlm.tasks.gui.records import (
    Context,
    Element,
    Screen,
    declared_size,
    in_columns,
    numbers,
    published,
    screenshot,
)
from raytune_vlm.tasks.gui.settings import Grounding

IMAGE = (*COMMON_IMAGE, "screenshot", "img_url", "img_filename")
INSTRUCTION = ("instruction", "query", "description", "task")
BOX = ("box", "bbox")
BOX_COLUMNS = {
    "xyxy": ("x1", "y1", "x2", "y2"),
    "xywh": ("x", "y", "width", "height"),
    "yxyx": ("y1", "x1", "y2", "x2"),
    "yxhw": ("y", "x", "height", "width"),
    "cxcywh": ("cx", "cy", "width", "height"),
}
_PLATFORMS = {"ios": "mobile", "android": "mobile", "windows": "desktop", "macos": "desktop"}


def _box(fields: Fields, labelled: bool, *names: str) -> list[float] | None:
    value = fields.need(*names) if labelled else fields.get(*names)
    return numbers(value, names[0], 4) if labelled or value else None


def _element(entry: Fields, labelled: bool) -> Element:
    instruction, point, box = entry.text("instruction"), entry.get("point"), _box(entry, labelled, "bbox")
    point = on_screen(numbers(point, "point", 2), (1, 1)) if point else None
    return Element(instruction, box and on_screen(box, (1, 1)), point)


def read_showui(fields: Fields, context: Context) -> Screen:
    fields.metadata()
    if fields.has("bbox") and not fields.has("element"):
        raise RecordError("it is one element, not a list of them; use format: table, box: xyxy, units: relative")
    elements, faults = [], {}
    for at, entry in enumerate(as_list(fields.need("element")), 1):
        try:
            elements.append(_element(published(entry), fields.labelled))
        except RecordError as error:
            faults[at] = str(error)
    # Where most are inside out, the boxes are in another order, and the rest would be misread.
    inverted = {at: why for at, why in faults.items() if "inside out" in why}
    if faults and (not elements or len(inverted) > len(elements)):
        raise RecordError(f"element {(at := min(inverted or faults))}: {faults[at]}")
    if not elements:
        raise EmptyRecord("it has no elements")
    return Screen(screenshot(fields, context, ["img_url"]), elements, dropped=list(faults.values()))


def read_screenspot(fields: Fields, context: Context) -> Screen:
    """ShowUI's layout names the platform; the original names the system or site."""
    if fields.has("ui_type"):
        raise RecordError("it is ScreenSpot-Pro, whose boxes are corners; use format: table, box: xyxy, units: pixels")
    fields.metadata()
    if (box := _box(fields, fields.labelled, "bbox")) and 0 < max(box) <= 1:
        raise RecordError(f"its bbox {box} looks like fractions; for those, use format: table and units: relative")
    image = screenshot(fields, context, ["img_url", "img_filename"])
    box = box and on_screen(box, declared_size(fields, image), "xywh")
    platform = as_text(fields.get("split")).strip().lower()
    if platform not in ("mobile", "desktop", "web"):
        platform = _PLATFORMS.get(fields.text("data_source").strip().lower(), "web")
    about = {"benchmark": "screenspot", "part": f"{platform}_{fields.text('data_type').strip().lower()}"}
    return Screen(image, [Element(fields.text("task", "instruction"), box)], about=about)


def _click(fields: Fields, box: Place, span: Size, order: str) -> Place | None:
    """A table's `point`, where it is more than the box's centre."""
    if is_blank(given := fields.get("point")):
        return None
    if is_near(point := on_screen(numbers(given, "point", 2), span, order), centre(box), span):
        return None
    if not inside(point, box):
        raise RecordError(f"its point {given} is outside its box; give both in the same units and order")
    return point


def read_table(fields: Fields, context: Context) -> Screen:
    image, order, units = screenshot(fields, context, IMAGE), context.source.box, context.source.units
    if translations := [name for name in fields.values if re.fullmatch(r"instruction_[a-z]{2}", name)]:
        fields.metadata(*translations)
    box = point = rejected = None
    desirable, is_pair = feedback.label(fields, context), context.source.feedback == "pairs"
    if order and units:
        is_click = desirable is False and not is_blank(fields.get("point"))  # a bad click needs no box
        needed = fields.labelled and not is_click
        columns = BOX_COLUMNS[order] if not fields.has(*BOX) and all(map(fields.has, BOX_COLUMNS[order])) else ()
        if cells := in_columns(fields, columns, units):
            box = numbers(cells, ", ".join(columns), 4) if needed or any(cells) else None
        else:
            box = _box(fields, needed, *BOX)
        if box or is_click:
            span = span_of(units, declared_size(fields, image, "width") if units == "pixels" else ())
        if is_click:
            box, rejected = None, on_screen(numbers(fields.get("point"), "point", 2), span, order)
        elif box:
            point = _click(fields, box := on_screen(box, span, order), span, order)
            leftovers.of_element(fields, box, span, *columns, *feedback.OF_ELEMENT * is_pair)
            rejected = feedback.rejected_place(fields, span, order) if is_pair else None
            box, rejected = (None, box) if desirable is False else (box, rejected)
    if (task := as_text(fields.get("grounding_task")).lower()) not in ("", *get_args(Grounding)):
        raise RecordError(f"there is no grounding task '{task}'; {suggest(task, get_args(Grounding))}")
    element = Element(fields.text(*INSTRUCTION), box, point, rejected)
    return Screen(image, [element], as_text(fields.get("episode")), task=task or None, desirable=desirable)
