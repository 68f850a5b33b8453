"""The formats whose records are elements to find."""

import re
from typing import get_args

from raytune_vlm.data.fields import IMAGE as COMMON_IMAGE
from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.gui.geometry import corners, on_screen, span_of
from raytune_vlm.tasks.gui.records import Context, Element, Screen, declared_size, numbers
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


def _box(fields: Fields, *names: str) -> list[float] | None:
    value = fields.need(*names) if fields.labelled else fields.get(*names)
    return numbers(value, names[0], 4) if fields.labelled or value else None


def read_showui(fields: Fields, context: Context) -> Screen:
    elements = []
    for at, entry in enumerate(as_list(fields.need("element")), 1):
        try:
            box = _box(one := Fields(entry, labelled=fields.labelled), "bbox")
            point = on_screen(numbers(one.get("point"), "point", 2), (1, 1)) if one.get("point") else None
            elements.append(Element(one.text("instruction"), box and on_screen(box, (1, 1)), point))
        except RecordError as error:
            raise RecordError(f"element {at}: {error}") from None
    if not elements:
        raise EmptyRecord("it has no elements")
    return Screen(context.images.load(fields.need("img_url")), elements)


def read_screenspot(fields: Fields, context: Context) -> Screen:
    """ShowUI's layout names the platform; the original names the system or site."""
    if fields.has("ui_type"):
        raise RecordError("it is ScreenSpot-Pro, whose boxes are corners; use format: table, box: xyxy, units: pixels")
    image, box = context.images.load(fields.need("img_url", "img_filename")), _box(fields, "bbox")
    box = box and on_screen(corners(box, "xywh"), declared_size(fields, image))
    platform = as_text(fields.get("split")).strip().lower()
    if platform not in ("mobile", "desktop", "web"):
        platform = _PLATFORMS.get(fields.text("data_source").strip().lower(), "web")
    about = {"benchmark": "screenspot", "part": f"{platform}_{fields.text('data_type').strip().lower()}"}
    return Screen(image, [Element(fields.text("task", "instruction"), box)], about=about)


def read_table(fields: Fields, context: Context) -> Screen:
    image, order, units = context.images.load(fields.need(*IMAGE)), context.source.box, context.source.units
    box = None
    if order and units:
        columns = BOX_COLUMNS[order]
        if not fields.has(*BOX) and all(map(fields.has, columns)):
            cells = [fields.get(column) for column in columns]
            for cell in cells if units == "pixels" else ():
                if isinstance(cell, str) and re.fullmatch(r"[1-9]\.\d{3}", cell):
                    raise RecordError(f"the point in '{cell}' could mark thousands or decimals; write whole pixels")
            box = numbers(cells, ", ".join(columns), 4) if fields.labelled or any(cells) else None
        else:
            box = _box(fields, *BOX)
        span = span_of(units, declared_size(fields, image) if units == "pixels" else ())
        box = box and on_screen(corners(box, order), span)
    if (task := as_text(fields.get("grounding_task")).lower()) not in ("", *get_args(Grounding)):
        raise RecordError(f"there is no grounding task '{task}'; {suggest(task, get_args(Grounding))}")
    return Screen(image, [Element(fields.text(*INSTRUCTION), box)], as_text(fields.get("episode")), task=task or None)
