"""The gradient's norm in each part of a model, at any ZeRO stage."""

import math
from typing import Any

import torch

from raytune_vlm.training.peers import Peers


class PartNorms:
    """Watches an optimizer whose groups each name their `part`.

    The optimizer sees gradients that are already clipped. Clipping scales all alike, so only the proportions are taken
    from it, and those are the same whether each rank holds a share or a whole copy.
    """

    def __init__(self, optimizer: Any) -> None:
        self._squares: dict[str, Any] = dict.fromkeys((group["part"] for group in optimizer.param_groups), 0.0)
        optimizer.register_step_pre_hook(self._add)

    def _add(self, optimizer: Any, *_: Any) -> None:
        """ZeRO steps one group at a time, with this rank's share of it."""
        for group in optimizer.param_groups:
            if gradients := [parameter.grad for parameter in group["params"] if parameter.grad is not None]:
                self._squares[group["part"]] += torch.nn.utils.get_total_norm(gradients).double().cpu() ** 2

    def take(self, norm: float, peers: Peers) -> dict[str, float]:
        """Each part's norm in the step just taken, given the whole gradient's. All ranks call it after every step."""
        squares = peers.table([float(square) for square in self._squares.values()]).sum(0).tolist()
        self._squares = dict.fromkeys(self._squares, 0.0)
        whole = sum(squares) or 1
        return {part: norm * math.sqrt(square / whole) for part, square in zip(self._squares, squares, strict=True)}
