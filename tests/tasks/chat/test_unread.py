"""Every field is accounted for: what a format leaves is named, and stops the job where it may change the meaning."""

import json

import pytest

import raytune_vlm
from raytune_vlm import UserError
from tests.tasks.chat.test_formats import exchange
from tests.tasks.chat.test_layouts import ASKED, WHAT, answer, chat, parts

QA = {"question": "what is the colour", "answer": "red"}
PASSAGE = "The square is red today."


@pytest.mark.parametrize(
    "more",
    [
        *({name: "top"} for name in ("context", "Passage", "option_a", "B", "input", "hint", "rejected_response")),
        {"choices": ["top", "red"]},
        {"choices": {"text": ["top", "red"], "label": ["A", "B"]}},
        {"anything": PASSAGE},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"photo": "other.png"},
        {"sound": ["a.WAV"]},
        {"audio": {"path": "a.flac"}},
        *({name: value} for name in ("label", "loss", "kto_tag") for value in (False, 0, "false")),
        {"sample_weight": 0.5},
        {"is_impossible": True},
    ],
)
def test_a_field_that_may_change_the_meaning_stops_the_job_until_it_is_ignored(read, more):
    name = min(more).lower()
    read([QA | more, QA, QA | more], "qa")
    (fault,) = read.ready.faults
    assert f"`{name}` is not read, and may change what 2 record(s) mean" in fault
    assert read(None, "qa", ignore=[min(more)])[0] == [exchange(*QA.values())] * 3
    assert not read.ready.faults and name not in read.said


@pytest.mark.parametrize(
    "more",
    [
        {"qid": 7},
        {"image_organ": "CHEST"},
        {"source": "papers/a.pdf"},
        {"question_rephrase": PASSAGE},
        {"explanation": PASSAGE},
        {"text": "Q: what is the colour. The answer is: red."},
        {"prompt": QA["question"]},
        {"label": "red"},
        {"label": True},
        {"file_name": "main.py"},
        {"coco_url": "http://example.org/1.jpg"},
        {"original": "scans/a.png"},
    ],
)
def test_ids_metadata_and_copies_only_get_a_note(read, more):
    ((name, value),) = more.items()
    read([QA | {"image": "a.png", "context": "", "options": None} | more], "qa")
    assert not read.ready.faults and f"fields not read: `{name}` (1, such as {value!r})." in read.said


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (chat(ASKED | {"images": ["b.png"]}, answer()), "messages.images"),
        (chat(ASKED, answer(correct=False)), "messages.correct"),
        (chat(parts(WHAT | {"context": "top"}), answer()), "messages.content.context"),
        (chat(ASKED, {"role": "critic", "content": "no"}, answer()), "role:critic"),
        (chat(parts({"type": "input_audio", "data": "AAAA"}, WHAT), answer()), "part:input_audio"),
        (chat(ASKED | {"loss_weight": 1}, answer()), "user:loss_weight"),
        (chat(ASKED, answer(), image="a.png", images=["b.png"]), "images"),
    ],
)
def test_turns_and_parts_are_accounted_for_too(read, record, name):
    read([record], "messages")
    assert [fault.split("`")[1] for fault in read.ready.faults] == [name]
    assert read(None, "messages", ignore=[name])[0] and not read.ready.faults


def test_a_role_or_a_label_can_be_mapped(read):
    records = [chat(ASKED, {"role": "Agent", "content": text}, label=text == "red") for text in ("red", "top")]
    samples, rejects = read(records, "messages", roles={"agent": "assistant"}, fields={"loss": "label"})
    assert samples == [exchange("what", "red")] and not read.ready.faults
    assert rejects == [(2, "its 'label' says that it is not to be learned")]


def test_a_users_own_format_is_only_told(read):
    read([{"word": "red", "context": PASSAGE}], "tests.tasks.chat.test_formats:shouted")
    assert not read.ready.faults and "`context`" in read.said


def test_check_and_preview_name_them_and_check_shows_a_sample(recipe, tmp_path, capfd):
    (tmp_path / "qa.json").write_text(json.dumps([QA | {"context": "<b>top</b>", "qid": 7}]))
    data = [f"data.train=[{{path: {tmp_path}/qa.json, format: qa}}]"]
    for verb in (raytune_vlm.check, raytune_vlm.preview):
        with pytest.raises(UserError, match=r"`context` is not read.*ignore: \[context\]"):
            verb(recipe, data)
    page = (tmp_path / "run/preview.html").read_text()
    assert "`context` is not read" in page and "`qid` (1" in page and "<b>top" not in page
    raytune_vlm.check(recipe, [*data, "data.train.0.ignore=[context]"])
    assert "«red<|im_end|>»" in (output := capfd.readouterr().out) and "1 sample(s) have no image" in output


def test_a_short_and_a_long_answer_side_by_side_stop_nothing(read):
    labels = ("0", "No", "46.5", "top left")
    records = [{"question": "what", "answer": f"{PASSAGE}<answer>{one}</answer>", "label": one} for one in labels]
    assert read(records, "qa", fields={"answer": "label"})[0] == [exchange("what", one) for one in labels]
    assert not read.ready.faults and "fields not read: `answer` (4," in read.said
    assert len(read(None, "qa")[0]) == 4 and not read.ready.faults
    read([{"question": "what", "answer": "There is no 0 here.", "label": one} for one in ("no", 0)], "qa")
    assert "`label` is not read, and may change what 2 record(s)" in read.ready.faults[0]
