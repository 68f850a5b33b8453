"""Group relative policy optimisation: advantages from rewards, and the loss of rollouts."""

from collections.abc import Sequence

import numpy as np
import torch

from raytune_vlm.models.tensors import upload
from raytune_vlm.objectives.preference import sums_by
from raytune_vlm.objectives.settings import Grpo

Rewards = Sequence[float | None]  # of a group's rollouts; None where no reward applies


def spread(rewards: Rewards) -> float:
    """The standard deviation, which is exactly 0 for equal rewards."""
    given = [one for one in rewards if one is not None]
    return float(np.std(given, ddof=1)) if len(set(given)) > 1 else 0.0


def advantages(objective: Grpo, rewards: Rewards, step_spread: float) -> list[float]:
    if not (own := spread(rewards)):
        return [0.0] * len(rewards)
    mean = float(np.mean([one for one in rewards if one is not None]))
    scale = {"group": own + 1e-4, "batch": step_spread + 1e-4, "none": 1.0}[objective.scale_rewards]
    return [0.0 if one is None else (one - mean) / scale for one in rewards]


def divisor(objective: Grpo, rollouts: int, tokens: int) -> float:
    """Of a step's loss. Rollouts count whether or not they have anything to teach."""
    return {"dapo": tokens, "grpo": rollouts, "dr_grpo": rollouts * objective.max_new_tokens}[objective.loss_type]


def terms(
    objective: Grpo,
    lengths: Sequence[int],
    advantages: Sequence[float],
    log_probs: torch.Tensor,
    old: torch.Tensor,
    reference: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """Sums over the tokens of some rollouts. `old` is from the weights that drew them."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    advantage, length = upload(np.array([advantages, lengths], np.float32)[:, owner], log_probs.device)
    change = log_probs - old
    if objective.importance_sampling_level == "sequence":
        ratio = sums_by(owner, change / length, len(lengths))[upload(owner, log_probs.device)].exp()
    else:
        ratio = change.exp()
    within = ratio.clamp(1 - objective.epsilon, 1 + (objective.epsilon_high or objective.epsilon))
    losses = -torch.minimum(ratio * advantage, within * advantage)
    sums = {"clipped": ((ratio - within) * advantage > 0).sum(dtype=log_probs.dtype)}
    if reference is not None:
        gap = reference - log_probs
        kl = (gap.expm1() - gap) * change.exp()  # the last factor makes the gradient an unbiased estimate
        losses, sums["kl"] = losses + objective.beta * kl, kl.sum()
    return sums | {"loss": (losses / length if objective.loss_type == "grpo" else losses).sum()}
