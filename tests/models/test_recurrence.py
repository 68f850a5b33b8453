"""Linear attention over a pack, against transformers' own layer on each sequence alone."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import example, given
from hypothesis import strategies as st

from raytune_vlm.lm.packed import Layout
from raytune_vlm.models.recurrence import Recurrence, follow_paths
from tests.models.test_attention import CPU, tree_of
from tests.tiny_decoders import HYBRID, stirred

SEQUENCE = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 9, 70])), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    first = stirred(tf.Qwen3_5TextModel(tf.Qwen3_5TextConfig(**HYBRID))).layers[0]
    assert follow_paths(SimpleNamespace(layers=[first])) == 4
    return first.linear_attn


@given(st.lists(st.tuples(SEQUENCE, st.floats(0, 1)), min_size=1, max_size=5))
@example([([(0, 12 * n), (1, 3)], 0.5) for n in range(1, 6)])  # each branches off the one before
@pytest.mark.slow
def test_state_and_convolution_follow_each_path_and_go_on_from_each_prompt(layer, samples):
    tree = tree_of([np.repeat(*zip(*runs, strict=True)) for runs, _ in samples])
    prompts = [path[: 1 + int(share * (len(path) - 1))] for path, (_, share) in zip(tree.paths, samples, strict=True)]
    x, slope = torch.randn(2, 1, tree.size, 32, generator=torch.Generator().manual_seed(0))
    scan = Recurrence(tree.paths, tree.reused, prompts, tree.size, 4, CPU)
    alone = [layer(x.requires_grad_()[:, path])[:, start:] for path, start in zip(tree.paths, tree.reused, strict=True)]
    outputs = layer(x, paths=Layout(None, scan)), torch.cat(alone, 1)
    results = [(out, torch.autograd.grad(out, [x, layer.A_log, layer.conv1d.weight], slope)) for out in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    sequences = [x[:, prompt] for prompt in prompts]
    for step, rows in enumerate([list(range(len(prompts))), list(range(len(prompts)))[::2]]):
        new = torch.randn(1, len(rows), 32, generator=torch.Generator().manual_seed(step))
        sequences = [torch.cat([sequences[row], new[:, at, None]], 1) for at, row in enumerate(rows)]
        found = layer(new, paths=Layout(None, scan.continuation.keep(rows, CPU)))
        torch.testing.assert_close(found, torch.cat([layer(one)[:, -1:] for one in sequences], 1), atol=1e-5, rtol=1e-4)
