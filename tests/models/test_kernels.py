"""The chunked loss, compilation and the GPU benchmark, on the CPU."""

import pytest
import torch
from pytest import approx

from benchmarks import gpu_step
from raytune_vlm.models import head
from tests.harness import fit


@pytest.mark.parametrize("equal", [True, False])
def test_log_probabilities_in_several_chunks(monkeypatch, equal):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(8, 50, bias=False), torch.randn(700, 8, requires_grad=True)
    targets, weights = torch.arange(700) % 50, torch.randn(700)
    head.add_log_probs(linear)
    pairs = [
        (found, torch.autograd.grad((found if equal else found * weights).sum() / 700, [hidden, linear.weight]))
        for found in (linear(hidden, targets), linear(hidden).log_softmax(-1)[range(700), targets])
    ]
    torch.testing.assert_close(*pairs)


@pytest.mark.slow
def test_compiled_layers_change_no_result(recipe_for):
    recipe, graphs = recipe_for("llama"), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    options = "data.validation=[]", "train.max_steps=3"
    assert fit(recipe, *options, "fast.compile=true").curve() == approx(fit(recipe, *options).curve(), abs=2e-5)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


def test_the_gpu_benchmark_runs_at_a_tiny_size(home):
    (figures,) = gpu_step.main(["--tiny", "--screenshots=2", "--batch-size=8"])
    assert 0 < figures["computed_tokens"] < figures["tokens"] and figures["patches"] == 2 * 48
