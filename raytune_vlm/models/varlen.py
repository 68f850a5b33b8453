"""Attention over a pack by PyTorch's variable-length FlashAttention, in memory that is linear in the pack's size.

A run of queries attends to the end of its path. Branches that begin alike attend together to what they share, and the
two results are merged by their log-sum-exp. The backward kernel is given the merged output and log-sum-exp, so each
call yields its own part of the gradient. Rows are gathered for one call at a time, and never kept.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raytune_vlm.models.rows import Rows
from raytune_vlm.models.tensors import upload

_SHARE_FROM = 64  # tokens in a prefix: a shorter one is cheaper to copy than to merge
_GATHER = 2  # a call gathers about this many packs' worth of keys, and at most one more

Piece = tuple[np.ndarray, np.ndarray]  # the places of some queries, and of their keys


class Call:
    """One call of the kernel, which aligns a causal mask or a window with each piece's last key."""

    def __init__(self, pieces: Sequence[Piece], causal: bool, window: int | None, merges: bool, device: Any) -> None:
        self.queries, self.keys = (Rows(np.concatenate(side), device) for side in zip(*pieces, strict=True))
        lengths = np.array([[len(queries), len(keys)] for queries, keys in pieces]).T
        bounds = [upload(np.cumsum([0, *side], dtype=np.int32), device) for side in lengths]
        # Told of single queries, the kernel would fold heads into them, and its log-sum-exp with them.
        self.sizes = *bounds, *(max(int(side.max()), 2) for side in lengths)
        self.causal, self.merges = causal, merges
        self.window = {"window_size_left": window - 1 if window else -1, "window_size_right": 0 if causal else -1}

    def forward(self, q: Any, k: Any, v: Any, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """From [tokens, heads, dim], the output and its [heads, tokens] log-sum-exp."""
        kernel = torch.ops.aten._flash_attention_forward
        return kernel(q, k, v, *self.sizes, 0.0, self.causal, False, scale=scale, **self.window)[:2]

    def backward(self, grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> Any:
        no_dropout = 0.0, self.causal, q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        kernel = torch.ops.aten._flash_attention_backward
        return kernel(grad, q, k, v, out, lse, *self.sizes, *no_dropout, scale=scale, **self.window)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, calls: Sequence[Call], scale: float) -> torch.Tensor:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for call in calls:
            part, weight = call.forward(call.queries.of(q), call.keys.of(k), call.keys.of(v), scale)
            weight = weight.T
            if call.merges:
                own = call.queries.of(lse)
                part = call.queries.of(out).float().lerp(part.float(), (weight - own).sigmoid()[..., None]).to(q.dtype)
                weight = torch.logaddexp(own, weight)
            call.queries.put(out, part)
            call.queries.put(lse, weight)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.calls, ctx.scale = calls, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        # A prefix's gradient is a sum over its branches, which half precision would round at every term.
        sums = [torch.zeros_like(q), *(torch.zeros_like(x, dtype=torch.float32) for x in (k, v))]
        for call in ctx.calls:
            asked, seen = call.queries, call.keys
            inputs = asked.of(grad).contiguous(), asked.of(q), seen.of(k), seen.of(v), asked.of(out)
            parts = call.backward(*inputs, asked.of(lse).T.contiguous(), ctx.scale)
            for rows, total, part in zip((asked, seen, seen), sums, parts, strict=True):
                rows.add(total, part)
        return *(total.to(q.dtype) for total in sums), None, None


def _shared(starts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Cuts chains into groups that branch at about one depth. Of each, its size and how much it shares."""
    group: list[int] = []
    for start in [*starts, -1]:
        if group and 4 * min(*group, start) < 3 * max(*group, start):
            yield len(group), min(group) if len(group) > 1 and min(group) >= _SHARE_FROM else 0
            group = []
        group.append(start)


class Flash:
    """It has no dropout. `mutual` marks the places whose tokens see the whole run of such tokens that they are in."""

    def __init__(
        self, paths: Sequence[np.ndarray], reused: Sequence[int], device: torch.device, mutual: np.ndarray | None = None
    ) -> None:
        self.chains = [(path, start) for path, start in zip(paths, reused, strict=True) if len(path) > start]
        self.size, self.longest = int(self.chains[-1][0][-1]) + 1, max(map(len, paths))
        self.device, self.mutual = device, np.zeros(self.size, bool) if mutual is None else mutual
        self._calls: dict[int | None, list[Call]] = {}

    def __call__(self, q: Any, k: Any, v: Any, scale: float, dropout: float, window: int | None = None) -> torch.Tensor:
        window = window if window and window < self.longest else None
        if window not in self._calls:
            self._calls[window] = list(self._plan(window))
        return _Attend.apply(*(x.squeeze(0).transpose(0, 1) for x in (q, k, v)), self._calls[window], scale)[None]

    def _plan(self, window: int | None) -> Iterator[Call]:
        """Under a window, a branch's queries see different parts of its prefix, so it takes them as its own keys."""
        causal: list[Piece] = []
        both_ways: list[Piece] = []
        prefixes: list[Piece] = []
        chains = iter(self.chains)
        for count, depth in _shared([0 if window else start for _, start in self.chains]):
            group = list(itertools.islice(chains, count))
            if depth:
                prefixes.append((np.concatenate([path[start:] for path, start in group]), group[0][0][:depth]))
            for path, start in group:
                turns = start + 1 + np.flatnonzero(np.diff(self.mutual[path[start:]]))
                for low, high in itertools.pairwise([start, *turns, len(path)]):
                    first = max(low - window + 1, 0) if window else depth
                    (both_ways if self.mutual[path[low]] else causal).append((path[low:high], path[first:high]))
        for pieces in (causal, both_ways, prefixes):
            turn = np.cumsum([len(keys) for _, keys in pieces]) // (_GATHER * self.size)
            for _, some in itertools.groupby(zip(turn, pieces, strict=True), lambda pair: pair[0]):
                yield Call([piece for _, piece in some], pieces is causal, window, pieces is prefixes, self.device)
