"""Attention over packs: its results, and its memory. FlashAttention's arithmetic runs on a reference for the kernel."""

import itertools
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raytune_vlm.data.packing import pack
from raytune_vlm.models import attention

CPU, META = torch.device("cpu"), torch.device("meta")
# Up to four runs of one token each: long enough for blocks to be merged and cut. Token 2 is an image's.
SEQUENCE = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 7, 90, 300])), min_size=1, max_size=4)


class ReferenceKernel(TorchDispatchMode):
    """Works FlashAttention's two operators by their rules. Its backward pass trusts the output that it is given."""

    def __init__(self, from_last_key=True, gradient=1.0):
        super().__init__()
        self.from_last_key, self.gradient = from_last_key, gradient

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        own = {"_flash_attention_forward": self.forward, "_flash_attention_backward": self.backward}
        return own.get(operator.overloadpacket.__name__, operator)(*args, **kwargs or {})

    def scores(self, q, k, sizes, causal, scale, window_size_left, window_size_right):
        """For each sequence: its queries, its keys, and [heads, queries, keys]."""
        assert sizes[0].dtype == torch.int32 and (sizes[0][-1], sizes[1][-1]) == (len(q), len(k))
        assert window_size_right == (0 if causal else -1)
        for rows, keys in zip(*(itertools.starmap(slice, itertools.pairwise(b.tolist())) for b in sizes[:2])):  # noqa: B905
            scores = torch.einsum("qhd,khd->hqk", q[rows], k[keys]) * scale
            _, height, width = scores.shape
            assert height <= sizes[2] and width <= sizes[3]
            behind = torch.arange(height)[:, None] + (width - height) * self.from_last_key - torch.arange(width)
            hidden = (behind < 0) & causal | (behind > window_size_left) & (window_size_left >= 0)
            yield rows, keys, scores.masked_fill(hidden, -torch.inf)

    def forward(self, q, k, v, *more, **options):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).float() for x in (k, v))
        each = list(self.scores(q.float(), k, more[:4], more[5], **options))
        out = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys]) for _, keys, scores in each])
        return out.to(q.dtype), torch.cat([scores.logsumexp(-1) for *_, scores in each], 1), out, out, out

    def backward(self, grad, q, k, v, out, lse, *more, **options):
        assert lse.is_contiguous() and lse.shape == (q.shape[1], len(q))
        group, dtype, grad, q = q.shape[1] // k.shape[1], q.dtype, grad.float() * self.gradient, q.float()
        k, v = (x.repeat_interleave(group, 1).float() for x in (k, v))
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for rows, keys, scores in self.scores(q, k, more[:4], more[5], **options):
            p = (scores - lse[:, rows, None]).exp()
            ds = p * (torch.einsum("qhd,khd->hqk", grad[rows], v[keys]) - (grad * out)[rows].sum(-1).T[..., None])
            dq[rows] = torch.einsum("hqk,khd->qhd", ds, k[keys]) * options["scale"]
            dk[keys] = torch.einsum("hqk,qhd->khd", ds, q[rows]) * options["scale"]
            dv[keys] = torch.einsum("hqk,qhd->khd", p, grad[rows])
        return dq.to(dtype), *(x.unflatten(1, (-1, group)).sum(2).to(dtype) for x in (dk, dv))


def tree_of(keys):
    return pack(keys, [0] * len(keys), 10**6, share=True, mix=True)[0]


def layout_of(kind, tree, device=CPU, dtype=torch.float32, mutual=None):
    if kind == "flash":
        return attention.Flash(tree.paths, tree.reused, device, mutual)
    return attention.Blocks(tree.paths, tree.reused, device, dtype, kind == "eager", mutual)


@pytest.mark.parametrize("kind", ["sdpa", "eager", "flash"])
@given(st.lists(SEQUENCE, min_size=1, max_size=5), st.sampled_from([None, None, 5, 100]))
@example([[(0, 7), (2, 90), (0, 300), (n, 7), (1 - n, m)] for n in (0, 1) for m in (1, 7, 90)], None)
@example([[(0, 300), (1, n), (0, 1), (2, 7), (0, 1)] for n in range(1, 9)], 200)
@pytest.mark.slow
def test_every_token_attends_as_it_would_alone(kind, runs, window):
    # An image's tokens equal only those of the same image, and two images never touch.
    marked = [[part for t, n in one for part in ([(-n, n), (3, 1)] if t == 2 else [(t, n)])] for one in runs]
    keys = [np.repeat(*zip(*sequence, strict=True)) for sequence in marked]
    tree, seeded = tree_of(keys), torch.Generator().manual_seed(0)
    values = torch.randn(1, 12, tree.size, 8, generator=seeded, requires_grad=True)
    q, k, v, slope = values.split([4, 2, 2, 4], 1)
    mutual, expected = np.zeros(tree.size, bool), []
    for member, path, start in zip(tree.members, tree.paths, tree.reused, strict=True):
        mutual[path] = image = keys[member] < 0
        behind, run = np.subtract.outer(*[np.arange(len(path))] * 2), np.cumsum(~image)
        mask = ((behind >= 0) | np.outer(image, image) & np.equal.outer(run, run)) & (behind < (window or np.inf))
        own = *(x[:, :, path] for x in (q, k, v)), torch.from_numpy(mask)
        expected.append(F.scaled_dot_product_attention(*own, scale=0.5, enable_gqa=True)[:, :, start:])
    with ReferenceKernel():
        outputs = (
            layout_of(kind, tree, mutual=mutual)(q, k, v, 0.5, 0.0, window).transpose(1, 2),
            torch.cat(expected, 2),
        )
        results = [(out, torch.autograd.grad(out, values, slope.detach())) for out in outputs]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def test_dropout_is_the_same_in_both_passes():
    """The output is linear in the values, so their gradient gives it back only if the same weights were dropped."""
    tree = tree_of([np.array([0] * 200 + [n] * 9) for n in (1, 2)])
    q, k, v = torch.randn(3, 1, 2, tree.size, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    out = layout_of("sdpa", tree)(q, k, v, 1.0, 0.5)
    assert not torch.allclose(out, layout_of("sdpa", tree)(q, k, v, 1.0, 0.0), atol=0.1)
    torch.testing.assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", [{}, {"from_last_key": False}, {"gradient": 0.9}])
def test_the_start_up_check_accepts_only_a_right_kernel(dtype, fault):
    with torch.inference_mode(), ReferenceKernel(**fault):
        assert attention.flash_agrees(CPU, dtype) == (not fault)


class Peak(TorchDispatchMode):
    """The most bytes that operators' results held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.live.update(
            {x.untyped_storage(): x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)}
        )
        self.most = max(self.most, sum(self.live.values()))
        return result


def memory(kind, keys, window=None):
    """The bytes that one attention layer without grouped heads saves for the backward pass, and its peak."""
    device, dtype, width = (CPU, torch.float32, 16) if kind == "sdpa" else (META, torch.bfloat16, 128)
    tree, saved = tree_of(keys), {}

    def keep(tensor):
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    values = torch.ones(3, 1, tree.size, 4, width, device=device, dtype=dtype, requires_grad=True)
    with Peak() as peak:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = layout_of(kind, tree, device, dtype)(*values.transpose(2, 3), 1.0, 0.0, window)
        out.sum().backward()
    return sum(storage.nbytes() for storage in saved.values()), peak.most


def branches(count, prefix=2000, own=20):
    return [np.array([0] * prefix + [n + 1] * own) for n in range(count)]


@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize("kind", ["sdpa", "sdpa on a GPU", "flash"])
@pytest.mark.slow
def test_memory_is_linear_in_the_pack(monkeypatch, kind, window):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    saved, peak = memory(kind, branches(32), window)
    alone, alone_peak = memory(kind, [np.zeros(2640, int)], window)
    assert saved <= 1.3 * alone and saved < 1.1 * 4 * 2640 * 4 * (64 if kind == "sdpa" else 256)  # q, k, v and output
    assert peak < 1.6 * alone_peak and memory(kind, branches(64, 4000), window)[1] < 2.2 * peak


def test_a_prefix_longer_than_the_budget_is_still_shared():
    packs = pack(branches(32), [0] * 32, 512, share=True, mix=True)
    assert [len(one.members) for one in packs] == [12, 12, 8] and max(one.size for one in packs) <= 2000 + 256
