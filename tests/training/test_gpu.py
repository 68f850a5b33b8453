"""The GPU path against the plain one. Half precision rounds differently, so these compare more loosely."""

import importlib.util

import pytest
import torch
from peft import get_peft_model_state_dict
from pytest import approx

from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Placement
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.feed import ahead
from tests.harness import cache_features, fit, ready_for, stop_at
from tests.oracle import Oracle, names_in

pytestmark = pytest.mark.gpu
CUDA, GPU = torch.device("cuda:0"), "scale.device=gpu"


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


def first_step(recipe, *overrides):
    ready = ready_for(recipe, GPU, *overrides)
    cache_features(ready)
    torch.manual_seed(0)
    model = ready.task.build(Placement(CUDA, ready.layout().precision)).to(CUDA).train()
    (step,) = ahead([StepMaker(ready.task, ready.plan(), 0, 1, 4096, training=True)(1)], range(1, 2), CUDA)
    return ready, model, step.batches


@pytest.mark.parametrize(
    "variant",
    [
        "train.precision=fp32",
        "model.attention=flash",
        "model.attention=flash train.precision=fp16",
        "model.attention=flash fast.shared_prefix=false fast.features=false",
        "model.attention=sdpa",
        "fast.compile=true",
        pytest.param("fast.liger=true", marks=needs("liger_kernel")),
    ],
)
@pytest.mark.parametrize("kind", ["smolvlm", "qwen2vl"])
def test_loss_and_gradients_equal_the_plain_step(recipe_for, kind, variant):
    recipe = recipe_for(kind)
    ready, model, batches = first_step(recipe, *variant.split())
    oracle = Oracle(recipe).add_lora(recipe["lora"])
    pairs = list(zip(*([p for p in m.parameters() if p.requires_grad] for m in (model, oracle.model)), strict=True))
    for ours, theirs in pairs:
        ours.data.copy_(theirs.data.normal_(0, 0.05))
    loss = sum(model(batch, Request())[0]["loss"] for batch in batches) / sum(b.weights["loss"] for b in batches)
    expected = oracle.mean_loss(names_in(ready.plan(), 1))
    loss.backward(), expected.backward()
    ours, theirs = (torch.cat([pair[side].grad.flatten().float().cpu() for pair in pairs]) for side in (0, 1))
    tolerance = 2e-3 if "fp32" in variant else 4e-2
    assert loss.item() == approx(expected.item(), rel=tolerance / 10)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_the_host_never_waits_inside_a_forward_or_backward_pass(recipe_for):
    _, model, batches = first_step(recipe_for("qwen2vl"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            model(batch, Request())[0]["loss"].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_pinned() for tensor in batches[0].pinned.values())
    assert all(parameter.grad is not None for parameter in model.parts["language"])


@needs("deepspeed")
@pytest.mark.parametrize(
    "layout",
    [
        *(f"scale.zero={zero} train.precision={precision}" for zero in range(4) for precision in ("bf16", "fp16")),
        "scale.offload_optimizer=true",
        "scale.offload_optimizer=true scale.offload_parameters=true",
        "scale.gradient_checkpointing=true",
    ],
)
def test_the_loop_follows_a_plain_one_and_resumes(recipe_for, layout):
    recipe = recipe_for("qwen2vl")
    stopped = fit(recipe, GPU, *layout.split(), signal=stop_at(2))
    counters = stopped.loop.engine.state.counters()
    run = fit(recipe, GPU, *layout.split(), f"output={stopped.folder}")
    oracle = Oracle(recipe).add_lora(recipe["lora"])
    losses, norms = oracle.train(run.loop.plan, run.curve("lr"), eps=1e-4)
    assert (run.curve(), run.curve("grad_norm")) == (approx(losses, abs=0.03), approx(norms, rel=0.15))
    assert run.curve() == approx(fit(recipe, GPU, *layout.split()).curve(), abs=2e-3)
    assert run.weights().keys() == get_peft_model_state_dict(oracle.model).keys()
    if "fp16" in layout:
        assert run.loop.engine.state.counters()["loss_scale"]["cur_iter"] == counters["loss_scale"]["cur_iter"] + 4


@needs("deepspeed")
def test_an_fp16_overflow_skips_the_step_and_the_loss_scale_is_kept(recipe):
    options = GPU, "train.precision=fp16", "scale.deepspeed={fp16: {initial_scale_power: 22, hysteresis: 1}}"
    stopped = fit(recipe, *options, "train.epochs=5", signal=stop_at(3))
    run = fit(recipe, *options, "train.epochs=5", f"output={stopped.folder}")
    skipped = [norm is None for norm in run.curve("grad_norm")]
    assert skipped[0] and not skipped[-1]
    assert skipped == [norm is None for norm in fit(recipe, *options, "train.epochs=5").curve("grad_norm")]


@needs("deepspeed")
@needs("bitsandbytes")
@pytest.mark.parametrize("option", ["model.quantization=nf4", "model.quantization=int8", "train.optimizer=adamw_8bit"])
def test_quantised_training_learns(recipe, option):
    result = fit(recipe, GPU, option).result
    assert result["after"]["loss"] < result["before"]["loss"] - 0.05
