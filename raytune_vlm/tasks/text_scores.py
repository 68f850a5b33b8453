"""Exact match and ANLS. Both ignore letter case and extra white space, and take the best reference."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein


def _normalised(text: str) -> str:
    return " ".join(text.lower().split())


def score(predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    distances = [
        min(
            Levenshtein.normalized_distance(_normalised(one["prediction"]), _normalised(reference))
            for reference in (one["target"], *one.get("also_right", ()))
        )
        for one in predictions
    ]
    return {
        "exact_match": fmean(distance == 0 for distance in distances),
        "anls": fmean(1 - distance if distance < 0.5 else 0 for distance in distances),
    }
