"""Every GUI format, and the conversations that are made of it."""

import json
from collections import Counter

import pytest
from PIL import Image
from pytest import approx

from raytune_vlm.errors import UserError
from tests import gui_data
from tests.gui_data import SHORT, screenshot, shown
from tests.harness import ready_for

SAVE = {"instruction": "Save", "bbox": [0.1, 0.2, 0.3, 0.4], "point": [0.15, 0.3]}
SHOWUI = {"img_url": "a.png", "img_size": [112, 84], "element": [SAVE]}
TABLE = {"format": "table", "box": "xyxy", "units": "pixels"}
BARE = ["gui.prompts.navigation='{task}:'"]


@pytest.fixture
def read(model, tmp_path):
    for seed, name in enumerate(["a.png", "b.png", "c.png", "e1-u0.jpg"]):
        screenshot(tmp_path / "images" / name, seed)
    (tmp_path / "metadata").mkdir()

    def run(records, source, *overrides, name="data.json"):
        file = tmp_path / "metadata" / name
        file.write_bytes(records if isinstance(records, bytes) else json.dumps(records).encode())
        source = {"format": source} if isinstance(source, str) else source
        return gui_data.read(model("qwen2vl"), {"path": str(file), **source}, f"gui.prompts={SHORT}", *overrides)

    return run


def asked(sample):
    return sample["text"].removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]


@pytest.mark.parametrize(
    ("task", "prompt", "target"),
    [
        ("text2point", "what is▣Save", "[0.15, 0.3]"),
        ("text2bbox", "what is square▣Save", "[0.1, 0.2, 0.3, 0.4]"),
        ("point2text", "the top▣[0.15, 0.3]", "Save"),
        ("bbox2text", "the top square▣[0.1, 0.2, 0.3, 0.4]", "Save"),
    ],
)
def test_the_four_grounding_tasks(read, task, prompt, target):
    (sample,) = shown(read([SHOWUI], "showui", f"gui.tasks={{{task}: 1}}"))
    assert (asked(sample), sample["target"], sample["learned"]) == (prompt, target, f"{target}<|im_end|>")


@pytest.mark.parametrize(("units", "target"), [("thousandths", "[150, 300]"), ("pixels", "[17, 25]")])
def test_targets_follow_the_convention_and_pixels_are_the_resized_ones(read, tmp_path, units, target):
    screenshot(tmp_path / "images/a.png", size=(448, 336))
    (sample,) = shown(read([SHOWUI], "showui", f"gui.coordinates={units}"))
    assert (sample["target"], sample["image_size"]) == (target, [448, 336])


def test_tasks_wordings_and_positions_are_drawn_once_for_a_screenshot_in_a_step(read):
    record = SHOWUI | {"element": [SAVE, SAVE | {"instruction": "Open"}]}
    options = "gui.tasks={text2point: 3, bbox2text: 1}", "gui.image_position=random", "train.epochs=120"
    prompts = [asked(one).replace("Open", "Save") for one in shown(read([record], "showui", *options), training=True)]
    assert prompts[::2] == prompts[1::2]
    assert {"▣what is\nSave", "what is▣Save", "which of\nSave▣"} <= set(prompts)
    assert Counter("Save" in prompt for prompt in prompts)[True] / len(prompts) == approx(0.75, abs=0.1)


def test_a_conversation_draws_without_replacement_and_drops_turns_to_fit(read):
    record = SHOWUI | {"element": [SAVE | {"instruction": f"item{n}"} for n in range(6)]}
    source = {"format": "showui", "turns": 4}
    samples = shown(read([record], source, "train.epochs=5"), training=True)
    for sample in samples:
        assert sum(f"item{n}" in sample["text"] for n in range(6)) == sample["learned"].count("<|im_end|>") == 4
        assert sample["text"].count("▣") == 1
    assert len({sample["text"] for sample in samples}) > 1
    (short,) = shown(read([record], source, "train.epochs=1", "gui.max_length=90"), training=True)
    assert 1 < short["learned"].count("<|im_end|>") < 4


def test_an_element_outside_the_crop_is_shown_on_the_whole_screenshot(read):
    whole = {"instruction": "All", "bbox": [0, 0, 1, 1]}
    middle = {"instruction": "Dot", "bbox": [0.49, 0.49, 0.51, 0.51]}
    ready = read([SHOWUI | {"element": [whole, middle]}], "showui", "gui.crop=[0.6, 0.7]", "train.epochs=6")
    texts = [one["text"] for one in shown(ready, training=True)]
    assert all(text.endswith("[0.5, 0.5]") for text in texts if "All" in text)
    assert len({text for text in texts if "Dot" in text}) == 6
    assert shown(ready)[1]["target"] == "[0.5, 0.5]"


@pytest.mark.parametrize(
    "record",
    [
        {"img_url": "a.png", "img_size": [224, 168], "task": "x", "bbox": [56, 42, 56, 42], "split": "mobile"},
        {"img_filename": "a.png", "instruction": "x", "bbox": [28, 21, 28, 21], "data_source": "ios"},
    ],
)
def test_both_layouts_of_screenspot(read, record):
    (sample,) = shown(read([record | {"data_type": "icon"}], "screenspot"))
    assert (sample["box"], sample["part"]) == ([0.25, 0.25, 0.5, 0.5], "mobile_icon")


@pytest.mark.parametrize(
    ("text", "box", "units"),
    [
        ('image,instruction,box\na.png,go,"[28, 42, 56, 63]"\n', "xyxy", "pixels"),
        ("\ufeffMy boxes\r\n\r\nImage;Instruction;BBox\r\na.png;go;28 42 28 21\r\n\r\n", "xywh", "pixels"),
        ("image;instruction;x1;y1;x2;y2\na.png;go;0,25;0,5;0,5;0,75\n", "xyxy", "relative"),
        ("image\tinstruction\tbox\na.png\tgo\t500,250,750,500\n", "yxyx", "thousandths"),
        ("image,instruction,box\na.png,go,0.375 0.625 0.25 0.25\n", "cxcywh", "relative"),
        ("image,instruction,box\na.png,go,42 28 21 28\n", "yxhw", "pixels"),
    ],
)
def test_a_table_in_any_declared_convention(read, text, box, units):
    (sample,) = shown(read(text.encode(), TABLE | {"box": box, "units": units}, name="t.csv"))
    assert sample["box"] == [0.25, 0.5, 0.5, 0.75]


@pytest.mark.parametrize("number", ["1.200", "1,200"])
def test_a_thousands_mark_is_not_guessed_at(read, number):
    ready = read(f"image;instruction;x1;y1;x2;y2;img_size\na.png;go;{number};5;50;9;\n".encode(), TABLE, name="t.csv")
    assert "thousands or decimals" in ready.rejects[0]["reason"]


def test_boxes_are_on_the_upright_image(read, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (112, 84)).save(tmp_path / "images/turned.jpg", exif=exif)
    record = {"image": "turned.jpg", "instruction": "x", "box": [0, 0, 42, 28]}
    ready = read([record, record | {"img_size": [112, 84]}], TABLE)
    assert shown(ready)[0]["box"] == [0, 0, 0.5, 0.25]
    assert "upright image is 84x112" in ready.rejects[0]["reason"]


@pytest.mark.parametrize(
    ("box", "reason"),
    [
        ([50, 10, 20, 30], "inside out"),
        ([500, 10, 600, 30], "off a screen"),
        ([0.1, 0.1, 0.4, 0.4], "fractions"),
        ([1, 2, 3], "must be 4 numbers"),
        ("1 2 nan 4", "must be 4 numbers"),
        (None, "must be 4 numbers"),
    ],
)
def test_a_box_that_cannot_be_right_is_rejected(read, box, reason):
    (reject,) = read([{"image": "a.png", "instruction": "x", "box": box}], TABLE).rejects
    assert reason in reject["reason"]


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ({"format": "table"}, "", "say how its boxes"),
        ({"format": "aitw", "turns": 3}, "", "no use for `turns`"),
        ({"format": "aitw", "action_space": "fone"}, "", "did you mean 'phone'"),
        ({"format": "showui"}, "gui.history={supervised: true}", "needs mode vtvt"),
        ({"format": "showui"}, "gui.selection={ratio: 0.5, layers: [[9, 12, 1]]}", "flags none"),
    ],
)
def test_settings_that_cannot_work_are_refused(read, source, override, message):
    with pytest.raises(UserError, match=message):
        read([SHOWUI], source, *filter(None, [override]))


def action(name, value=None, position=None):
    return str({"action": name, "value": value, "position": position})


def miniwob(steps):
    history = [{"img_url": f"{name}.png", "action_type": "type", "action_meta": name} for name in "abc"[:steps]]
    click = {"action_type": "click", "action_meta": [0.1, 0.1, 0.3, 0.2]}
    return [{"task": "go", "img_url": "a.png", "step_history": history, **click}]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("tttt", "bc▣"), ("vvvv", "▣▣▣"), ("vtvt", "▣b▣c▣"), ("tvtv", "b▣c▣▣"), ("vvtt", "▣▣bc▣"), ("ttvv", "bc▣▣▣")],
)
def test_the_six_history_modes(read, mode, expected):
    (sample,) = shown(read(miniwob(3), "miniwob", *BARE, f"gui.history={{steps: 2, mode: {mode}}}"))
    assert asked(sample) == "go:" + "".join(c if c == "▣" else action("TYPE", c) + "\n" for c in expected)
    assert sample["learned"] == action("CLICK", None, [0.2, 0.15]) + "<|im_end|>"


def test_supervised_history_is_learned_but_not_scored(read):
    ready = read(miniwob(2), "miniwob", *BARE, "gui.history={mode: vtvt, supervised: true}", "train.epochs=1")
    answer = action("CLICK", None, [0.2, 0.15]) + "<|im_end|>"
    assert shown(ready, training=True)[0]["learned"] == action("TYPE", "a") + action("TYPE", "b") + answer
    assert shown(ready)[0]["learned"] == answer


def test_an_episode_without_a_name_stays_on_one_side(read):
    (first,), (second,) = miniwob(0), miniwob(1)
    with pytest.raises(UserError, match="none can be held out"):
        read([first, second | {"img_url": "b.png"}], "miniwob", "data.validation_share=0.5")


def test_a_template_like_llavas_keeps_images_in_place_and_ends_every_answer(model, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role | upper }}: {% for p in m.content if p.type == 'image' %}<image>{% endfor %}"
        "{% for p in m.content if p.type == 'text' %}{{ p.text }} {% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    screenshot(tmp_path / "a.png")
    (tmp_path / "t.jinja").write_text(template)
    (tmp_path / "d.json").write_text(json.dumps([SHOWUI | {"element": [SAVE, SAVE]}]))
    source = {"path": str(tmp_path / "d.json"), "format": "showui", "turns": 2}
    options = f"gui.template={tmp_path}/t.jinja", f"gui.prompts={SHORT}", "gui.vary_prompts=false"
    (sample,) = shown(gui_data.read(model("llava"), source, *options), training=True)
    assert sample["text"].startswith("<s>USER: what is\nSave ASSISTANT:")
    assert sample["learned"] == " [0.15, 0.3]<|endoftext|>" * 2


def test_a_long_episode_loses_its_oldest_steps_and_never_its_answer(read):
    settings = *BARE, "gui.history.mode=vtvt", "gui.max_length=160"
    (sample,) = shown(read(miniwob(3), "miniwob", *settings))
    assert asked(sample) == f"go:▣{action('TYPE', 'c')}\n▣" and "CLICK" in sample["learned"]
    assert "gui.max_length" in read(miniwob(3), "miniwob", *settings, "gui.overlong=reject").rejects[0]["reason"]


def test_guiact_picks_its_action_space_and_joins_actions(read):
    typing = {"action_type": "input", "action_value": "tea {task}", "point": [0.5, 0.1]}
    swipe = {"action_type": "swipe", "action_value": None, "point": [[0.1, 0.2], [0.3, 0.4]]}
    web = {"img_url": "a", "task": "{actions}", "step": [typing, {"action_type": "enter"}], "step_history": []}
    phone = web | {"step": swipe, "step_history": [{"img_url": "b", **typing}, {"img_url": "c", "step": swipe}]}
    ready = read([web, phone, web | {"step": [swipe]}], "guiact")
    first, second = shown(ready)
    assert first["target"] == f"{action('INPUT', 'tea {task}', [0.5, 0.1])}, {action('ENTER')}"
    assert "HOVER" in first["text"] and "Task: {actions}" in first["text"] and "1. TAP" in second["text"]
    assert second["text"].count(action("SWIPE", None, [[0.1, 0.2], [0.3, 0.4]])) == 2
    assert "'SWIPE' is not in the action space 'web'" in ready.rejects[0]["reason"]


def test_mind2web_reads_both_history_forms_and_selects_the_option(read):
    box = {"x": 28, "y": 21, "width": 28, "height": 21}
    click = {"action_uid": "u0", "operation": {"op": "CLICK", "value": ""}, "bbox": box}
    record = {"split": "test_task", "annot_id": "e1", "img_url": "a.png", "img_size": [112, 84], "task": "book"}
    record |= {"step": click | {"operation": {"op": "SELECT", "value": "2"}}, "step_repr": "[list] Adults -> SELECT: 2"}
    label = "[button]  Search -> CLICK"
    whole = {"img_url": "e1-u0.jpg", "step": click, "step_repr": label}
    forms = [{"step_history": [click], "repr_history": [label]}, {"step_history": [whole]}]
    bare, nested = shown(read([record | form for form in forms], "mind2web", *BARE, "gui.history.mode=vtvt"))
    assert asked(bare) == asked(nested) == f"book:▣{action('CLICK', 'Search', [0.38, 0.38])}\n▣"
    assert bare["target"] == action("SELECT", "2", [0.38, 0.38])


def test_aitw_clicks_between_touch_and_lift(read):
    tap = {"action_type_id": 4, "action_type_text": "click", "touch": [0.4, 0.6], "lift": [0.42, 0.6], "type_text": ""}
    typed = {"action_type_text": "type", "type_text": "tea", "touch": [-1, -1], "lift": [-1, -1], "img_filename": "b"}
    record = {"domain": "general", "ep_id": 7, "task": "go", "img_url": "a", "annot_position": [], **tap}
    (sample,) = shown(read([record | {"step_history": [typed]}], "aitw", *BARE, "gui.history.mode=tvtv"))
    assert (asked(sample), sample["target"]) == (f"go:{action('TYPE', 'tea')}\n▣▣", action("CLICK", None, [0.41, 0.6]))


def test_plain_steps_in_an_action_space_of_ones_own(read):
    record = {"image": "a.png", "task": "go", "action": "poke", "position": [28, 21], "history": [{"action": "poke"}]}
    source = {"format": "steps", "units": "pixels", "action_space": "mine"}
    (sample,) = shown(read([record], source, "gui.prompts.action_spaces={mine: {POKE: press it.}}"))
    assert "1. POKE: press it." in sample["text"] and sample["target"] == action("POKE", None, [0.25, 0.25])


def test_screenagent_is_split_by_task(model, shared, tmp_path):
    def load(folder, form, *overrides):
        source = {"path": str(shared / "data/gui/screenagent" / folder), "format": form, "cache": str(tmp_path)}
        return gui_data.read(model("qwen2vl"), source, *overrides)

    ready = load("episodes", "screenagent", "data.validation_share=0.3")
    tasks = [
        {s["id"].split("/")[0] for s in gui_data.steps_of(ready, False, part)[0].samples}
        for part in list(ready.sets)[:2]
    ]
    assert ready.counts()["train"] + ready.counts()["validation"] == 24 and not ready.faults
    assert len(ready.rejects) == 30 and not tasks[0] & tasks[1]
    steps = shown(load("episodes", "screenagent-steps", *BARE))
    assert len(steps) == 25 and steps[0]["target"] in asked(steps[1])


def test_an_earlier_action_outside_the_action_space_is_pointed_out(model, tmp_path):
    screenshot(tmp_path / "a.png")
    records = [
        {"image": "a.png", "task": "go", "action": "enter", "history": [{"action": a}]} for a in (" Enter ", "x")
    ]
    (file := tmp_path / "steps.json").write_text(json.dumps(records))
    data, events = {"train": [{"path": str(file), "format": "steps"}], "cache": str(tmp_path / "cache")}, []
    ready_for({"task": "gui", "model": {"name": model("qwen2vl")}, "data": data}, sink=events.append)
    assert any("1 sample(s) have an earlier action that is not" in event.text for event in events)


def test_names_of_actions_and_states_may_have_any_case_and_spaces(model, read, tmp_path):
    typed = {"operation": {"op": " type ", "value": "2"}, "bbox": {"x": 28, "y": 21, "width": 28, "height": 21}}
    (sample,) = shown(read([{"annot_id": "e1", "img_url": "a.png", "task": "book", "step": typed}], "mind2web"))
    assert sample["target"] == action("TYPE", "2", [0.38, 0.38])
    screenshot(tmp_path / "task/images/a.png")
    step = {"task_prompt": "go", "status": " Acting", "saved_image_name": "a.png"}
    (tmp_path / "task/1.json").write_text(
        json.dumps(step | {"actions": [{"action_type": "WaitAction ", "wait_time": 2}]})
    )
    (sample,) = shown(gui_data.read(model("qwen2vl"), {"path": str(tmp_path / "task"), "format": "screenagent-steps"}))
    assert sample["target"] == action("WAIT", "2")
