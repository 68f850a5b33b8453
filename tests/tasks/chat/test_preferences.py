"""Pairs, labelled answers and bare prompts, as TRL, LLaMA-Factory, ms-swift and verl lay them out."""

from raytune_vlm.lm.pairs import rejected_of
from raytune_vlm.tasks.protocol import Sample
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
