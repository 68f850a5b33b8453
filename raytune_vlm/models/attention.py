"""Attention over a pack, in which each token sees only its own path. No mask spans the whole pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from transformers import AttentionInterface

from raytune_vlm.models.tensors import upload

NAME = "raytune_vlm_paths"
_MERGE_BELOW, _CUT_AT = 160, 512  # queries in a block: short chains share one, long ones are cut


def _attend(q: Any, k: Any, v: Any, mask: Any, scale: float, dropout: float, eager: bool) -> torch.Tensor:
    """[1, heads, tokens, dim] in and out; `mask` is added to the scores."""
    if not eager and q.device.type == "cpu":
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if not eager:  # CUDA's masked kernels do not take grouped heads
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    scores = torch.softmax(q @ k.mT * scale + mask, -1, dtype=torch.float32).to(q.dtype)
    return F.dropout(scores, dropout) @ v


def additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None, None]


@dataclass
class Masked:
    """All queries against all keys: one block of a pack, or in generation one query a sample."""

    mask: torch.Tensor
    eager: bool

    def __call__(self, q: Any, k: Any, v: Any, scale: float, dropout: float) -> torch.Tensor:
        return _attend(q, k, v, self.mask, scale, dropout, self.eager).transpose(1, 2)


class Blocks:
    """A few hundred queries at a time, against only the keys on their paths."""

    def __init__(
        self, paths: Sequence[np.ndarray], reused: Sequence[int], device: torch.device, dtype: torch.dtype, eager: bool
    ) -> None:
        size = max(int(path[-1]) for path in paths) + 1
        reach = np.zeros(size, np.int64)  # the last token that sees each token: subtrees are consecutive
        blocks: list[list[np.ndarray]] = []
        self.queries: list[int] = []
        for path, start in zip(paths, reused, strict=True):
            reach[path] = np.maximum(reach[path], path[-1])
            for low in range(start, len(path), _CUT_AT):
                high = min(low + _CUT_AT, len(path))
                if not blocks or self.queries[-1] + high - low > _MERGE_BELOW:
                    blocks.append([])
                    self.queries.append(0)
                blocks[-1].append(path[:high])
                self.queries[-1] += high - low
        keys = [np.unique(np.concatenate(block)) for block in blocks]
        self.masks = []
        for seen, count in zip(keys, self.queries, strict=True):
            asking = seen[-count:, None]
            self.masks.append(additive(upload((seen <= asking) & (asking <= reach[seen]), device), dtype))
        self.keys, self.lengths, self.eager = upload(np.concatenate(keys), device), [len(k) for k in keys], eager

    def __call__(self, q: Any, k: Any, v: Any, scale: float, dropout: float) -> torch.Tensor:
        keys, values = (x.transpose(1, 2).index_select(1, self.keys).split(self.lengths, 1) for x in (k, v))
        blocks = zip(q.transpose(1, 2).split(self.queries, 1), keys, values, self.masks, strict=True)
        outputs = [
            Masked(mask, self.eager)(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, dropout)
            for q, k, v, mask in blocks
        ]
        return torch.cat(outputs, 1)


class Flash:
    """One variable-length FlashAttention call: each chain is a sequence of queries, and its path the keys.

    The kernel aligns a causal mask with the last key, which is exactly how a chain ends its path. It has no dropout.
    """

    def __init__(self, paths: Sequence[np.ndarray], reused: Sequence[int], device: torch.device) -> None:
        chains = [(path, len(path) - start) for path, start in zip(paths, reused, strict=True) if len(path) > start]
        lengths = [count for _, count in chains], [len(path) for path, _ in chains]
        self.bounds = [upload(np.cumsum([0, *counts], dtype=np.int32), device) for counts in lengths]
        self.longest = [max(counts) for counts in lengths]
        self.keys = upload(np.concatenate([path for path, _ in chains]), device)

    def __call__(self, q: Any, k: Any, v: Any, scale: float, dropout: float) -> torch.Tensor:
        k, v = (x[0].transpose(0, 1).index_select(0, self.keys) for x in (k, v))
        causal = {"window_size": (-1, 0), "enable_gqa": True}
        return varlen.varlen_attn(q[0].transpose(0, 1), k, v, *self.bounds, *self.longest, scale=scale, **causal)[None]


def flash_runs(device: torch.device, dtype: torch.dtype) -> bool:
    """The alignment of its mask is not documented, so it must first agree with eager attention on a small tree."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    paths, reused = [np.array([0, 1, 2, 3]), np.array([0, 1, 4, 5])], [0, 2]
    values = torch.arange(6 * 4 * 64, device=device).sin().to(dtype).view(1, 6, 4, 64).transpose(1, 2)
    inputs = values, values[:, :2], values[:, 2:], 0.125, 0.0
    expected = Blocks(paths, reused, device, dtype, eager=True)(*inputs)
    try:
        return torch.allclose(Flash(paths, reused, device)(*inputs), expected, atol=0.03)
    except (RuntimeError, TypeError):
        return False


def _forward(module: Any, q: Any, k: Any, v: Any, mask: Any, *, paths: Any, scaling: float, **options: Any) -> Any:
    return paths(q, k, v, scaling, options.get("dropout", 0.0)), None


AttentionInterface.register(NAME, _forward)
