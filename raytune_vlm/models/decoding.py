"""Attention for new tokens, one a row. A prompt's keys are stored once, and a row never reads another's answer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from raytune_vlm.models.tensors import upload

_GROWTH = 64  # tokens by which the answers' buffers grow


class AnswerCache:
    """The keys and values of the tokens that rows have written, beside the pack's `cache` of their prompts'."""

    def __init__(self, cache: Any, most_tokens: int) -> None:
        self.prompts, self._most_tokens = cache, most_tokens
        self._buffers: dict[int, torch.Tensor] = {}  # by layer: [key or value, rows, heads, tokens, dim]
        self.length = self._room = 0

    def advance(self, before: np.ndarray, most_rows: int) -> None:
        """Each row goes on from this one of the last step. Only those that change place are copied."""
        moved = np.flatnonzero(before != np.arange(len(before)))
        if self._buffers and len(moved):
            to, origin = upload(np.stack([moved, before[moved]]), next(iter(self._buffers.values())).device)
            for buffer in self._buffers.values():
                written = buffer[..., : self.length, :]
                written.index_copy_(1, to, written.index_select(1, origin))
        if self.length == self._room:
            self._room += max(min(_GROWTH, self._most_tokens - self.length), 1)
        self.length, self._most_rows = self.length + 1, most_rows

    def extend(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """All of a layer's, with these [rows, heads, dim] added."""
        rows, buffer = len(k), self._buffers.get(layer)
        if buffer is None or buffer.shape[3] < self._room:
            larger = self._buffers[layer] = k.new_empty(2, self._most_rows, k.shape[1], self._room, k.shape[2])
            if buffer is not None:
                larger[:, :rows, :, : buffer.shape[3]] = buffer[:, :rows]
        written = self._buffers[layer][:, :rows, :, : self.length]
        written[0, :, :, -1], written[1, :, :, -1] = k, v
        return written


@dataclass
class Decoding:
    """One step of generation."""

    visible: torch.Tensor  # [rows, pack]: the places of each row's prompt
    answers: AnswerCache
    _hidden: dict[int | None, torch.Tensor] = field(default_factory=dict, init=False)

    def _hides(self, window: int | None) -> torch.Tensor:
        if window not in self._hidden:
            seen = self.visible
            if window:  # a prompt's places are in the order of its path
                count = seen.cumsum(-1)
                seen = seen & (count > count[:, -1:] + self.answers.length - window)
            self._hidden[window] = ~seen[:, None]
        return self._hidden[window]

    def __call__(self, layer: int, q: Any, k: Any, v: Any, scale: float, window: int | None) -> torch.Tensor:
        """[1, heads, rows, dim] in, and [1, rows, heads, dim] out."""
        pack, (_, groups, rows, dim) = self.answers.prompts.layers[layer], k.shape
        written = self.answers.extend(layer, k[0].transpose(0, 1), v[0].transpose(0, 1))
        keys, values = written[..., -window:, :] if window else written
        q = (q[0] * scale).transpose(0, 1).reshape(rows, groups, -1, dim)
        on_prompt = (q.transpose(0, 1).flatten(1, 2) @ pack.keys[0].mT).unflatten(1, (rows, -1))
        on_prompt = on_prompt.masked_fill_(self._hides(window), -torch.inf).transpose(0, 1)
        shares = torch.cat([on_prompt, q @ keys.mT], -1).softmax(-1, dtype=torch.float32).to(q.dtype)
        of_prompt, of_answer = shares.split([on_prompt.shape[-1], keys.shape[-2]], -1)
        mixed = (of_prompt.transpose(0, 1).flatten(1, 2) @ pack.values[0]).unflatten(1, (rows, -1)).transpose(0, 1)
        return (of_answer @ values).add_(mixed).view(1, rows, -1, dim)
