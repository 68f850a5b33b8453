"""The log-probabilities of chosen tokens over a large vocabulary, without ever holding all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from raytune_vlm.models.tensors import is_thin, thin_linear

_CHUNK_LOGITS = 1 << 25


def _log_softmax(logits: torch.Tensor) -> torch.Tensor:
    """In fp32; and on a CPU in place, since new memory of this size takes longer to get than to fill."""
    in_place = logits.is_cpu and logits.dtype == torch.float32
    return torch.log_softmax(logits, -1, out=logits) if in_place else F.log_softmax(logits, -1, dtype=torch.float32)


def _chunks(hidden: Any, weight: Any, targets: Any, sloped: bool) -> Iterator[tuple[slice, Any, Any]]:
    """Rows, their targets' log-probabilities, and minus the derivative of those by the [rows, vocabulary] logits."""
    size = max(_CHUNK_LOGITS // len(weight), 256)
    for rows in (slice(start, start + size) for start in range(0, len(hidden) or 1, size)):
        labels, log_p = targets[rows, None], _log_softmax(hidden[rows] @ weight.T)
        picked = log_p.gather(1, labels)
        yield rows, picked[:, 0], log_p.exp_().scatter_(1, labels, picked.expm1()).to(hidden.dtype) if sloped else None


class _LogProbs(torch.autograd.Function):
    """Computes the gradients while each chunk's logits exist, where `linear_cross_entropy` computes those twice.

    A trainable weight's gradient is a sum over tokens, so it is made again if they turn out to be weighted unequally.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, targets: Any, wanted: bool) -> torch.Tensor:
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad, weight_grad = torch.empty_like(hidden) if wanted else None, None
        for rows, picked, slope in _chunks(hidden, weight, targets, wanted):
            log_probs[rows] = picked
            if hidden_grad is not None:
                hidden_grad[rows] = slope @ weight
            if wanted and weight.requires_grad:
                part = slope.T @ hidden[rows]
                weight_grad = part.float() if weight_grad is None else weight_grad.add_(part)
        ctx.save_for_backward(hidden_grad, weight_grad, *(() if weight_grad is None else (hidden, weight, targets)))
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        hidden_grad, weight_grad, *inputs = ctx.saved_tensors
        scale, dtype = -grad[:, None], hidden_grad.dtype
        if inputs and grad.stride(0) == 0:  # one number for all tokens, as a sum gives
            weight_grad = weight_grad * scale[:1].sum()
        elif inputs:
            weighted, weight_grad = inputs[0] * scale, torch.zeros_like(weight_grad)
            for rows, _, slope in _chunks(inputs[0], inputs[1], inputs[2], sloped=True):
                weight_grad += slope.T @ weighted[rows].to(dtype)
        return (hidden_grad.float() * scale).to(dtype), weight_grad.to(dtype) if inputs else None, None, None


def add_log_probs(head: torch.nn.Linear) -> None:
    """Make `head(hidden, targets)` return each target's log-probability; `head(hidden)` still returns logits.

    All chunks run inside one call of the module, because ZeRO-3 needs every rank to call it equally often.
    """
    logits = head.forward

    def forward(hidden: torch.Tensor, targets: torch.Tensor | None = None) -> torch.Tensor:
        if targets is None:
            thin = is_thin(hidden) and not torch.is_grad_enabled() and type(head) is torch.nn.Linear
            return thin_linear(hidden, head.weight, head.bias) if thin else logits(hidden)
        return _LogProbs.apply(hidden, head.weight, targets, torch.is_grad_enabled())

    head.forward = forward


def log_probs(logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return -F.cross_entropy(scaled, targets, reduction="none")
