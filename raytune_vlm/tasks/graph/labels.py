"""What the training labels were, and the translation between labels and a head's outputs."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.settings import Settings
from raytune_vlm.tasks.graph.graph import LIMIT, word_code
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.vocabulary import MAX_CLUSTERS


def check_labels(labels: np.ndarray | None, options: GraphOptions, needed: bool) -> None:
    """Raise RecordError where a record's labels do not suit the objective."""
    if labels is None and needed:
        raise RecordError("it has no label; graph.labels names the field")
    known = np.empty(0) if labels is None else labels[~np.isnan(labels)]
    if labels is None or not len(known):
        if needed:
            raise EmptyRecord("its label is blank")
    elif not np.isfinite(known).all():
        raise RecordError("its label is not finite")
    elif options.objective == "regression":
        return
    elif labels.shape[-1] > 1 and (options.objective == "clustering" or not np.isin(known, (0, 1)).all()):
        raise RecordError("several label columns need classification with 0, 1 or blanks, or else regression")
    elif (fractions := known[known != known.round()]).size:
        raise RecordError(f"its label {fractions[0]:g} is not a class; for numbers, set graph.objective to regression")
    elif options.objective == "clustering" and len(np.unique(known)) > MAX_CLUSTERS:
        raise RecordError(f"it has over {MAX_CLUSTERS} clusters")


class Labels(Settings):
    kind: Literal["single", "multi", "regression", "clustering"]
    columns: int
    outputs: int
    classes: list[int | str] = []
    mean: list[float] = []
    deviation: list[float] = []

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2

    def encode(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[items, columns] of what the head is to give, and whether each is known. A new class is not."""
        if self.kind == "single":
            codes = [word_code(one) if isinstance(one, str) else one for one in self.classes]
            matches = labels == np.array(codes)
            return matches.argmax(1)[:, None], matches.any(1)[:, None]
        known = ~np.isnan(labels)
        if self.kind == "regression":
            labels = (labels - self.mean) / self.deviation
        elif self.kind == "clustering":
            known &= labels < self.outputs
        return np.where(known, labels, 0), known

    def predictions(self, outputs: np.ndarray) -> list[Any]:
        """A JSON value for each row of [items, outputs]."""
        if self.kind == "clustering":
            return outputs.argmax(1).tolist()
        if self.binary:
            return expit(outputs[:, 1] - outputs[:, 0]).tolist()
        if self.kind == "single":
            return [self.classes[at] for at in outputs.argmax(1)]
        values = expit(outputs) if self.kind == "multi" else outputs * self.deviation + self.mean
        return (values[:, 0] if self.columns == 1 else values).tolist()

    def chosen(self, prediction: Any) -> Any:
        """The class that a prediction stands for, which with two classes is a probability."""
        return self.classes[(prediction or 0) > 0.5] if self.binary else prediction

    def targets(self, labels: np.ndarray, words: Mapping[int, str]) -> list[Any]:
        """The labels as the source gave them."""

        def shown(value: float) -> Any:
            if math.isnan(value):
                return None
            return value if self.kind == "regression" else words[int(value)] if value >= LIMIT else int(value)

        rows = [[shown(value) for value in row] for row in labels.tolist()]
        return [row[0] for row in rows] if self.columns == 1 else rows
