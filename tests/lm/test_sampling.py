"""The sampler, streamed text and grammars, on logits that the tests make up."""

import functools
import json

import jsonschema
import pytest
import torch
import transformers as tf

from raytune_vlm.errors import UserError
from raytune_vlm.lm.drafts import Detokeniser, Draft, drafts_of
from raytune_vlm.lm.generate import choose, write
from raytune_vlm.lm.sampling import SamplingParams
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.tokens import Tokeniser
from raytune_vlm.models.families import family_of
from tests import published, tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 6},
        "items": {"type": "array", "items": {"enum": ["tea", "café"]}, "maxItems": 2},
        "total": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["shop", "items", "total"],
    "additionalProperties": False,
}
TARGET = json.dumps({"shop": 'é"\n', "items": ["café", "tea"], "total": 7}, ensure_ascii=False)
MARKED = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|return|>", "<|call|>")
THOUGHTS = {  # a template, its special tokens, and how it writes a thought before an answer
    "none": (None, (), " "),
    "in text": ("qwen3", (), "<think>\nOf {tea}\n</think>\n\n"),
    "in tokens": ("qwen3", ("<think>", "</think>"), "<think>\nOf {tea}\n</think>\n\n"),
    "empty": ("qwen3", (), "<think>\n\n</think>\n\n"),
    "prompted": ("qwen3_5_think", (), "Of {tea}\n</think>\n\n"),
    "channels": (
        "gptoss",
        MARKED,
        "<|channel|>analysis<|message|>Of tea<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


@functools.cache
def detokeniser(kind="none"):
    template, specials, _ = THOUGHTS[kind]
    words = tiny.tokenizer(*specials, chat_template=published.source(template) if template else tiny.CHATML)
    options = ChatOptions(thinking=True if template else None)
    tokeniser = Tokeniser(words, family_of({"model_type": "llama"}), options)
    return Detokeniser(tokeniser, tokeniser.stop_ids)


def begun(drafts, kind="none", most=200):
    for draft in drafts:
        draft.begin(detokeniser(kind), 1, most)
    return drafts


def wanting(text, kind="none", **settings):
    """The completion, and the streamed pieces, of a model that would like to write this."""
    reader, deltas = detokeniser(kind), []
    (draft,) = begun([Draft(SamplingParams(**settings), on_token=deltas.append)], kind)
    ids = reader.tokeniser.tokenizer.encode(text, add_special_tokens=False)
    for token in [*ids, *[reader.stop_ids[0]] * 200]:
        if not draft.completion:
            choose(torch.nn.functional.one_hot(torch.tensor([token]), 384).float(), [draft])
    return draft.completion, [delta.text for delta in deltas]


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (2.0, 0.7), (1e-45, 1e-45)])
def test_draws_follow_transformers_distribution(temperature, top_p):
    logits, count = torch.tensor([[0.5, 2.0, -1.0, 1.0, 0.0, -torch.inf]]), 2000
    drafts = begun(drafts_of(SamplingParams(temperature, top_p, count), "a record"))
    shares = choose(logits.expand(count, -1), drafts).bincount(minlength=6) / count
    expected = tf.TopPLogitsWarper(top_p)(None, logits / max(temperature, 1e-3)).softmax(-1)[0]
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"n": 0}, {"stop": [""]}, {"max_new_tokens": 0}],
)
def test_settings_out_of_range_are_refused(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        SamplingParams(**bad)


def test_an_answer_says_why_it_ended():
    done, _ = wanting("red")
    assert (done.text, done.finish_reason, done.token_ids[-1]) == ("red", "stop", detokeniser().stop_ids[0])
    assert wanting("red", max_new_tokens=done.completion_tokens)[0] == done
    assert wanting("red", max_new_tokens=done.completion_tokens - 1)[0].finish_reason == "length"
    cut, _ = wanting("red\nblue", stop=["blue", "\n"])
    assert (cut.text, cut.finish_reason, cut.completion_tokens) == ("red", "stop", done.completion_tokens)


@pytest.mark.parametrize("kind", THOUGHTS)
def test_the_streamed_pieces_are_the_answer(kind):
    done, pieces = wanting(THOUGHTS[kind][2] + "né 猫 #x #y ##z more", kind, stop="##z")
    assert "".join(pieces) == done.text and done.text.endswith("né 猫 #x #y") and " 猫" in pieces
    assert ("</think>" in done.text) == (kind not in ("none", "empty"))


@pytest.mark.parametrize("kind", THOUGHTS)
def test_a_grammar_lets_a_target_through_as_it_was_trained(kind):
    text = THOUGHTS[kind][2] + TARGET
    done, _ = wanting(text, kind, json_schema=SCHEMA)
    assert done == wanting(text, kind)[0] and done.text.endswith(TARGET)


def test_a_thought_cannot_end_the_answer_before_its_json():
    done, _ = wanting("Of tea", "prompted", json_schema=SCHEMA, max_new_tokens=20)
    assert done.finish_reason == "length"


def test_random_logits_give_only_what_keeps_to_the_schema():
    drafts = begun(drafts_of(SamplingParams(temperature=1, n=40, json_schema=SCHEMA), ""))
    write(torch.zeros(40, 400), drafts, lambda rows, _: torch.zeros(len(rows), 400), bool)  # a head with spare rows
    for draft in drafts:
        jsonschema.validate(json.loads(draft.completion.text), SCHEMA)
    assert len({draft.completion.text for draft in drafts}) > 30


def test_a_schema_that_cannot_be_held_to_is_refused():
    with pytest.raises(UserError, match="uniqueItems"):
        wanting("", json_schema={"type": "array", "uniqueItems": True})
