"""A model of no known family gets padded batches and label-only logits, through its own forward pass."""

import pytest
import torch
from pytest import approx

from raytune_vlm.data.plan import Plan
from raytune_vlm.models.exporting import ON_CPU
from raytune_vlm.tasks.steps import StepMaker
from tests.harness import fit, ready_for, said
from tests.lm.test_model import greedy
from tests.training.test_families import WholeSample, assert_same, follow

pytestmark = pytest.mark.slow


def batches_of(ready):
    return StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training=False)(1).batches


@pytest.mark.parametrize("kind", ["llavanext", "mistral3", "gemma2", "cohere"])
def test_a_run_equals_the_plain_loop(recipe_for, kind):
    recipe = recipe_for(f"tiny_towers.{kind}")
    run = fit(recipe, "train.max_steps=2", "eval.before=false")
    assert "shared prefixes are off" in said(run.events) and "logits" not in said(run.events)
    assert_same(run, follow(WholeSample(recipe).add_lora(recipe["lora"]), run))


@pytest.mark.parametrize(("kind", "rows"), [("llavanext", [6, 1]), ("mistral3", [6, 1]), ("gemma2", [7])])
def test_samples_share_a_batch_and_the_head_runs_only_at_labels(recipe_for, kind, rows):
    recipe, results = recipe_for(f"tiny_towers.{kind}"), {}
    for narrow in (True, False):
        ready, heights = ready_for(recipe, f"fast.label_logits={narrow}"), []
        lm, batches = ready.task.load(ON_CPU), batches_of(ready)
        lm.net.lm_head.register_forward_hook(lambda _, __, logits, seen=heights: seen.append(logits[..., 0].numel()))
        results[narrow] = [lm.log_probs(lm.prefill(batch)) for batch in batches]
        assert [len(batch.arrays["ids"]) for batch in batches] == rows
        assert heights == [batch.arrays["label_at" if narrow else "ids"].size for batch in batches]
    torch.testing.assert_close(results[True], results[False], atol=1e-5, rtol=0)


def test_a_blank_image_for_another_ranks_sake_changes_nothing(recipe_for):
    recipe = recipe_for("tiny_towers.llavanext") | {"data": recipe_for("llama")["data"]}
    ready, calls = ready_for(recipe), []
    lm, (batch,) = ready.task.load(ON_CPU), batches_of(ready)
    lm.net.model.vision_tower.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(
        *(lm.log_probs(lm.prefill(batch, encode)) for encode in (True, False)), atol=1e-5, rtol=0
    )
    assert calls == [1]


def test_samples_go_alone_where_the_processor_cannot_pad(recipe_for, monkeypatch):
    ready = ready_for(recipe_for("tiny_towers.mistral3"))
    monkeypatch.setitem(ready.task.tokeniser.tokenizer._special_tokens_map, "pad_token", None)
    assert sorted(batch.members for batch in batches_of(ready)) == [[n] for n in range(7)]


def test_a_prompt_that_sees_itself_both_ways_does_not_see_the_answer(recipe_for):
    """PaliGemma's own way to train is to give the processor the answer as `suffix`."""
    recipe = recipe_for("tiny_towers.paligemma")
    ready, oracle = ready_for(recipe, "data.max_rejected=0.3"), WholeSample(recipe)
    lm, (batch,) = ready.task.load(ON_CPU), batches_of(ready)
    assert len(batch.members) == 6
    prefill, expected, answers = lm.prefill(batch), [], []
    names = [name for name, record in oracle.records.items() if "validation" in name and record["images"]]
    for row, name in enumerate(names[member] for member in batch.members):
        prompt = oracle.inputs(name, 1, prompt=True)  # its processor adds a line break, which our samples lack
        ids, width = prefill.inputs["ids"][row, : batch.info["lengths"][row]][None], prefill.inputs["ids"].shape[1]
        assert ids[0, : prompt["input_ids"].shape[1] - 1].tolist() == prompt["input_ids"][0, :-1].tolist()
        types = (torch.arange(ids.shape[1]) >= prompt["input_ids"].shape[1] - 1).long()[None]
        logits = oracle.model(input_ids=ids, pixel_values=prompt["pixel_values"], token_type_ids=types).logits[0]
        own = prefill.inputs["label_at"] // width == row
        places, targets = prefill.inputs["label_at"][own] % width, prefill.inputs["label_ids"][own]
        expected += logits.log_softmax(-1)[places, targets].tolist()
        answers.append([int(logits[batch.info["prompt_lengths"][row] - 1].argmax())])
    assert lm.log_probs(prefill).tolist() == approx(expected, abs=1e-5)
    assert greedy(lm, batch, 1) == answers
