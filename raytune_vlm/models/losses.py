"""Cross-entropy over a large vocabulary without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F

_CHUNK_LOGITS = 1 << 25


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients while each chunk's logits exist, so nothing is kept or recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, targets: Any, wanted: bool) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden) if wanted else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if wanted and weight.requires_grad else None
        rows = max(_CHUNK_LOGITS // len(weight), 256)
        for start in range(0, len(hidden), rows):
            chunk, labels = hidden[start : start + rows], targets[start : start + rows, None]
            log_p = F.log_softmax(chunk @ weight.T, -1, dtype=torch.float32)  # [rows, vocabulary]
            picked = log_p.gather(1, labels)
            total -= picked.sum()
            if hidden_grad is not None:
                slope = log_p.exp_().scatter_(1, labels, picked.expm1()).to(hidden.dtype)
                hidden_grad[start : start + rows] = slope @ weight
                if weight_grad is not None:
                    weight_grad += slope.T @ chunk
        ctx.save_for_backward(hidden_grad, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        hidden_grad, weight_grad = ctx.saved_tensors
        dtype = hidden_grad.dtype
        scaled = [None if grad is None else (grad.float() * scale).to(dtype) for grad in (hidden_grad, weight_grad)]
        return *scaled, None, None


def teach_loss(head: torch.nn.Linear) -> None:
    """Make `head(hidden, targets)` return the summed loss; `head(hidden)` still returns logits.

    All chunks run inside one call of the module, because ZeRO-3 needs every rank to call it equally often.
    """
    logits = head.forward

    def forward(hidden: torch.Tensor, targets: torch.Tensor | None = None) -> torch.Tensor:
        if targets is None:
            return logits(hidden)
        return _ChunkedLoss.apply(hidden, head.weight, targets, torch.is_grad_enabled())

    head.forward = forward


def summed_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="sum")
