"""Where a template rewrites history, earlier answers are branches: trained like any other, and never scored."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from PIL import Image
from pytest import approx

from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Placement
from tests import published
from tests.gui_data import SHORT, first_samples, steps_of, write_showui
from tests.harness import fit, ready_for
from tests.lm.test_templates import Case, said, user

pytestmark = pytest.mark.slow

QWEN3, QWEN35 = (f"template={published.TEMPLATES[name]}" for name in ("qwen3", "qwen3_5_think"))
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
APART = ["fast.shared_prefix=false", "fast.packing=false"]


def plain_loss(recipe):
    """transformers alone, with each answer as the last turn. Also the number of its labels."""
    folder, file = recipe["model"]["name"], Path(recipe["data"]["train"][0]["path"])
    sees = "vision_config" in Path(folder, "config.json").read_text()
    processor = (tf.AutoProcessor if sees else tf.AutoTokenizer).from_pretrained(folder)
    model = (tf.AutoModelForImageTextToText if sees else tf.AutoModelForCausalLM).from_pretrained(folder)
    options = {"chat_template": recipe["chat"]["template"], "enable_thinking": False}
    total, count = 0, 0
    for record in map(json.loads, file.read_text().splitlines()):
        for at in range(1, len(record["messages"]), 2):
            asked = record["messages"][:at]
            prompt = processor.apply_chat_template(asked, add_generation_prompt=True, tokenize=False, **options)
            images = [Image.open(file.parent / name) for name in record["images"][: at // 2 + 1]]
            before, whole = (
                processor(text=prompt + more, return_tensors="pt", **({"images": [images]} if images else {}))
                for more in ("", record["messages"][at]["content"] + "<|im_end|>")
            )
            labels = whole["input_ids"].clone()
            labels[:, : before["input_ids"].shape[1]] = -100
            own = int((labels >= 0).sum())
            total, count = total + model.eval()(**whole, labels=labels).loss * own, count + own
    return model, total, count


@pytest.fixture
def talks(recipe_for, tmp_path):
    """Three records of three exchanges. With images, the second question brings another."""

    def make(kind):
        recipe, sees, records = recipe_for(kind), kind not in ("llama", "gpt2"), []
        for at, colour in enumerate(("red", "green", "blue")):
            Image.new("RGB", (56, 56 + 28 * at), colour).save(tmp_path / f"{at}.png")
            turns = [
                user(f"what {colour}", sees),
                said("top"),
                user("which", sees),
                said(colour),
                user("is"),
                said("no"),
            ]
            records.append({"id": colour, "messages": turns, "images": [f"{at}.png", "0.png"] * sees})
        (tmp_path / "talks.jsonl").write_text("\n".join(map(json.dumps, records)))
        source = [{"path": str(tmp_path / "talks.jsonl"), "format": "messages"}]
        return recipe | {"data": recipe["data"] | {"train": source, "validation": source}}

    return make


@pytest.mark.parametrize(
    ("kind", "mark", "fast"),
    [
        ("llama", "", []),
        ("llama", "", APART),
        ("gpt2", "", []),
        ("tiny_decoders.qwen35", QWEN_IMAGE, []),
        ("tiny_decoders.gemma3", "<start_of_image>", []),
        ("tiny_towers.onevision", "<image>", []),
        ("tiny_towers.llavanext", "<image>", []),
    ],
)
def test_loss_and_gradients_equal_those_of_each_answer_alone(talks, kind, mark, fast):
    template = published.source("qwen3_5_think").replace(QWEN_IMAGE, mark)
    recipe = talks(kind) | {"chat": {"template": template}}
    ready = ready_for(recipe, "lora.rank=0", "train.epochs=1", *fast)
    ours, (step,) = ready.task.build(Placement(torch.device("cpu"), "fp32")).eval(), steps_of(ready, True)
    loss = sum(ours(batch, Request())[0]["loss"] for batch in step.batches)
    model, expected, count = plain_loss(recipe)
    assert sum(batch.weights["loss"] for batch in step.batches) == count
    assert loss.item() / count == approx(expected.item() / count, abs=1e-5)
    ((loss + expected) / count).backward()
    trained = {name: one.grad for name, one in ours.net.named_parameters() if one.requires_grad}
    torch.testing.assert_close(
        trained, {name: model.get_parameter(name).grad for name in trained}, atol=1e-5, rtol=1e-4
    )
    assert sorted(member for batch in step.batches for member in batch.members) == [0, 1, 2]
    if kind == "llama" and not fast:
        held = sum(batch.arrays["ids"].size for batch in step.batches)
        assert held <= ready.sets["train"][0].shards[0].tokens < 0.8 * sum(batch.tokens for batch in step.batches)


def test_a_record_is_counted_split_and_scored_once(talks):
    recipe = talks("llama")
    runs = [fit(recipe, f"chat.{QWEN3}", *more) for more in ([], [*APART, "scale.micro_batch_tokens=64"])]
    found = [(one["id"], one["target"]) for one in runs[0].predictions()]
    assert found == [("red", "no"), ("green", "no"), ("blue", "no")] and runs[0].predictions() == runs[1].predictions()
    assert runs[0].curve() == approx(runs[1].curve(), abs=1e-5)
    ready = ready_for(
        recipe, f"chat.{QWEN3}", "data.validation=[]", "data.validation_share=0.3", "data.split_method=rank"
    )
    assert ready.counts() == {"train": 2, "validation": 1, "test": 0, "rejected": 0}
    passages = ready.task.view(first_samples(ready)[0]).passages
    shown = {title: [piece.text for piece in pieces if piece.kind == "trained"] for title, pieces in passages.items()}
    assert list(shown) == ["Tokens", "Branch 1", "Branch 2"] and shown["Branch 1"] == ["top<|im_end|>"]


@pytest.mark.parametrize("selection", ["{}", "{ratio: 0.5, layers: all}"])
def test_a_gui_conversation_trains_all_its_turns(recipe_for, tmp_path, selection):
    recipe = recipe_for("qwen2vl") | {"task": "gui", "gui": {"prompts": SHORT}}
    recipe["data"] |= {"train": [write_showui(tmp_path, "talks", 3) | {"turns": 4}], "validation": []}
    options = f"gui.selection={selection}", "train.epochs=1"
    usual, ready = ready_for(recipe, *options), ready_for(recipe, f"gui.{QWEN35}", *options)
    labels = [
        sorted(label for batch in steps_of(one, True)[0].batches for label in batch.arrays["label_ids"])
        for one in (usual, ready)
    ]
    assert labels[0] == labels[1] and labels[0].count(2) > 3  # more end tokens than samples
    assert any(
        "Branch 1" in ready.task.view(sample).passages
        for sample in first_samples(ready_for(recipe, *options, "train.global_batch_size=1"))
    )
    shared, apart = (fit(recipe, f"gui.{QWEN35}", *options, *fast) for fast in ([], APART))
    assert shared.curve() == approx(apart.curve(), abs=2e-5)


def test_the_length_limit_holds_for_each_branch():
    case = Case("qwen3", True)
    case.tokeniser.options = case.tokeniser.options.model_copy(update={"max_length": 150})
    later = "and then " * 15
    tokens = case.tokens([user("why " * 60), said("So", thought="hm " * 100), user(later), said("Yes")])
    assert tokens.shortened and len(tokens.branches[0].ids) <= 150
    assert later in case.tokenizer.decode(tokens.ids)  # cutting it would not have helped


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_an_answer_does_not_merge_with_the_end_of_its_prompt(name):
    """Alone, this prompt ends with a token for its space."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    case = Case(name, None, template + "{{ 'assistant: ' if add_generation_prompt }}")
    messages = [user("France?"), said("Paris"), user("Italy?"), said("Rome")]
    for at, (asked, labels) in zip((1, 3), case.trained(case.tokens(messages)), strict=True):
        prompt = case.published(messages[:at], None, True)
        assert asked == case.ids(prompt)
        assert case.tokenizer.decode(asked + labels[:-1]) == prompt + messages[at]["content"]


def test_a_special_tokens_spelling_changes_no_other_token():
    """SentencePiece puts a space before each text that it is given."""
    case = Case("mistral_v3", None)
    messages = [user("France?"), said("Paris"), user("Italy?"), said("Rome </s> too")]
    asked, labels = list(case.trained(case.tokens(messages)))[-1]
    assert asked == case.ids(case.published(messages[:3], None, True))
    assert labels.index(case.tokenizer.eos_token_id) == len(labels) - 1
