"""The metrics of a split's predictions, defined as OGB's evaluators define them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from raytune_vlm.tasks.graph.labels import Labels
from raytune_vlm.tasks.protocol import Direction

_HITS = {f"hits_at_{k}": k for k in (1, 3, 10, 20, 50, 100)}
_ERRORS = ["rmse", "mae", "mse"]
_CLASSES = ["accuracy", "roc_auc", "average_precision"]
_LINKS = ["mrr", *_HITS]
_CLUSTERS = ["cluster_recall", "cluster_precision"]
METRICS: dict[str, Direction] = dict.fromkeys(_ERRORS, "min")
METRICS |= dict.fromkeys(_CLASSES + _LINKS + _CLUSTERS, "max")


def names(labels: Labels, level: str) -> list[str]:
    if labels.kind == "single":
        return _CLASSES + _LINKS * (level == "edge") if labels.binary else ["accuracy"]
    return {"regression": _ERRORS, "multi": _CLASSES, "clustering": _CLUSTERS}[labels.kind]


def score(predictions: Sequence[Mapping[str, Any]], labels: Labels, level: str) -> dict[str, float]:
    """Missing labels are skipped. A metric that the rest cannot give is NaN."""
    known = [one for one in predictions if one["target"] is not None]
    found: dict[str, float] = {}
    if labels.kind == "clustering":
        found = _clustering(known)
    elif level == "all_nodes":
        pairs = (pair for one in known for pair in zip(one["target"], one["prediction"], strict=True))
        return score([{"target": target, "prediction": guess} for target, guess in pairs], labels, "node")
    elif labels.kind == "single" and not labels.binary:
        found = {"accuracy": _mean(one["prediction"] == one["target"] for one in known)}
    elif known:
        targets = [one["target"] for one in known]
        if labels.binary:  # a class that training never saw is neither, and no prediction of it is right
            targets = [labels.classes.index(target) if target in labels.classes else -1 for target in targets]
        truth = np.array(targets, float).reshape(len(known), -1)
        guess = np.array([one["prediction"] for one in known], float).reshape(truth.shape)
        columns = [(t[~np.isnan(t)], g[~np.isnan(t)]) for t, g in zip(truth.T, guess.T, strict=True)]
        found = (_errors if labels.kind == "regression" else _classes)([one for one in columns if len(one[0])])
        if labels.binary and level == "edge":
            found |= _links(truth[:, 0] == 1, guess[:, 0], [one.get("query") for one in known])
    return {name: found.get(name, math.nan) for name in names(labels, level)}


def sort_key(prediction: Mapping[str, Any], labels: Labels | None, level: str) -> float:
    """Higher is better: the probability given to the truth, or minus the error, averaged over the known labels.

    Without `labels` the prediction is a pre-training loss. Of many classes only the chosen one is known.
    """
    guesses, targets = prediction["prediction"], prediction["target"]
    if labels is None:
        found = math.nan if guesses is None else -guesses
    elif targets is None:
        found = math.nan
    elif labels.kind == "clustering":
        found = _mean(_clustering([prediction]).values())
    else:
        items = zip(guesses, targets, strict=True) if level == "all_nodes" else [(guesses, targets)]
        found = _mean(value for guess, target in items for value in _merits(guess, target, labels))
    return -math.inf if math.isnan(found) else found


def _merits(guess: Any, target: Any, labels: Labels) -> list[float]:
    """One for each known label of a graph, node or pair."""
    if target is None:
        return []
    if labels.kind == "single" and not (labels.binary and target in labels.classes):
        return [float(not labels.binary and guess == target)]
    truth = np.array(labels.classes.index(target) if labels.binary else target, float).ravel()
    errors = np.abs(np.array(guess, float).ravel() - truth)
    return (-errors / labels.deviation if labels.kind == "regression" else 1 - errors)[~np.isnan(truth)].tolist()


def _mean(values: Iterable[Any]) -> float:
    listed = list(map(float, values))
    return statistics.fmean(listed) if listed else math.nan


def _errors(columns: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    squares = [np.square(truth - guess).mean() for truth, guess in columns]
    absolute = (np.abs(truth - guess).mean() for truth, guess in columns)
    return {"rmse": _mean(np.sqrt(squares)), "mae": _mean(absolute), "mse": _mean(squares)}


def _classes(columns: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    finite = [(truth == 1, guess) for truth, guess in columns if np.isfinite(guess).all()]
    mixed = [(positive, guess) for positive, guess in finite if 0 < positive.mean() < 1]
    return {
        "accuracy": _mean((truth == (guess > 0.5)).mean() for truth, guess in columns),
        "roc_auc": _mean(roc_auc_score(*column) for column in mixed),
        "average_precision": _mean(average_precision_score(*column) for column in mixed),
    }


def _links(positive: np.ndarray, guess: np.ndarray, queries: Sequence[int | None]) -> dict[str, float]:
    """An edge is ranked among its query's negatives, or without queries among all of them."""
    members: dict[int | None, list[int]] = defaultdict(list)
    for at, query in enumerate(queries):
        members[query].append(at)
    ranks, for_hits = [], []
    for query, places in members.items():
        edges, others = guess[places][positive[places]], np.sort(guess[places][~positive[places]])
        best, worst = (1 + len(others) - others.searchsorted(edges, side) for side in ("right", "left"))  # type: ignore[call-overload]
        ranks.append((best + worst) / 2)
        for_hits.append(worst if query is None else ranks[-1])  # among shared negatives, a tie is a miss
    hits = {name: _mean(np.concatenate(for_hits) <= k) for name, k in _HITS.items()}
    return {"mrr": _mean(1 / np.concatenate(ranks)), **hits}


def _clustering(graphs: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    def whole(pairs: list[tuple[Any, Any]]) -> float:
        """The share of the first kind of cluster that lies within one of the second."""
        parts = defaultdict(set)
        for own, other in pairs:
            parts[own].add(other)
        return _mean(len(found) == 1 for found in parts.values())

    paired = [[p for p in zip(one["target"], one["prediction"], strict=True) if p[0] is not None] for one in graphs]
    return {
        "cluster_recall": _mean(whole(pairs) for pairs in paired if pairs),
        "cluster_precision": _mean(whole([pair[::-1] for pair in pairs]) for pairs in paired if pairs),
    }
