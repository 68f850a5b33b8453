"""The GUI formats by name, and the cutting of a source into units."""

from collections.abc import Iterator, Sequence

from raytune_vlm.data import tables
from raytune_vlm.errors import UserError
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.gui import feedback, grounding, navigation, screenagent
from raytune_vlm.tasks.gui.records import Format
from raytune_vlm.tasks.gui.settings import GuiSource
from raytune_vlm.tasks.sources import check_fields, header, source_units

_BOX_COLUMNS = sorted({column for columns in grounding.BOX_COLUMNS.values() for column in columns})
_FINDING, _ACTING = ["task"], ["action_space"]
_JUDGED_STEP = ["label", *feedback.OF_STEP]
FORMATS = {
    "showui": Format(grounding.read_showui, ["img_url", "element"], [*_FINDING, "turns"]),
    "screenspot": Format(grounding.read_screenspot, ["img_url", "task", "bbox", "data_type", "img_size"], _FINDING),
    "table": Format(
        grounding.read_table,
        ["image", "instruction", "box", "point", "img_size", "episode", *_BOX_COLUMNS, "label", *feedback.OF_ELEMENT],
        [*_FINDING, "box", "units", "feedback"],
    ),
    "screenagent": Format(screenagent.read_click, [], _FINDING),
    "screenagent-steps": Format(screenagent.read_step, [], _ACTING),
    "guiact": Format(navigation.read_guiact, ["img_url", "task"], _ACTING),
    "mind2web": Format(navigation.read_mind2web, ["img_url", "task", "img_size"], _ACTING),
    "aitw": Format(navigation.read_aitw, ["img_url", "task"], _ACTING),
    "miniwob": Format(navigation.read_miniwob, ["img_url", "task"], _ACTING),
    "steps": Format(
        navigation.read_steps,
        ["image", "task", "action", "value", "position", "x", "y", "img_size", "history", "episode", *_JUDGED_STEP],
        [*_ACTING, "units", "feedback"],
    ),
}
_HEADERS: dict[str, list[Sequence[str]]] = {
    "table": [grounding.IMAGE, grounding.INSTRUCTION],
    "steps": [grounding.IMAGE, ["task"]],
    "screenspot": [["img_url", "img_filename"]],
}


def find_format(name: str) -> Format:
    found = plug_in(name, FORMATS, "GUI format")
    return found if isinstance(found, Format) else Format(found, settings=["task", "turns", "box", "units", *_ACTING])


def action_space_of(source: GuiSource) -> str | None:
    """The action space of a navigation source, as far as it can be told without its records."""
    usual = {name: name for name in ("mind2web", "aitw", "miniwob")} | {"steps": "web", "screenagent-steps": "desktop"}
    usual["guiact"] = navigation.guiact_space(source) or "web"
    return source.action_space or usual.get(source.format)


def check_source(source: GuiSource, labelled: bool) -> None:
    form = find_format(source.format)
    for key in ("box", "units", "turns", "task", "action_space", "feedback"):
        if key not in form.settings and getattr(source, key) != GuiSource.model_fields[key].default:
            raise UserError(f"{source.path}: the format '{source.format}' has no use for `{key}`")
    if source.format in FORMATS:
        check_fields(source.fields, [*form.fields, "id"], source.format)
    if source.format == "table" and labelled and not (source.box and source.units):
        raise UserError(f"{source.path}: say how its boxes are written, as in `box: xyxy` and `units: pixels`")


def units(source: GuiSource, labelled: bool, history: int) -> Iterator[tables.Unit]:
    check_source(source, labelled)
    form = find_format(source.format)
    if form.read in (screenagent.read_click, screenagent.read_step):
        if source.images:
            raise UserError(f"{source.path}: ScreenAgent's screenshots are in each task's folder; remove `images`")
        return screenagent.step_units(
            tables.find_files(source.path), history if form.read is screenagent.read_step else 0
        )
    return source_units(source, header(_HEADERS.get(source.format, []), source.fields))
