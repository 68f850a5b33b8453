"""A rejected answer beside the right ones, and answers labelled good or bad."""

import json

import pytest

from raytune_vlm.errors import UserError
from raytune_vlm.lm.pairs import rejected_of
from tests import tiny
from tests.gui_data import first_samples
from tests.harness import ready_for
from tests.tasks.gui.test_feedback import answers

QUESTION = {"image": "a.png", "question": "Total?", "words": ["top"] * 300, "boxes": [[2, 2, 9, 9]] * 300}


@pytest.fixture
def read(model, tmp_path):
    tiny.picture(tmp_path / "a.png", 1, (56, 56))

    def run(records, objective, *overrides, **source):
        (file := tmp_path / "d.json").write_text(json.dumps([QUESTION | one for one in records]))
        data = {"train": [{"path": str(file), "format": "docvqa", **source}], "cache": str(tmp_path / "cache")}
        recipe = {"task": "document", "model": {"name": model("qwen2vl")}, "data": data, "objective": objective}
        return ready_for(recipe, "train.global_batch_size=1", "train.epochs=1", *overrides)

    return run


def test_every_wording_of_a_question_has_both_answers_after_one_prompt(read):
    varied = "document.bare_questions=0", "train.epochs=6", "document.chat.max_length=150"
    ready = read([{"answers": ["red", "crimson"], "rejected": "blue green"}], "dpo", *varied, feedback="pairs")
    assert answers(ready) == [["red", "blue green"]] * 6
    samples = first_samples(ready)
    sides = ([chat.row, rejected_of(chat)[0].row] for chat in ready.task.chats(samples, training=True))
    prompts = [{(*row["tokens"][: row["prompt_length"]], *row["images"]) for row in rows} for rows in sides]
    assert {len(one) for one in prompts} == {1} and len(set.union(*prompts)) > 1
    assert ready.task.reference(samples[0].row)["rejected"] == "blue green"
    assert list(ready.task.view(samples[0]).passages) == ["Chosen", "Rejected"]


def test_a_bad_answer_keeps_its_label_on_every_visit(read):
    records = [{"answer": "red", "label": True}, {"answer": "blue", "label": "no"}]
    ready = read(records, "kto", "document.bare_questions=0", feedback="labels")
    samples = first_samples(ready)
    labels = [chat.row["desirable"] for chat in ready.task.chats(samples, training=True)]
    targets = [ready.task.reference(sample.row)["target"] for sample in samples]
    assert dict(zip(labels, targets, strict=True)) == {True: "red", False: None}


def test_feedback_that_cannot_be_used_is_named(read):
    records = [{"answers": ["red", "blue"], "rejected": one} for one in ("blue", "", ["a", "b"])]
    reasons = [one["reason"] for one in read(records, "dpo", feedback="pairs").rejects]
    assert "one of its right ones" in reasons[0] and "has 0 rejected" in reasons[1] and "has 2 rejected" in reasons[2]
    assert "`feedback: pairs`" in read([{"answer": "red", "rejected": "blue"}], "sft").faults[0]
    with pytest.raises(UserError, match="`tasks: qa`"):
        read(records, "dpo", feedback="pairs", tasks=["qa", "read"])
