"""The guarantees, for decoders with sliding windows, images whose tokens see each other, and linear attention."""

import functools

import pytest
import torch
from peft import get_peft_model_state_dict
from pytest import approx

from raytune_vlm.data.plan import Plan
from raytune_vlm.models import attention
from raytune_vlm.models.exporting import ON_CPU
from raytune_vlm.tasks.steps import StepMaker
from tests.gui_data import SHORT, steps_of, write_showui
from tests.harness import fit, on_two_ranks, read_run, ready_for, said
from tests.lm.test_model import greedy
from tests.models.test_attention import ReferenceKernel
from tests.oracle import Oracle
from tests.training.test_guarantees import assert_peft_loads

pytestmark = pytest.mark.slow

FAMILIES = ["gemma3", "gemma3text", "qwen35", "qwen35text", "qwen35moe"]
VALIDATION = [f"validation-{n}" for n in range(7)]
SLOW = [f"fast.{path}=false" for path in ("features", "shared_prefix", "packing", "label_logits", "fused_layers")]


@pytest.fixture(scope="module")
def settings(recipe_for):
    return lambda kind: (recipe_for(f"tiny_decoders.{kind}"), "train.max_steps=2", "eval.before=false")


def assert_one_pass_matches(recipe, oracle, *overrides, training=False):
    """Each sample's loss, every gradient and each answer, with no adapter at zero."""
    ready = ready_for(recipe, *overrides)
    step = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training)(1)
    lm, (batch,) = ready.task.load(ON_CPU), step.batches
    oracle.add_lora(recipe["lora"])
    ours, theirs = ([p for p in model.parameters() if p.requires_grad] for model in (lm.net, oracle.model))
    for own, other in zip(ours, theirs, strict=True):
        own.data.copy_(other.data.normal_(0, 0.05))
    names = [step.samples[member]["id"] for member in batch.members]
    sums, counts = zip(*map(oracle.loss, names), strict=True)
    losses = -torch.stack([one.mean() for one in lm.log_probs(lm.prefill(batch)).split(counts)])
    expected = torch.stack(sums) / torch.tensor(counts)
    torch.testing.assert_close(losses, expected, atol=1e-5, rtol=0)
    gradients = torch.autograd.grad(losses.mean(), ours), torch.autograd.grad(expected.mean(), theirs)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
    assert batch.info["padded"] == training and (training or max(batch.info["reused"]) > 1)
    if not training:
        with torch.no_grad():
            answers = greedy(lm, batch, 12)  # past the window
        assert list(map(lm.spec.tokeniser.text, answers)) == [oracle.answer(name, 12) for name in names]
    return lm


@pytest.mark.parametrize("kind", [*FAMILIES, "mistral", "phi3", "qwen3"])
def test_a_pack_gives_the_losses_gradients_and_answers_of_transformers(settings, kind):
    assert_one_pass_matches(recipe := settings(kind)[0], Oracle(recipe))


@pytest.mark.parametrize("kind", ["gemma3", "gemma3text", "qwen35"])
def test_so_do_padded_rows(settings, kind):
    assert_one_pass_matches(recipe := settings(kind)[0], Oracle(recipe), *SLOW, training=True)


def test_so_does_the_layout_for_flash_attention(settings, monkeypatch):
    monkeypatch.setattr(attention, "flash_runs", lambda *_: True)
    recipe = settings("gemma3")[0]
    with ReferenceKernel():
        assert assert_one_pass_matches(recipe, Oracle(recipe)).flash


def test_so_does_pan_and_scan(settings):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16, "pan_and_scan_min_ratio_to_activate": 1.1}
    oracle = Oracle(recipe := settings("gemma3")[0])
    oracle.processor = type(oracle.processor).from_pretrained(recipe["model"]["name"], **crops)
    assert max(len(oracle.inputs(name)["pixel_values"]) for name in VALIDATION[:3]) > 1
    assert_one_pass_matches(recipe, oracle, f"model.processor={crops}")


def test_a_batch_does_not_get_the_rotary_factors_of_its_longest_sample(settings):
    def batches(longest):
        ready = ready_for(settings("stretched")[0], f"chat.max_length={longest}")
        return StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, False)(1).batches

    assert [len(batch.members) for batch in batches(200)] == [7]
    assert [len(batch.members) for batch in batches(201)] == [1] * 7


@torch.no_grad()
def test_linear_attention_generates_from_selected_tokens_what_it_would_compute_again(settings, home):
    recipe, screens = settings("qwen35")[0], [write_showui(home / "gui-decoders", "validation", 1)]
    recipe |= {"task": "gui", "data": recipe["data"] | {"train": screens, "validation": screens}}
    ready = ready_for(
        recipe | {"gui": {"prompts": SHORT}}, "gui.selection={ratio: 0.5, layers: all, in_evaluation: true}"
    )
    lm, (batch,), states = ready.task.load(ON_CPU), steps_of(ready, False, "validation")[0].batches, []
    lm.decoder.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state[0]))
    first = greedy(lm, batch, 2)[0][0]
    batch.arrays["ids"][0, at := batch.info["prompt_lengths"][0]] = first
    lm.prefill(batch)
    assert len(batch.arrays["kept"]) < len(states[0])
    torch.testing.assert_close(states[1][0], states[2][at])


def test_fused_layers_outlast_a_switch_to_training(settings):
    lm = ready_for(settings("qwen3")[0]).task.load(ON_CPU)
    layer = lm.decoder.layers[0]
    for mode in (True, False):
        lm.net.train(mode)
        assert all("forward" in vars(one) for one in (layer.input_layernorm, layer.self_attn.q_norm, layer.mlp))


@pytest.fixture(scope="module")
def plain(settings):
    @functools.cache
    def make(kind):
        run, recipe = fit(*settings(kind), "fast.features=true", "scale.gradient_checkpointing=true"), settings(kind)[0]
        oracle = Oracle(recipe).add_lora(recipe["lora"])
        oracle.losses, oracle.norms = oracle.train(run.loop.plan, run.curve("lr"), eps=1e-4)
        oracle.answers = {name: oracle.answer(name, 4) for name in VALIDATION}
        return run, oracle

    return make


def assert_matches(run, oracle):
    assert run.curve() == approx(oracle.losses, abs=1e-5)
    assert run.curve("grad_norm") == approx(oracle.norms, rel=1e-5)
    torch.testing.assert_close(run.weights(), get_peft_model_state_dict(oracle.model), atol=1e-5, rtol=1e-4)
    assert {one["id"]: one["prediction"] for one in run.predictions()} == oracle.answers


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_run_has_every_fast_path_and_plain_peft_loads_it(settings, plain, kind):
    run, oracle = plain(kind)
    assert " off" not in said(run.events) and "not cached" not in said(run.events)
    assert_matches(run, oracle)
    assert_peft_loads(run, Oracle(settings(kind)[0]))


# No weight is small enough to stay whole, and ranks have different numbers of micro-batches.
SHARDED = ["scale.zero=3", "scale.micro_batch_tokens=100", "fast.features=false"]
SHARDED += ["scale.deepspeed={zero_optimization: {stage3_param_persistence_threshold: 0}}"]
JOBS = {"gemma3": [], "qwen35moe": [], "qwen35text": SLOW}


@pytest.fixture(scope="module")
def two_ranks(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    jobs = [(settings(kind), [*SHARDED, *more, f"output={folder / kind}"]) for kind, more in JOBS.items()]
    on_two_ranks(folder, [(recipe, [*short, *more], None) for (recipe, *short), more in jobs])
    return folder


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.xdist_group("two ranks of decoders")
def test_zero3_on_two_ranks_changes_no_result(two_ranks, plain, kind):
    assert_matches(read_run(two_ranks / kind), plain(kind)[1])
