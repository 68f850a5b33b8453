"""Attention layouts, the chunked loss, compilation and the GPU benchmark, on the CPU."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchmarks import gpu_step
from raytune_vlm.data.packing import pack
from raytune_vlm.models import attention, head
from tests.harness import fit

CPU = torch.device("cpu")
# Up to four runs of one token each: long enough for blocks to be merged and cut.
SEQUENCE = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 90, 300])), min_size=1, max_size=4)


@given(st.lists(SEQUENCE, min_size=1, max_size=4))
def test_every_token_attends_as_it_would_alone(runs):
    keys = [np.repeat(*zip(*sequence, strict=True)) for sequence in runs]
    (tree,) = pack(keys, [0] * len(keys), 10**6, share=True, mix=True)
    q, k, v = torch.randn(3, 1, 2, tree.size, 8, generator=torch.Generator().manual_seed(0))
    blocks = attention.Blocks(tree.paths, tree.reused, CPU, torch.float32, eager=False)(q, k, v, 1.0, 0.0).transpose(
        1, 2
    )
    for path in tree.paths:
        alone = F.scaled_dot_product_attention(q[:, :, path], k[:, :, path], v[:, :, path], is_causal=True, scale=1.0)
        torch.testing.assert_close(blocks[:, :, path], alone)
    # What the FlashAttention kernel is told, worked by its rule that the causal mask ends at the last key.
    flash = attention.Flash(tree.paths, tree.reused, CPU)
    for asking, seen in zip(*(itertools.pairwise(bounds.tolist()) for bounds in flash.bounds), strict=True):
        queries, places = q[:, :, slice(*asking)], flash.keys[slice(*seen)]
        mask = torch.ones(queries.shape[2], len(places), dtype=torch.bool).tril(len(places) - queries.shape[2])
        chain = F.scaled_dot_product_attention(queries, k[:, :, places], v[:, :, places], mask, scale=1.0)
        torch.testing.assert_close(blocks[:, :, slice(*asking)], chain)
    assert flash.bounds[0][-1] == tree.size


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
