"""A language model's log-probabilities and generation, apart from any loss and under any state of its adapters."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.functional import set_adapter
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from raytune_vlm.data.plan import Plan
from raytune_vlm.lm.drafts import Draft
from raytune_vlm.models.exporting import ON_CPU
from raytune_vlm.tasks.steps import StepMaker
from tests.harness import ready_for
from tests.oracle import Oracle


def loaded(recipe, *overrides):
    ready = ready_for(recipe, *overrides)
    step = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training=False)(1)
    torch.manual_seed(0)
    return ready.task.load(ON_CPU), step


def greedy(lm, batch, tokens):
    """Each member's answer, without its end token."""
    lm.generate(lm.prefill(batch, generating=True), drafts := [[Draft()] for _ in batch.members], tokens)
    return [[token for token in draft.ids if token not in lm.stop_ids] for (draft,) in drafts]


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3vl", "gpt2"])
@torch.no_grad()
def test_each_samples_log_probabilities_and_answer_are_those_of_transformers(recipe_for, kind):
    (lm, step), oracle = loaded(recipe_for(kind)), Oracle(recipe_for(kind))
    for batch in step.batches:
        names = [step.samples[member]["id"] for member in batch.members]
        sums, counts = zip(*map(oracle.loss, names), strict=True)
        own = lm.log_probs(lm.prefill(batch)).split(counts)
        torch.testing.assert_close([-one.sum() for one in own], list(sums))
        answers = greedy(lm, batch, 4)
        assert list(map(lm.spec.tokeniser.text, answers)) == [oracle.answer(name, 4) for name in names]


def adapted(recipe, *overrides):
    """With a second adapter, and neither at zero."""
    lm, step = loaded(recipe, *overrides)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["q_proj"]), lm.net, "reference")
    layers = [module for module in lm.net.modules() if isinstance(module, LoraLayer)]
    for linear in (linear for layer in layers for linear in layer.lora_B.values()):
        torch.nn.init.normal_(linear.weight, std=0.1)
    return lm, layers, lambda: lm.log_probs(lm.prefill(step.batches[0]))


@torch.no_grad()
def test_fused_layers_follow_the_adapters_state(recipe_for):
    def states(*overrides):
        lm, layers, run = adapted(recipe_for("llama"), *overrides)
        for active in (["reference"], ["default", "reference"], ["default"]):
            set_adapter(lm.net, active)
            yield run()
        for change in (lambda one: one.merge(), lambda one: one.unmerge(), lambda one: one.enable_adapters(False)):
            list(map(change, layers))
            yield run()

    fused = list(states())
    torch.testing.assert_close(fused, list(states("fast.fused_layers=false")))
    base, step = loaded(recipe_for("llama"))
    torch.testing.assert_close(fused[-1], base.log_probs(base.prefill(step.batches[0])))
    assert len({round(float(one.sum()), 2) for one in fused}) == 4


def test_the_active_adapter_is_saved_whatever_its_name(recipe_for, tmp_path):
    lm, _, _ = adapted(recipe_for("llama"))
    set_adapter(lm.net, "reference")
    lm.save(str(tmp_path), {name: one.detach() for name, one in lm.net.named_parameters()})
    saved, key = load_file(tmp_path / "adapter_model.safetensors"), "model.layers.0.self_attn.q_proj.lora_B"
    assert len(saved) == 6
    assert saved[f"base_model.model.{key}.weight"].equal(lm.net.get_parameter(f"{key}.reference.weight"))
