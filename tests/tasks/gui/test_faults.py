"""GUI records that must not be trained on as they are, and the fields that are left of those that may."""

import json

import pytest

from raytune_vlm.tasks.gui.actions import fault
from raytune_vlm.tasks.gui.prompts import ACTION_SPACES
from raytune_vlm.tasks.gui.records import Action
from tests.gui_data import screenshot, shown
from tests.harness import ready_for, said

TABLE = {"format": "table", "box": "xyxy", "units": "pixels"}
STEPS, PIXELS = {"format": "steps"}, {"format": "steps", "units": "pixels"}
STEP = {"image": "a.png", "task": "go"}
CLICK = STEP | {"action": "click", "position": [0.2, 0.3]}
ROW = {"image": "a.png", "instruction": "Save", "box": [20, 10, 60, 30]}
SAVE = {"instruction": "Save", "bbox": [0.1, 0.2, 0.3, 0.4]}
SPOT = {"img_filename": "a.png", "instruction": "x", "data_type": "icon", "data_source": "ios"}
PASSAGE = "The dialog that opened a moment ago hides the second button."


@pytest.fixture
def read(model, tmp_path):
    """The screenshot is 200 by 100."""
    screenshot(tmp_path / "a.png", size=(200, 100))

    def run(record, source, *overrides):
        (file := tmp_path / ("d.csv" if isinstance(record, str) else "d.json")).write_text(
            record if isinstance(record, str) else json.dumps([record])
        )
        data, events = {"train": [{"path": str(file), **source}], "cache": str(tmp_path / "c"), "max_rejected": 1}, []
        recipe = {"task": "gui", "model": {"name": model("qwen2vl")}, "data": data}
        ready = ready_for(recipe, *overrides, sink=events.append)
        ready.told = said(events)
        return ready

    return run


def target(ready):
    assert not ready.faults
    (sample,) = shown(ready)
    return sample["target"]


def mind2web(operation, width=9):
    step = {"operation": operation, "bbox": {"x": 9, "y": 9, "width": width, "height": 9}}
    return {"annot_id": "e", "img_url": "a.png", "task": "go", "step": step}


@pytest.mark.parametrize(
    ("record", "source", "reason"),
    [
        (STEP | {"action": "click", "coordinate": [0.2, 0.3]}, STEPS, "CLICK has no `position`"),
        (STEP | {"action": "input", "text": "tea"}, STEPS, "INPUT has no `value`"),
        (CLICK | {"position": [0.1, 0.1, 0.3, 0.2]}, STEPS, "CLICK takes one point"),
        (CLICK | {"action": "input", "value": "a", "position": [0, 0, 1, 1]}, STEPS, "INPUT takes one point"),
        (CLICK | {"action": "swipe", "action_space": "phone"}, STEPS, "two points"),
        (CLICK, PIXELS, "fractions"),
        (CLICK | {"position": [9, 9], "img_size": [100, 100]}, PIXELS, "upright image is 200x100"),
        ({"img_url": "a", "task": "go", "step": [{"action_type": "hover"}]}, {"format": "guiact"}, "no `position`"),
        ({"img_url": "a", "task": "go", "action_type_text": "type"}, {"format": "aitw"}, "TYPE has no `value`"),
        (mind2web({"op": "SELECT", "value": ""}), {"format": "mind2web"}, "SELECT has no `value`"),
        (mind2web({"op": "CLICK"}, width=0), {"format": "mind2web"}, "no area"),
        (SPOT | {"bbox": [0.9, 0.1, 0.95, 0.2]}, {"format": "screenspot"}, "fractions"),
        (SPOT | {"bbox": [9, 9, 0, 9]}, {"format": "screenspot"}, "no area"),
        (ROW | {"box": [0.9, 0.1, 0.95, 0.2]}, TABLE | {"box": "xywh"}, "fractions"),
        (ROW | {"box": [0, 0, 1, 1]}, TABLE | {"units": "thousandths"}, "fractions"),
        (ROW | {"box": [0, 0, 0, 0]}, TABLE, "no area"),
        (ROW | {"box": [5, 9, 50, 9]}, TABLE, "no area"),
        (ROW | {"point": [150, 20]}, TABLE, "outside its box"),
        (SAVE | {"image": "a.png"}, {"format": "showui"}, "use format: table"),
    ],
)
def test_a_faulty_action_or_box_is_rejected(read, record, source, reason):
    (reject,) = read(record, source).rejects
    assert reason in reject["reason"]


def test_what_each_of_our_actions_needs():
    def refused(value, position):
        uses = ((name, use) for space in ("web", "phone", "desktop") for name, use in ACTION_SPACES[space].items())
        return " ".join(sorted({name for name, use in uses if fault(Action(name, value, position), use)}))

    assert refused("a", None) == "CLICK DOUBLE_CLICK DRAG HOVER MOVE SELECT SELECT_TEXT SWIPE TAP"
    assert refused(None, [0, 0]) == "ANSWER COPY INPUT PRESS SCROLL SELECT SELECT_TEXT SWIPE TEXT WAIT"
    assert not fault(Action("ANSWER", "a"), "the value is the reply and the position is not used.")
    assert fault(Action("LONG_PRESS"), "hold it.") == "LONG_PRESS has no `position`"


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ("image,task,action,x,y\na.png,go,click,50,25\n", {}),
        (CLICK | {"position": [100, 50], "img_size": [400, 200]}, {}),
        (CLICK | {"position": [25, 12.5], "image_size": "100x50"}, {}),
        (CLICK | {"position": [100, 50], "image_width": 400, "image_height": 200}, {}),
        (CLICK | {"position": [100, 50], "screen": {"width": 400, "height": 200}}, {"img_size": "screen"}),
        (STEP | {"action": "click", "coordinate": [50, 25], "resolution": [200, 100]}, {"position": "coordinate"}),
    ],
)
def test_a_steps_pixels_are_those_of_its_stated_size(read, record, fields):
    assert target(read(record, PIXELS | {"fields": fields})).endswith("'position': [0.25, 0.25]}")


def test_an_earlier_step_has_its_own_size_and_a_faulty_one_is_never_learned(read):
    history = [CLICK | {"position": [100, 50], "img_size": [1000, 500]}, STEP | {"action": "click"}]
    ready = read(record := CLICK | {"position": [50, 25], "history": history}, PIXELS)
    assert "[0.1, 0.1]" in shown(ready)[0]["text"] and "1 sample(s) show a faulty earlier action: CLICK" in ready.told
    (reject,) = read(record, PIXELS, "gui.history={mode: vtvt, supervised: true}").rejects
    assert reject["reason"] == "an earlier CLICK has no `position`"


@pytest.mark.parametrize(("point", "click"), [([30, 15], "[0.15, 0.15]"), ([41, 20], "[0.2, 0.2]")])
def test_a_tables_point_is_its_click(read, point, click):
    assert target(read(ROW | {"point": point}, TABLE)) == click


@pytest.mark.parametrize("turns", [1, 3])
def test_a_bad_element_is_left_out_and_counted_by_its_reason(read, turns):
    bad = [{"bbox": [0.2] * 4}, {"bbox": [9, 9, 20, 20]}, {"bbox": [5, 5, 30, 30]}, {"instruction": ""}]
    source = {"format": "showui", "turns": turns}
    ready = read({"img_url": "a.png", "element": [*(SAVE | one for one in bad), SAVE]}, source)
    assert target(ready) == "[0.2, 0.3]" and not ready.rejects
    for count, reason in ((1, "the box has no area"), (2, "[…] is off a screen"), (1, "its 'instruction' is empty")):
        assert f"{count} sample(s) left out, as unusable elements: {reason}" in ready.told
    assert "no area" in read({"img_url": "a.png", "element": [SAVE | bad[0]]}, source).rejects[0]["reason"]
    sized = SAVE | {"bbox": [0.5, 0.5, 0.1, 0.1]}
    (reject,) = read({"img_url": "a.png", "element": [SAVE, sized, sized]}, source).rejects
    assert reject["reason"].startswith("element 2: the box with corners")


def test_an_overlong_element_is_left_out(read):
    record = {"img_url": "a.png", "element": [SAVE | {"instruction": "word " * 400}, SAVE]}
    ready = read(record, {"format": "showui"}, "gui.max_length=300")
    assert target(ready) == "[0.2, 0.3]" and "elements: it is over gui.max_length" in ready.told


TYPED = STEP | {"action": "input", "value": "tea"}


@pytest.mark.parametrize(
    ("record", "source", "name"),
    [
        (TYPED | {"coordinate": [0.2, 0.3]}, STEPS, "coordinate"),
        (TYPED | {"tap_x": 0.2, "tap_y": 0.3}, STEPS, "tap_x"),
        (CLICK | {"end": {"x": 0.5, "y": 0.5}}, STEPS, "end"),
        (CLICK | {"typed_text": "tea"}, STEPS, "typed_text"),
        (CLICK | {"button": "right"}, STEPS, "button"),
        (STEP | {"action": "enter", "text": "tea"}, STEPS, "text"),
        (CLICK | {"history": [TYPED | {"point": [0.2, 0.3]}]}, STEPS, "history.point"),
        (CLICK | {"position": [9, 9], "screen_size": [400, 200]}, PIXELS, "screen_size"),
        (CLICK | {"after": "b.png"}, STEPS, "after"),
        (CLICK | {"is_correct": False}, STEPS, "is_correct"),
        (ROW | {"context": PASSAGE}, TABLE, "context"),
        (ROW | {"click": [25, 25]}, TABLE, "click"),
        (ROW | {"label": "bad"}, TABLE, "label"),
    ],
)
def test_a_field_that_matters_stops_the_job_until_it_is_ignored(read, record, source, name):
    (stop,) = read(record, source).faults
    assert f"`{name}` is not read" in stop and not read(record, source | {"ignore": [name]}).faults


EXTRAS = {"thought": PASSAGE, "img_size": [200, 100], "step_id": 1, "split": "train"}
TAP = {"action_type_text": "click", "touch": [0.2, 0.3], "lift": [0.2, 0.3], "img_filename": "b.png", "goal": PASSAGE}
PRESS = {"action_type": "click", "action_meta": [0.1, 0.2, 0.3, 0.4], "img_url": "a.png", "goal": PASSAGE}
HOVER = {"action_type": "hover", "action_value": "a", "point": [0.2, 0.3], "text": PASSAGE, "element": {"id": 1}}
NAMED = mind2web({"op": "CLICK", "value": "a", "original_op": "HOVER"})
NAMED["step"] |= {"pos_candidates": [{"tag": "a"}], "action_uid": "u"}


@pytest.mark.parametrize(
    ("record", "source"),
    [
        (EXTRAS | {"img_url": "a.png", "element": [SAVE | {"context": PASSAGE, "label": "a"}]}, {"format": "showui"}),
        (EXTRAS | SPOT | {"bbox": [9, 9, 9, 9]}, {"format": "screenspot"}),
        (
            EXTRAS | HOVER | {"img_url": "a", "task": "go", "step": [HOVER], "step_history": [HOVER]},
            {"format": "guiact"},
        ),
        (EXTRAS | TAP | {"img_url": "a", "task": "go", "step": TAP, "step_history": [TAP]}, {"format": "aitw"}),
        (EXTRAS | PRESS | {"task": "go", "step": PRESS, "step_history": [PRESS]}, {"format": "miniwob"}),
        (
            EXTRAS | NAMED | {"step_history": [NAMED["step"]], "repr_history": ["[a] b -> CLICK"]},
            {"format": "mind2web"},
        ),
        (ROW | {"label": "button", "x": 40, "y": 20, "instruction_fr": PASSAGE, "size": [200, 100]}, TABLE),
        (CLICK | {"text": "Save", "bbox": [0.1, 0.2, 0.3, 0.4], "button": "left", "screen_size": [9, 9]}, STEPS),
        (STEP | {"action": "enter", "touch": [-1, -1], "key": "Enter"}, STEPS),
    ],
)
def test_published_layouts_and_harmless_fields_are_not_stopped(read, record, source):
    ready = read(record, source)
    assert (ready.faults, ready.counts()["train"]) == ([], 1)
