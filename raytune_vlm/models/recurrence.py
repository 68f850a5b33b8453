"""Qwen3.5's linear attention over a pack: its convolution and its state follow each token's own path.

The tree is cut into stretches, each of which starts from the state that the one before it on its path left. Stretches
that are equally many steps from a root, and of about one length, run as one batch.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from raytune_vlm.models.tensors import upload

_REPLAY = 8  # a branch goes through up to this many shared tokens again, rather than have a state kept for it
_SMALLEST_CHUNK, _LARGEST_CHUNK = 16, 64


@dataclass(eq=False)
class _Stretch:
    places: np.ndarray
    replayed: int  # how many of the first places are another stretch's
    after: "_Stretch | None"
    level: int

    def batch(self) -> tuple[int, int]:
        """Its level, and its length rounded up to a power of two."""
        return self.level, max(1 << (len(self.places) - 1).bit_length(), _SMALLEST_CHUNK)


def _stretches(chains: Sequence[tuple[np.ndarray, int]], prompts: Sequence[np.ndarray], size: int) -> list[_Stretch]:
    """Those of the chains, and then one for each prompt, which ends where that does."""
    cut = np.zeros(size, bool)  # the state after this place is kept

    def resumed(path: np.ndarray, start: int) -> int:
        return int(np.flatnonzero(cut[path[:start]]).max(initial=-1)) + 1

    ends = [(prompt, len(prompt) - 1) for prompt in prompts]
    for path, start in sorted([*chains, *ends], key=lambda chain: chain[1]):
        if start - resumed(path, start) > _REPLAY:
            cut[path[start - 1]] = True
    found: list[_Stretch] = []
    ending_at: dict[int, _Stretch] = {}

    def add(path: np.ndarray, low: int, high: int, replayed: int) -> _Stretch:
        after = ending_at[path[low - 1]] if low else None
        found.append(_Stretch(path[low:high], replayed, after, after.level + 1 if after else 0))
        return found[-1]

    for path, start in chains:
        stops = start + 1 + np.flatnonzero(cut[path[start:-1]])
        for low, high in itertools.pairwise([resumed(path, start), *stops.tolist(), len(path)]):
            ending_at[path[high - 1]] = add(path, low, high, max(start - low, 0))
    for path, start in ends:
        add(path, low := resumed(path, start), len(path), len(path) - low)
    return found


def _delta_rule(layer: Any, mixed: Any, gates: Any, state: Any, chunk: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Of [rows, tokens, ...]: in chunks, or else a token at a time. transformers picks the kernel."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    heads = *(x.unflatten(-1, (-1, layer.head_k_dim)) for x in (q, k)), v.unflatten(-1, (-1, layer.head_v_dim))
    rule = stock.torch_recurrent_gated_delta_rule
    if chunk:
        rule = functools.partial(stock.torch_chunk_gated_delta_rule, chunk_size=chunk)
    decay, beta = gates.chunk(2, -1)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(*heads, g=decay, beta=beta.to(mixed.dtype), **options)


def _scan(layer: Any, chunk: int, mixed: Any, gates: Any, *starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _delta_rule(layer, mixed, gates, torch.stack(starts) if starts else None, chunk)


def _gather(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The index one past the last row gives zeros. As a token's gates, those leave the state as it is."""
    return F.pad(rows, (0, 0, 0, 1)).index_select(0, index)


class Continuation:
    """Generation: each row has its own state, and the last inputs of its convolution."""

    def __init__(self, rows: int) -> None:
        self.rows, self.carried = rows, dict[int, tuple[torch.Tensor, ...]]()

    def keep(self, rows: Sequence[int], device: torch.device) -> "Continuation":
        if list(rows) != list(range(self.rows)):  # rows leave, or a prompt has several answers
            index, self.rows = upload(np.array(rows), device), len(rows)
            for layer, tensors in self.carried.items():
                self.carried[layer] = tuple(x.index_select(0, index) for x in tensors)
        return self

    def __call__(self, layer: Any, raw: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        tail, state = self.carried[layer.layer_idx]
        recent = torch.cat([tail, raw[:, None]], 1)  # [rows, taps, channels]
        mixed = F.silu(layer.conv1d(recent.mT)[..., tail.shape[1]])
        output, state = _delta_rule(layer, mixed[:, None], gates[:, None], state, None)
        self.carried[layer.layer_idx] = recent[:, 1:], state
        return output[:, 0]


class Recurrence:
    """A pack of `size` places, or padded rows. It leaves in `continuation` what follows each of `prompts`."""

    def __init__(
        self,
        paths: Sequence[np.ndarray],
        reused: Sequence[int],
        prompts: Sequence[np.ndarray],
        size: int,
        taps: int,
        device: torch.device,
    ) -> None:
        def back(path: np.ndarray, start: int) -> np.ndarray:
            """From as far before `start` as the convolution reaches."""
            return np.append(np.full(taps - 1, size), path)[start:]

        def route(parts: Sequence[tuple[np.ndarray, int, int]]) -> tuple[torch.Tensor, torch.Tensor]:
            """Lays places end to end, each part padded to its width; and finds each place's own result there."""
            into = np.concatenate([np.pad(one, (0, width - len(one)), constant_values=size) for one, _, width in parts])
            out_of, offset = np.zeros(size, np.int64), 0
            for places, skipped, width in parts:
                out_of[places[skipped:]] = offset + np.arange(skipped, len(places))
                offset += width
            return upload(into, device), upload(out_of, device)

        chains = [(path, start) for path, start in zip(paths, reused, strict=True) if len(path) > start]
        self.convolved = route([(places, taps - 1, len(places)) for places in itertools.starmap(back, chains)])
        stretches = _stretches(chains, prompts, size)
        self.batches = [
            list(one) for _, one in itertools.groupby(sorted(stretches, key=_Stretch.batch), _Stretch.batch)
        ]
        widths = [max(len(one.places) for one in batch) for batch in self.batches]
        each = list(zip(self.batches, widths, strict=True))
        self.scanned = route([(one.places, one.replayed, width) for batch, width in each for one in batch])
        self.counts = [len(batch) * width for batch, width in each]
        self.ends, self.continuation = stretches[len(stretches) - len(prompts) :], Continuation(len(prompts))
        if prompts:
            self.tails = upload(np.concatenate([back(prompt, len(prompt)) for prompt in prompts]), device)

    def __call__(self, layer: Any, raw: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """From [places, channels] and [places, 2 heads], to [places, heads, dim]."""
        mixed = layer.conv1d(_gather(raw, self.convolved[0]).T[None]).squeeze(0).T
        mixed = F.silu(mixed.index_select(0, self.convolved[1]))
        outputs, states = [], dict[_Stretch | None, torch.Tensor]()
        pieces = (_gather(x, self.scanned[0]).split(self.counts) for x in (mixed, gates))
        for batch, *inputs in zip(self.batches, *pieces, strict=True):
            level, width = batch[0].batch()
            starts = [states[one.after] for one in batch] if level else []
            given = layer, min(width, _LARGEST_CHUNK), *(x.unflatten(0, (len(batch), -1)) for x in inputs), *starts
            # It is cheap to compute again, and would keep dozens of fp32 tensors and a state for every branch.
            output, last = checkpoint(_scan, *given, use_reentrant=False, preserve_rng_state=False)
            outputs.append(output.flatten(0, 1))
            states.update(zip(batch, last.unbind(), strict=True))
        if self.ends:
            tails = _gather(raw, self.tails).unflatten(0, (len(self.ends), -1))
            self.continuation.carried[layer.layer_idx] = tails, torch.stack([states[one] for one in self.ends])
        return torch.cat(outputs).index_select(0, self.scanned[1])


def _forward(layer: Any, hidden_states: torch.Tensor, **options: Any) -> torch.Tensor:
    if "paths" not in options:
        return type(layer).forward(layer, hidden_states, **options)
    x = hidden_states
    raw, z, b, a = (getattr(layer, f"in_proj_{name}")(x).flatten(0, 1) for name in ("qkv", "z", "b", "a"))
    decay = -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)
    mixed = options["paths"].recurrence(layer, raw, torch.cat([decay, b.sigmoid()], -1))
    return layer.out_proj(layer.norm(mixed.flatten(0, 1), z.reshape(-1, layer.head_v_dim)).view(*x.shape[:2], -1))


def follow_paths(decoder: Any) -> int:
    """Has its linear-attention layers take their layout's `recurrence`. Gives their convolution's taps, or 0."""
    layers = [layer.linear_attn for layer in decoder.layers if hasattr(layer, "linear_attn")]
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
    return layers[0].conv_kernel_size if layers else 0
