"""A rejected point, box or action beside the right one, and answers labelled good or bad."""

import json

import pytest

from raytune_vlm.errors import UserError
from raytune_vlm.lm.pairs import rejected_of
from tests import gui_data
from tests.gui_data import first_samples, screenshot

ROW = {"image": "a.png", "instruction": "Save", "box": [20, 10, 60, 30]}
STEP = {"image": "a.png", "task": "go", "action": "click", "position": [0.2, 0.3]}
TABLE = {"format": "table", "box": "xyxy", "units": "pixels"}


@pytest.fixture
def read(model, tmp_path):
    screenshot(tmp_path / "a.png", size=(200, 100))

    def run(records, source, feedback, *overrides):
        (file := tmp_path / "d.json").write_text(json.dumps(records))
        objective = {"pairs": "dpo", "labels": "kto", "answers": "sft"}[feedback]
        fixed = f"objective={objective}", "gui.coordinates=relative", "train.global_batch_size=1", "train.epochs=1"
        return gui_data.read(model("qwen2vl"), {"path": str(file), "feedback": feedback, **source}, *fixed, *overrides)

    return run


def learned(ready, chat):
    ids = [token for token, labelled in zip(chat.row["tokens"], chat.row["labelled"], strict=True) if labelled]
    return ready.task.tokeniser.decode(ids)


def answers(ready):
    """Each training sample's answer, and then its rejected one."""
    assert not ready.faults and not ready.rejects
    chats = ready.task.chats(first_samples(ready), training=True)
    return [[learned(ready, side) for side in (chat, *rejected_of(chat))] for chat in chats]


@pytest.mark.parametrize(
    ("given", "tasks", "expected"),
    [
        ({"Rejected Point": [150, 80]}, "{text2bbox: 1}", ["[0.2, 0.2]", "[0.75, 0.8]"]),
        ({"rejected": "100 60 200 100"}, "{point2text: 2, text2point: 1}", ["[0.2, 0.2]", "[0.75, 0.8]"]),
        ({"rejected_box": [100, 60, 200, 100]}, "{text2bbox: 1}", ["[0.1, 0.1, 0.3, 0.3]", "[0.5, 0.6, 1.0, 1.0]"]),
    ],
)
def test_a_rejected_place_is_worded_as_the_right_one(read, given, tasks, expected):
    ready = read([ROW | given], TABLE, "pairs", f"gui.tasks={tasks}")
    assert answers(ready) == [expected]
    (sample,) = first_samples(ready)
    assert [ready.task.reference(sample.row)[key] for key in ("target", "rejected")] == expected
    view = ready.task.view(sample)
    assert list(view.passages) == ["Chosen", "Rejected"] and view.figures[0].marks[-1].role == "rejected"


def test_a_crop_moves_both_answers_and_loses_neither(read):
    ready = read([ROW | {"rejected_point": [120, 20]}], TABLE, "pairs", "gui.crop=[0.6, 1]", "train.epochs=12")
    pairs = [list(map(json.loads, pair)) for pair in answers(ready)]
    assert len({str(pair) for pair in pairs}) > 2
    assert all(chosen[1] == other[1] and 0.39 < other[0] - chosen[0] < 0.68 for chosen, other in pairs)
    for chat in ready.task.chats(first_samples(ready), training=True):
        assert len(ready.task.pack([chat, *rejected_of(chat)], 4096, True)[0].arrays["image_grid_thw"]) == 1


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"rejected_position": [0.7, 0.8]}, "'CLICK', 'value': None, 'position': [0.7, 0.8]"),
        ({"rejected_action": "enter"}, "'ENTER', 'value': None, 'position': None"),
        ({"rejected": {"action": "scroll", "value": "up"}}, "'SCROLL', 'value': 'up', 'position': None"),
    ],
)
def test_a_rejected_action_and_no_earlier_one_is_labelled(read, given, expected):
    history = "gui.history={mode: vtvt, supervised: true}"
    ready = read(
        [STEP | given | {"history": [STEP]}], {"format": "steps"}, "pairs", history, "data.train.0.ignore=[task]"
    )
    assert answers(ready) == [
        ["{'action': 'CLICK', 'value': None, 'position': [0.2, 0.3]}", f"{{'action': {expected}}}"]
    ]


@pytest.mark.parametrize(
    ("good", "bad", "source", "said"),
    [
        (ROW, {"image": "a.png", "instruction": "Save", "point": [150, 80]}, TABLE, "[0.75, 0.8]"),
        (ROW, ROW | {"box": [100, 60, 200, 100]}, TABLE, "[0.75, 0.8]"),
        (STEP, STEP | {"position": [0.75, 0.8]}, {"format": "steps"}, "[0.75, 0.8]}"),
    ],
)
def test_a_bad_answer_is_trained_with_its_label_and_is_no_target(read, good, bad, source, said):
    ready = read([good | {"label": "yes"}, bad | {"label": 0}], source, "labels")
    chats = ready.task.chats(samples := first_samples(ready), training=True)
    found = {chat.row["desirable"]: learned(ready, chat) for chat in chats}
    assert found[False].endswith(said) and not ready.faults
    references = (ready.task.reference(sample.row) for sample in samples + chats)
    assert {(one["desirable"], one["target"]) for one in references} == {(True, found[True]), (False, None)}


def test_feedback_that_cannot_be_used_is_named(read):
    faulty = {
        "are the same": {"rejected_point": [40, 20]},
        "off a screen": {"rejected_point": [400, 20]},
        "give one": {"rejected_point": [150, 80], "rejected_box": [100, 60, 200, 100]},
        "is empty": {"rejected_point": None},
        "point2text does not ask": {"rejected_point": [150, 80], "grounding_task": "point2text"},
        "no `feedback` and set `objective` to sft": {},
    }
    rejects = read([ROW | one for one in faulty.values()], TABLE, "pairs").rejects
    assert [cause for cause, one in zip(faulty, rejects, strict=True) if cause not in one["reason"]] == []
    assert "`feedback: pairs`" in read([ROW | {"rejected_box": [100, 60, 200, 100]}], TABLE, "answers").faults[0]
    assert "`feedback: labels`" in read([ROW | {"label": False}], TABLE, "answers").faults[0]
    with pytest.raises(UserError, match="no use for `feedback`"):
        read([ROW], {"format": "showui"}, "pairs")
