"""Supervised fine-tuning."""

import torch


def loss(log_probs: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """The labelled tokens' negative log-likelihood, summed. The loop divides it by their weight in the whole step."""
    return -(log_probs if weights is None else log_probs * weights).sum()
