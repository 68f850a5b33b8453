"""Reads and writes chosen rows of a tensor, without a copy where they are consecutive."""

import numpy as np
import torch

from raytune_vlm.models.tensors import upload


class Rows:
    def __init__(self, places: np.ndarray, device: torch.device) -> None:
        self._span = slice(int(places[0]), int(places[-1]) + 1)
        self._index = None if (np.diff(places) == 1).all() else upload(places, device)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self._span] if self._index is None else whole.index_select(0, self._index)

    def put(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        if self._index is None:
            whole[self._span] = part
        else:
            whole.index_copy_(0, self._index, part)

    def add(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        if self._index is None:
            whole[self._span].add_(part)
        else:
            whole.index_add_(0, self._index, part.to(whole.dtype))
