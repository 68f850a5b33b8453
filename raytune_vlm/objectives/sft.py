"""Supervised fine-tuning."""

import torch


def loss(log_probs: torch.Tensor) -> torch.Tensor:
    """The labelled tokens' negative log-likelihood, summed. The loop divides it by their number in the whole step."""
    return -log_probs.sum()
