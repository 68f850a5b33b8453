"""Attention over a pack, in which each token sees only its own path.

Only the pack's own queries, keys and values are kept for the backward pass: no copy of a prefix, and no large mask.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from raytune_vlm.data.packing import pack
from raytune_vlm.models.decoding import Decoding
from raytune_vlm.models.rows import Rows
from raytune_vlm.models.tensors import upload
from raytune_vlm.models.varlen import Flash

NAME = "raytune_vlm_paths"
_MERGE_BELOW, _CUT_AT = 160, 256  # queries in a block: short chains share one, long ones are cut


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


def _by_head(x: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, ...] to [1, heads, tokens, ...]."""
    return x.transpose(0, 1)[None]


def _by_token(x: torch.Tensor) -> torch.Tensor:
    return x.squeeze(0).transpose(0, 1)


class _Block:
    """Some queries and the keys on their paths. A query sees a key if none of its `bounds` is below the key's."""

    def __init__(self, queries: np.ndarray, keys: np.ndarray, bounds: np.ndarray, device: Any, dtype: Any) -> None:
        """`bounds` is [query or key, condition, place]."""
        self.queries, self.keys, self.dtype = Rows(queries, device), Rows(keys, device), dtype
        asking, seen = bounds[0][:, queries, None], bounds[1][:, None, keys]
        self.open = int(np.append((asking.min(1) >= seen[:, 0]).all(0), False).argmin())  # first keys, which all see
        self.asking, self.seen = upload(asking, device), upload(seen[..., self.open :].copy(), device)
        self._kept = self._mask() if len(keys) <= 2 * _CUT_AT else None

    def _mask(self) -> torch.Tensor:
        margin = functools.reduce(torch.minimum, map(torch.sub, self.asking, self.seen))
        return F.pad(F.threshold_(margin.clamp_(max=0), -0.5, -torch.inf).to(self.dtype), (self.open, 0))[None, None]

    def mask(self) -> torch.Tensor:
        return self._mask() if self._kept is None else self._kept

    def inputs(self, q: Any, k: Any, v: Any) -> Iterator[torch.Tensor]:
        return map(_by_head, (self.queries.of(q), self.keys.of(k), self.keys.of(v)))

    def attend(self, q: Any, k: Any, v: Any, *options: Any) -> torch.Tensor:
        q, k, v = self.inputs(q, k, v)
        return _by_token(_attend(q, k, v, self.mask(), *options))


class _OnCpu(torch.autograd.Function):
    """Calls the two kernels behind `scaled_dot_product_attention`, which would keep each block's keys and mask."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, blocks: Sequence[_Block], scale: float) -> torch.Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        parts = [kernel(*block.inputs(q, k, v), attn_mask=block.mask(), scale=scale) for block in blocks]
        out, lse = (torch.cat([_by_token(part) for part in side]) for side in zip(*parts, strict=True))
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        *inputs, out, lse = ctx.saved_tensors
        q_grad, k_grad, v_grad = torch.empty_like(out), *(x.new_zeros(x.shape) for x in inputs[1:])
        for block in ctx.blocks:
            own_grad, *results = (_by_head(block.queries.of(x)) for x in (grad, out, lse))
            parts = kernel(
                own_grad, *block.inputs(*inputs), *results, 0.0, False, attn_mask=block.mask(), scale=ctx.scale
            )
            block.queries.put(q_grad, _by_token(parts[0]))
            block.keys.add(k_grad, _by_token(parts[1]))
            block.keys.add(v_grad, _by_token(parts[2]))
        return q_grad, k_grad, v_grad, None, None


class Blocks:
    """A few hundred queries at a time, against only the keys on their paths.

    `mutual` marks the places whose tokens see the whole run of such tokens that they are in.
    """

    def __init__(
        self,
        paths: Sequence[np.ndarray],
        reused: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        eager: bool,
        mutual: np.ndarray | None = None,
    ) -> None:
        self.chains, self.device, self.dtype, self.eager = list(zip(paths, reused, strict=True)), device, dtype, eager
        self.places = np.arange(max(int(path[-1]) for path in paths) + 1)
        self.depth, self.reach, self.horizon = self.places.copy(), self.places.copy(), self.places.copy()
        for path in paths:
            self.depth[path] = np.arange(len(path))
            self.reach[path] = np.maximum(self.reach[path], path[-1])  # the last to see it: subtrees are consecutive
            if mutual is not None:
                for low, high in np.flatnonzero(np.diff(mutual[path], prepend=False, append=False)).reshape(-1, 2):
                    self.horizon[path[low:high]] = path[high - 1]  # the last that it sees
        self._blocks: dict[int | None, list[_Block]] = {}

    def __call__(self, q: Any, k: Any, v: Any, scale: float, dropout: float, window: int | None = None) -> torch.Tensor:
        if window not in self._blocks:
            self._blocks[window] = self._plan(window)
        inputs, blocks = [_by_token(x) for x in (q, k, v)], self._blocks[window]
        if q.device.type == "cpu" and not self.eager and not dropout:
            return _OnCpu.apply(*inputs, blocks, scale)[None]
        again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=bool(dropout))
        return torch.cat([again(block.attend, *inputs, scale, dropout, self.eager) for block in blocks])[None]

    def _plan(self, window: int | None) -> list[_Block]:
        groups: list[list[tuple[np.ndarray, np.ndarray]]] = []
        for path, start in self.chains:
            for low in range(start, len(path), _CUT_AT):
                queries = path[low : low + _CUT_AT]
                if not groups or queries[-1] - groups[-1][0][0][0] >= _MERGE_BELOW:
                    groups.append([])
                first = max(low - window + 1, 0) if window else 0
                groups[-1].append((queries, path[first : self.depth[self.horizon[queries[-1]]] + 1]))
        conditions = [(self.horizon, self.places), (-self.places, -self.reach)]
        if window and window <= self.depth.max():
            conditions.append((window - 1 - self.depth, -self.depth))
        bounds = np.array(conditions, np.float32).swapaxes(0, 1)
        sides = ([np.unique(np.concatenate(side)) for side in zip(*group, strict=True)] for group in groups)
        return [_Block(queries, keys, bounds, self.device, self.dtype) for queries, keys in sides]


@torch.inference_mode(False)
@torch.enable_grad()
def flash_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether its outputs and gradients are eager attention's, on a small tree that takes every kind of call."""
    prefix = np.arange(80)
    (tree,) = pack([np.append(prefix, [own] * own) for own in (1, 5, 9)], [0] * 3, 1000, share=True, mix=True)
    mutual = np.isin(np.arange(tree.size), prefix[4:30])
    layouts = (
        Flash(tree.paths, tree.reused, device, mutual),
        Blocks(tree.paths, tree.reused, device, dtype, True, mutual),
    )
    values = torch.arange(tree.size * 12 * 64, device=device).square().sin().to(dtype).view(1, tree.size, 12, 64)
    q, k, v, slope = values.requires_grad_().transpose(1, 2).split([4, 2, 2, 4], 1)
    for window in (None, 6):
        outputs = [layout(q, k, v, 0.25, 0.0, window) for layout in layouts]
        results = [(out, *torch.autograd.grad(out, (q, k, v), slope.detach().transpose(1, 2))) for out in outputs]
        if not all((ours - eager).norm() < 0.03 * eager.norm() for ours, eager in zip(*results, strict=True)):
            return False
    return True


def flash_runs(device: torch.device, dtype: torch.dtype) -> bool:
    """The kernel is private, and the alignment of its mask is not documented, so it is tried first."""
    if device.type != "cuda" or dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        return flash_agrees(device, dtype)
    except (RuntimeError, TypeError):
        return False


def over_paths(module: Any, q: Any, k: Any, v: Any, mask: Any, *, paths: Any, scaling: float, **options: Any) -> Any:
    window = options.get("sliding_window")
    if isinstance(paths.attend, Decoding):
        return paths.attend(module.layer_idx, q, k, v, scaling, window), None
    return paths.attend(q, k, v, scaling, options.get("dropout", 0.0), window), None


AttentionInterface.register(NAME, over_paths)
