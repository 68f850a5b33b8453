"""Pairs, labelled answers and bare prompts, as TRL, LLaMA-Factory, ms-swift and verl lay them out."""

import json
import re
from dataclasses import replace

import pytest

from raytune_vlm.errors import UserError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.pairs import rejected_of
from raytune_vlm.tasks.chat.formats import Format
from raytune_vlm.tasks.protocol import Sample
from raytune_vlm.tasks.steps import load_sample
from tests.tasks.chat.conftest import show


def rejected(read, at=0):
    return [show(read.ready.task.tokeniser.tokenizer, one.row) for one in rejected_of(Sample(read.rows[at], (), None))]


def test_a_long_prompt_is_shortened_alike_for_both_answers(read):
    record = {"prompt": "one two " * 200, "chosen": "red", "rejected": "blue green " * 5, "image": "a.png"}
    [chosen], _ = read([record], "preference", "objective=dpo", "chat.max_length=160")
    [other], [row] = rejected(read), read.rows
    assert chosen.partition("«")[0] == other.partition("«")[0]
    assert chosen.endswith("«red<|im_end|>»") and "«blue green" in other
    own = rejected_of(Sample(row, (), None))[0].row
    assert len(own["tokens"]) <= 160 and own["images"] == row["images"]
    assert row["size"] == len(row["tokens"]) + sum(own["labelled"])
    assert read.ready.task.reference(row) == {"target": "red", "rejected": ("blue green " * 5).strip()}


def test_a_bad_answer_is_no_target(read):
    read([{"prompt": "Hue?", "completion": "red", "label": one} for one in (True, False)], "kto", "objective=kto")
    assert [row["desirable"] for row in read.rows] == [True, False]
    assert [read.ready.task.reference(row)["target"] for row in read.rows] == ["red", None]


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def typed(turns, weight):
    parts = ({**one, "content": [{"type": "text", "value": one["content"]}]} for one in turns)
    return [{**one, "loss_weight": weight * (one["role"] == "assistant")} for one in parts]


ASKED = [user("Hi"), bot("Hello"), user("Hue?")]
SAID = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Hue?\n\nAssistant:"
TEXTS, HISTORY = {"chosen": "red", "rejected": "blue"}, {"history": [["Hi", "Hello"]]}
WHOLE = {"chosen": [*ASKED, bot("red")], "rejected": [*ASKED, bot("blue")]}
SHAREGPT = [{"from": who, "value": one["content"]} for who, one in zip(("human", "gpt", "human"), ASKED, strict=True)]
PAIRS = {
    "trl": {"prompt": ASKED, "chosen": [bot("red")], "rejected": [bot("blue")]},
    "trl implicit": WHOLE | {"score_chosen": 8.5, "score_rejected": 3, "rejected_model": "small"},
    "ultrafeedback": WHOLE | {"prompt": "Hi", "messages": WHOLE["chosen"]},
    "a question beside both": WHOLE | {"prompt": "Hue?"},
    "hh-rlhf": {"chosen": f"{SAID} red", "rejected": f"{SAID} blue"},
    "rm-static": {"prompt": SAID, "response": " red", "chosen": " red", "rejected": " blue"},
    "sharegpt": {"conversations": SHAREGPT} | {key: {"from": "gpt", "value": text} for key, text in TEXTS.items()},
    "alpaca": {"instruction": "Hue?", "input": "", **TEXTS, **HISTORY},
    "v1": {f"{key}_messages": typed(turns, 1.0) for key, turns in WHOLE.items()},
    "swift": {"messages": WHOLE["chosen"], "rejected_response": "blue"},
    "swift turns": {"messages": WHOLE["chosen"], "rejected_response": [bot("blue")]},
    "swift whole": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "swift query": {"query": "Hue?", "response": "red", "rejected_response": "blue", **HISTORY},
    "pandas": {"prompt": str(ASKED), "chosen": str(bot("red")), "rejected": str([bot("blue")])},
}


@pytest.mark.parametrize("more", [{}, {"images": ["a.png"], "system": "Be brief."}])
def test_every_layout_of_a_pair_gives_the_same_rows(read, more):
    plain = [{"prompt": ASKED, "completion": [bot(text)], **more} for text in TEXTS.values()]
    (chosen, other), _ = read(plain, "pairs")
    assert chosen.count("«") == 1
    found = read([record | more for record in PAIRS.values()], "preference", "objective=dpo")
    assert found == ([chosen] * len(PAIRS), []) and not read.ready.faults
    assert [rejected(read, at) for at in range(len(PAIRS))] == [[other]] * len(PAIRS)


def test_texts_without_a_prompt_part_between_words(read):
    [chosen], _ = read([{"chosen": "The sky is blue.", "rejected": "The sky is black."}], "preference", "objective=dpo")
    assert "The sky is<|im_end|>" in chosen and "«blue." in chosen and "«black." in rejected(read)[0]
    assert "words that both texts begin with" in read.said


@pytest.mark.parametrize("answer", [{"rejected_response": "blue"}, {}])
def test_a_rejected_side_may_show_other_images(read, answer):
    record = {
        "messages": [user("<image>Hue?"), bot("red")],
        "images": ["a.png"],
        "rejected_images": ["b.png"],
        **answer,
    }
    [chosen], _ = read([record], "preference", "objective=dpo")
    assert "[1111]" in chosen and "[11111111]" in rejected(read)[0]
    task, sample = read.ready.task, load_sample(read.ready.sets["train"][0].shards[0].uri, 0)
    [other] = rejected_of(sample)
    assert len(sample.row["images"]) == 1 and other.row["images"] != sample.row["images"]
    [batch] = task.pack([sample, other], 1000, True)
    assert len(batch.arrays["image_at"]) == 12
    assert [one.caption for one in task.view(sample).figures] == ["", "With the rejected answer"]


def test_a_tools_result_within_an_answer_is_not_labelled(read):
    call = {"role": "tool_call", "content": '{"name": "look", "arguments": {}}'}
    turns = [user("Hue?"), call, {"role": "tool_response", "content": "crimson"}, bot("red")]
    record = {
        "messages": turns,
        "rejected_response": "blue",
        "tools": [{"type": "function", "function": {"name": "look"}}],
    }
    [chosen], _ = read([record], "preference", "objective=dpo")
    labelled = "".join(re.findall("«(.*?)»", chosen + "".join(read.branches), re.DOTALL))
    assert "look" in labelled and "red" in labelled and "crimson" not in labelled
    assert "crimson" not in rejected(read)[0] and "look" in rejected(read)[0].partition("«")[0]


def test_a_pair_that_compares_nothing_is_rejected(read):
    faulty = {
        "are the same": {"prompt": "Hue?", "chosen": "red", "rejected": "red"},
        "differ, in turn 3": WHOLE | {"rejected": [*ASKED[:2], user("Size?"), bot("blue")]},
        "differ, in turn 1": {"chosen": f"{SAID} red", "rejected": f"{SAID} red".replace("Hi", "Ho")},
        "does not hold its prompt": WHOLE | {"prompt": "Size?"},
        "is not its 'chosen'": {"messages": [*ASKED, bot("green")], **TEXTS},
        "'rejected' is empty": {"prompt": "Hue?", "chosen": "red", "rejected": " "},
        "'chosen' is empty": {"prompt": "Hue?", "chosen": None, "rejected": "blue"},
        "turn is empty": {"chosen": f"{SAID} red", "rejected": SAID},
        "no 'prompt'": TEXTS,
        "does not end with the assistant's": {"messages": ASKED, "rejected_response": "blue"},
        "'prompt' is empty": {"prompt": "", "chosen": "It is red", "rejected": "It is blue"},
        "not valid JSON": {"prompt": "Hue?", "chosen": "[{'role': 'assistant'", "rejected": "blue"},
    }
    _, rejects = read([*faulty.values(), PAIRS["trl"]], "preference", "objective=dpo")
    assert [cause for cause, (_, reason) in zip(faulty, rejects, strict=True) if cause not in reason] == []


def test_labels_as_they_are_saved(read):
    good, bad = ["TRUE", "1", "1.0", " Yes", "good"], ["False", "0", "-1", "no", "Bad"]
    lines = ["Prompt;Completion;Thumb", *(f"Hue?;red;{label}" for label in [*good, *bad, "3", ""])]
    content = "\r\n".join(lines).encode("utf-8-sig")
    _, rejects = read(content, "kto", "objective=kto", name="a.csv", fields={"label": "thumb"})
    assert [row["desirable"] for row in read.rows] == [True] * 5 + [False] * 5
    assert [line for line, reason in rejects if "true or false" in reason] == [12, 13]


def test_only_the_last_answer_has_the_label(read):
    records = [
        {"messages": WHOLE["chosen"]},
        {"prompt": ASKED, "completion": [bot("red")]},
        {"completion": f"{SAID} red"},
    ]
    found, _ = read([one | {"label": False} for one in records], "unpaired_preference", "objective=kto")
    assert found == [found[0]] * 3 and re.findall("«(.*?)»", found[0]) == ["red<|im_end|>"]


def test_prompts_with_and_without_a_ground_truth(read):
    verl = {"data_source": "gsm8k", "ability": "math", "extra_info": {"answer": "It is red, as we can all see."}}
    records = [
        {"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "red"}, **verl},
        {"prompt": ASKED, "reward_model": "{'style': 'rule', 'ground_truth': 'red'}"},
        {"messages": ASKED, "solution": "red"},
        {"messages": WHOLE["chosen"]},
        {"problem": "Hue?", "answer": ["red", "crimson"], "image": "a.png"},
        {"messages": ASKED},
        {"prompt": "Hue?", "answer": None},
    ]
    found, rejects = read(records, "prompts", "objective={name: grpo, rewards: [exact_match]}")
    assert not rejects and not read.ready.faults and len(set(found[:4])) == 1
    assert [read.ready.task.reference(row)["target"] for row in read.rows] == ["red"] * 5 + [None] * 2
    assert found[5] == found[0].partition("«")[0] and read.rows[4]["answers"] == ["red", "crimson"]


def test_a_table_of_pairs_is_told_its_format(read):
    _, [(_, reason)] = read(b"prompt,chosen,rejected\nHue?,red,blue\n", "pairs", name="a.csv")
    assert "`format: preference`" in reason


def _own(fields):
    asked = Turn("user", [Text(fields.text("q"))])
    good, bad = (Conversation([asked, Turn("assistant", [Text(fields.text(name))])]) for name in ("good", "bad"))
    return [replace(good, rejected=bad)]


OWN = Format(_own, feedback="pairs")


def test_a_format_of_ones_own_says_that_it_holds_pairs(read):
    records = [{"q": "Hue?", "good": "red", "bad": "blue"}]
    read(records, f"{__name__}:OWN", "objective=dpo")
    assert "«blue" in rejected(read)[0]
    _, [(_, reason)] = read(records, f"{__name__}:_own")
    assert "feedback 'answers'" in reason


def test_entries_of_dataset_info_for_pairs_and_labels(read, tmp_path):
    record = {"q": "Hue?", "good": "red", "bad": "blue", "ok": False, "talk": [user("Hue?"), bot("red")]}
    (tmp_path / "set.json").write_text(json.dumps([record]))
    entries = {
        "pairs": {"ranking": True, "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}},
        "alpaca": {"columns": {"prompt": "q", "response": "good", "kto_tag": "ok"}},
        "turns": {"formatting": "sharegpt", "columns": {"messages": "talk", "kto_tag": "ok"}},
    }
    entries = {name: entry | {"file_name": "set.json"} for name, entry in entries.items()}
    found = read(entries, "llamafactory", "objective=dpo", name="dataset_info.json", entry="pairs")
    assert "«red" in found[0][0] and "«blue" in rejected(read)[0]
    for entry in ("alpaca", "turns"):
        assert read(None, "llamafactory", "objective=kto", name="dataset_info.json", entry=entry) == found
        assert read.rows[0]["desirable"] is False
    with pytest.raises(UserError, match="`objective` to dpo"):
        read(None, "llamafactory", name="dataset_info.json", entry="pairs")


@pytest.mark.parametrize(
    ("record", "form", "objective", "advice"),
    [
        (PAIRS["trl"], "pairs", "sft", "`format: preference` and set `objective` to dpo"),
        (PAIRS["swift"], "messages", "sft", "`format: preference` and set `objective` to dpo"),
        (PAIRS["trl"], "kto", "kto", "`format: preference` and set `objective` to dpo"),
        ({"messages": WHOLE["chosen"], "label": False}, "messages", "sft", "`format: kto` and set `objective` to kto"),
        ({"messages": WHOLE["chosen"], "label": False}, "preference", "dpo", "`format: kto`"),
        ({"messages": WHOLE["chosen"]}, "preference", "dpo", "`messages` or `pairs` and set `objective` to sft"),
    ],
)
def test_data_of_another_kind_is_told_its_format_and_objective(read, record, form, objective, advice):
    _, rejects = read([record], form, f"objective={objective}")
    assert read.ready.faults and advice in str([read.ready.faults, rejects])
