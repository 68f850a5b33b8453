"""What a job does about its GPU's driver, precision and size. The card is pretended; the rest is real."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytest import approx

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.ray import cards
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.answer import load_predictor
from raytune_vlm.models import gpu
from raytune_vlm.recipe import load_recipe
from raytune_vlm.training.engine import Engine
from raytune_vlm.training.memory import Budget
from tests.harness import fit, make_loop, ready_for

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA to be unusable")


@no_gpu
@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_an_unusable_gpu_is_refused_before_anything_runs_on_it(recipe, precision):
    with pytest.raises(UserError, match=r"(?s)cannot use the GPU.*driver 580"):
        ready_for(recipe, "scale.device=gpu", f"train.precision={precision}").layout()


@no_gpu
def test_a_prompt_is_never_answered_on_the_cpu_without_a_word(recipe, monkeypatch, capsys):
    monkeypatch.setattr(cards, "installed", lambda: False)
    assert load_predictor(recipe, ["scale.device=gpu"]).model.placement.device.type == "cpu"
    assert "the CPU answers" in capsys.readouterr().err
    monkeypatch.setattr(cards, "installed", lambda: True)
    with pytest.raises(UserError, match=r"scale\.device=cpu"):
        load_predictor(recipe)
    assert load_predictor(recipe, ["scale.device=cpu"]).model.placement.precision == "fp32"


def test_a_card_that_ray_cannot_count_is_not_passed_over(recipe, monkeypatch):
    monkeypatch.setattr("glob.glob", lambda pattern: ["/dev/nvidia0"] * ("nvidia" in pattern))
    monkeypatch.setattr(Runtime, "resources", lambda self: {"CPU": 2})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Runtime(load_recipe(recipe).scale).device() == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(UserError, match="nvidia-smi"):
        Runtime(load_recipe(recipe).scale).device()


def test_cudnn_attention_is_switched_off(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    torch.backends.cuda.enable_cudnn_sdp(True)
    gpu.use_gpu(torch.device("cuda"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("kind", "has_bf16", "asked", "chosen"),
    [
        ("gemma3", False, "auto", "fp32"),
        ("gemma3", True, "auto", "bf16"),
        ("gemma3", False, "fp16", "fp16"),
        ("llama", False, "auto", "fp16"),
    ],
)
def test_gemma_takes_fp32_where_there_is_no_bf16(recipe_for, kind, has_bf16, asked, chosen):
    ready = ready_for(recipe_for(kind), "scale.device=gpu", f"train.precision={asked}")
    ready.runtime._probe = lambda: cards.Card(16 * 10**9, has_bf16)
    assert ready.layout().precision == chosen and ready.layout().config["fp16"]["enabled"] == (chosen == "fp16")


def in_fp16(recipe, monkeypatch, zero):
    """DeepSpeed's own fp16 engine, on a CPU, which the recipe does not offer."""
    from deepspeed.accelerator import get_accelerator

    monkeypatch.setattr(type(get_accelerator()), "is_fp16_supported", lambda self: True)
    ready = ready_for(recipe, "train.precision=fp32", f"scale.zero={zero}")
    layout = load_recipe(recipe, ["train.precision=fp16", f"scale.zero={zero}"]).layout("gpu")
    return lambda: Engine(
        ready.task, ready.recipe.train, replace(layout, device="cpu"), ready.device, False
    ), ready.task


def overflow(net):
    net.model.embed_tokens.weight.data[0] = 1  # the priming step's token, which is padding here
    net.model.layers[0].mlp.down_proj.base_layer.weight.data.fill_(60000)
    net.model.layers[0].post_attention_layernorm.weight.data.fill_(100)


@no_gpu
@pytest.mark.slow
@pytest.mark.parametrize("zero", [0, 2])
def test_a_model_that_overflows_at_once_names_the_precision(recipe_for, monkeypatch, zero):
    start, task = in_fp16(recipe_for("llama"), monkeypatch, zero)
    build = task.build
    monkeypatch.setattr(task, "build", lambda placement: (model := build(placement), overflow(model.net))[0])
    with pytest.raises(UserError, match=r"overflows in fp16.*train\.precision"):
        start()


@no_gpu
@pytest.mark.slow
def test_so_does_a_first_loss_that_overflows(recipe_for, monkeypatch, tmp_path):
    loop = make_loop(recipe := recipe_for("llama"), "data.validation=[]", f"output={tmp_path}")
    loop = replace(loop, engine=in_fp16(recipe, monkeypatch, 2)[0]())
    overflow(loop.engine.model.net)
    with pytest.raises(RunError, match=r"at step 1.*train\.precision") as caught:
        loop.fit()
    assert "train.lr" not in str(caught.value)


@pytest.mark.slow
def test_scoring_a_few_samples_at_a_time_changes_no_result(recipe):
    whole, sizes = fit(recipe, "train.max_steps=1"), []
    loop = make_loop(recipe, "train.max_steps=1")
    loop = replace(loop, scoring_budget=Budget(tokens=4096, samples=2))
    loop.engine.model.register_forward_pre_hook(lambda _, given: sizes.append(given[1].predict * len(given[0].members)))
    assert loop.fit()["after"] == approx(whole.result["after"], abs=1e-5) and max(sizes) == 2
    assert replace(whole, folder=Path(loop.run)).predictions() == whole.predictions()
