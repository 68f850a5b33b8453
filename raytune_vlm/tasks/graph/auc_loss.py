"""The `auc` loss: (1 - (a positive's score - a negative's score))², as a weighted mean over pairs.

Training draws its pairs within a micro-batch. Evaluation takes every pair of the split, since a batch may hold one
class only. That mean follows from the first two moments of each class's scores, which add up over batches and ranks.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from raytune_vlm.tasks.protocol import Arrays

if TYPE_CHECKING:
    from torch import Tensor

_MOMENTS = {f"{name}_{power}": (side, power) for side, name in enumerate(("negative", "positive")) for power in (1, 2)}


def draw_pairs(targets: np.ndarray, weights: np.ndarray, each: int, rng: np.random.Generator) -> Arrays:
    """`each` negatives for every positive. A batch of one class has no pairs, and so no weight."""
    positives, negatives = (np.flatnonzero(targets == side) for side in (1, 0))
    positives = positives.repeat(each if len(negatives) else 0)
    negatives = negatives[(rng.random(len(positives)) * len(negatives)).astype(np.int64)]
    return {"pairs": np.stack([positives, negatives]), "weights": weights[positives] * weights[negatives]}


def of_pairs(scores: "Tensor", pairs: "Tensor") -> "Tensor":
    positive, negative = scores[pairs]
    return (1 - (positive - negative)).square()


def moment_weights(targets: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    return {name: float(weights[targets == side].sum(dtype=np.float64)) for name, (side, _) in _MOMENTS.items()}


def moment_sums(scores: "Tensor", targets: "Tensor", weights: "Tensor") -> dict[str, "Tensor"]:
    scores = scores.double()  # the moments nearly cancel where the scores are far from 0
    return {name: (scores**power * weights)[targets == side].sum() for name, (side, power) in _MOMENTS.items()}


def of_all_pairs(means: Mapping[str, float]) -> float | None:
    """None where the split has one class."""
    if not means.keys() >= _MOMENTS.keys():
        return None
    variance = sum(means[f"{name}_2"] - means[f"{name}_1"] ** 2 for name in ("positive", "negative"))
    return (1 - (means["positive_1"] - means["negative_1"])) ** 2 + variance
