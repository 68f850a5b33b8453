"""DPO, SimPO, ORPO and KTO. The same code judges a step and a whole split, from their rows' log-probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from raytune_vlm.models.tensors import upload
from raytune_vlm.objectives.settings import Dpo, Kto, Orpo, Simpo
from raytune_vlm.objectives.sides import ScoredRow, Side, weights_of

Offline = Dpo | Simpo | Orpo | Kto
Terms = dict[str, torch.Tensor]
GAUGES = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")  # recorded, but no part of the loss


def coefficients(objective: Offline) -> dict[str, float]:
    supervised = 0 if isinstance(objective, Kto) else objective.sft_weight
    return {"loss": 1.0, **({"nll": supervised} if supervised else {})}


def sums_by(index: np.ndarray, values: torch.Tensor, count: int) -> torch.Tensor:
    return values.new_zeros(count).index_add(0, upload(index, values.device), values)


def row_log_probs(rows: Sequence[ScoredRow], log_probs: torch.Tensor) -> torch.Tensor:
    """From those of a batch's labelled tokens."""
    return sums_by(np.repeat(np.arange(len(rows)), [row["labels"] for row in rows]), log_probs, len(rows))


class _Answers:
    """One side of each sample that has it, in the order of the samples. An answer may take several rows."""

    def __init__(self, rows: Sequence[ScoredRow], log_probs: torch.Tensor, side: Side) -> None:
        places, own = np.flatnonzero([row["side"] == side for row in rows]), [r for r in rows if r["side"] == side]
        names, owner = np.unique([row["sample"] for row in own], return_inverse=True)

        def summed(values: Sequence[float]) -> torch.Tensor:
            sums = np.bincount(owner, values, len(names)).astype(np.float32)
            return upload(sums, log_probs.device).to(log_probs.dtype)

        self.log_prob = sums_by(owner, log_probs[upload(places, log_probs.device)], len(names))
        self.length = summed([row["weight"] for row in own])
        self.ratio = self.log_prob - summed([row.get("reference", 0.0) for row in own])
        self.mean = self.log_prob / self.length


def _log_odds(mean: torch.Tensor) -> torch.Tensor:
    return mean - (-mean.clamp(max=-1e-7).expm1()).log()  # an answer can round to certainty


def _pair_losses(objective: Dpo | Simpo | Orpo, chosen: _Answers, rejected: _Answers) -> torch.Tensor:
    beta = objective.beta
    if isinstance(objective, Orpo):
        return -beta * logsigmoid(_log_odds(chosen.mean) - _log_odds(rejected.mean))
    wrong = objective.label_smoothing
    if isinstance(objective, Simpo):
        margin = beta * (chosen.mean - rejected.mean) - objective.gamma
        return -(1 - wrong) * logsigmoid(margin) - wrong * logsigmoid(-margin)
    if objective.loss_type == "ipo":
        return (chosen.ratio / chosen.length - rejected.ratio / rejected.length - 1 / (2 * beta)).square()
    margin = beta * (chosen.ratio - rejected.ratio)
    return (-(1 - wrong) * logsigmoid(margin) + wrong * logsigmoid(-margin)) / (1 - 2 * wrong)


def terms(objective: Offline, rows: Sequence[ScoredRow], log_probs: torch.Tensor, kl: float = 0.0) -> Terms:
    """Sums, which `weights_of` has the divisors of. `kl` is KTO's `estimate_kl` of the whole step."""
    chosen, rejected = _Answers(rows, log_probs, "chosen"), _Answers(rows, log_probs, "rejected")
    won, lost = (objective.beta * (one.ratio if objective.needs_reference else one.mean) for one in (chosen, rejected))
    sums = {"nll": -chosen.log_prob, "reward_chosen": won, "reward_rejected": lost}
    if isinstance(objective, Kto):
        gains, losses = won - objective.beta * kl, lost - objective.beta * kl
        each = objective.desirable_weight * (-gains).sigmoid(), objective.undesirable_weight * losses.sigmoid()
        sums |= {"loss": torch.cat(each), "reward_accuracy": torch.cat([gains > 0, losses < 0])}
    else:
        sums |= {"loss": _pair_losses(objective, chosen, rejected), "reward_accuracy": won > lost}
    return {name: values.sum(dtype=log_probs.dtype) for name, values in sums.items()}


def estimate_kl(rows: Sequence[ScoredRow]) -> float:
    """How much likelier than the reference the model finds answers that were given to other prompts."""
    ratios = [row["log_prob"] - row["reference"] for row in rows if row["side"] == "mismatched"]
    return max(float(np.mean(ratios)), 0.0) if ratios else 0.0


def with_margin(means: dict[str, float]) -> dict[str, float]:
    both = "reward_chosen" in means and "reward_rejected" in means
    return means | ({"reward_margin": means["reward_chosen"] - means["reward_rejected"]} if both else {})


def metrics(objective: Offline, rows: Sequence[ScoredRow]) -> dict[str, float]:
    """Of a split whose rows all have their `log_prob`. Where it has plain answers only, the loss is their `nll`."""
    answers = [row for row in rows if row["side"] in ("answer", "chosen")]
    length = sum(row["weight"] for row in answers)
    nll = {"nll": -sum(row["log_prob"] for row in answers) / length} if length else {}
    if not (weights := weights_of(rows, isinstance(objective, Kto)))["loss"]:
        return {"loss": nll.get("nll", 0.0)}
    sums = terms(objective, rows, torch.tensor([row["log_prob"] for row in rows]), estimate_kl(rows))
    means = with_margin({name: float(sums[name]) / weight for name, weight in weights.items() if weight})
    loss = sum(factor * means[name] for name, factor in coefficients(objective).items())
    return {"loss": loss, **{name: means[name] for name in GAUGES[:2] if name in means}, **nll}
