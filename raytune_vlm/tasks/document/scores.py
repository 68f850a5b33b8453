"""nED, ANLS and exact match, over all samples and per source; and DocVQA's submission."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein

from raytune_vlm.errors import UserError
from raytune_vlm.tasks import text_scores
from raytune_vlm.tasks.document.page import as_id

Predictions = Sequence[Mapping[str, Any]]


def _measure(predictions: Predictions) -> dict[str, float]:
    distances = [
        min(Levenshtein.normalized_distance(one["prediction"], text) for text in references)
        for one in predictions
        for references in [(one["target"], *one.get("also_right", ()))]
    ]
    lenient = text_scores.score(predictions)
    return {"anls": lenient["anls"], "ned": fmean(distances), "exact_match": lenient["exact_match"]}


def source_suffix(name: str | None, position: int) -> str:
    return re.sub(r"\W+", "_", (name or "").lower()) or str(position)


def score(predictions: Predictions) -> dict[str, float]:
    """nED heeds letter case, and the others do not. Each takes a sample's closest reference."""
    sources: dict[str, list[Mapping[str, Any]]] = {}
    for one in sorted(predictions, key=lambda one: tuple(one["place"])):
        sources.setdefault(source_suffix(one.get("source"), one["place"][0]), []).append(one)
    metrics = _measure(predictions)
    for name, own in sources.items() if len(sources) > 1 else ():
        metrics |= {f"{metric}_{name}": value for metric, value in _measure(own).items()}
    return metrics


def sort_key(prediction: Mapping[str, Any]) -> tuple[float, ...]:
    """ANLS is 0 for every far miss, so nED sorts those."""
    figures = _measure([prediction])
    return figures["anls"], -figures["ned"]


def submission(predictions: Predictions) -> list[dict[str, Any]]:
    ids = [as_id(one.get("question_id")) or None for one in predictions]
    times = Counter(ids)
    for one, name in zip(predictions, ids, strict=True):
        if name is None or times[name] > 1:
            fault = "has none" if name is None else f"shares '{name}' with another"
            raise UserError(f"a submission needs each question's own id, and the sample {one['id']} {fault}")
    return [
        {"questionId": int(name) if re.fullmatch(r"0|[1-9][0-9]{0,17}", name) else name, "answer": one["prediction"]}
        for one, name in zip(predictions, map(str, ids), strict=True)
    ]
