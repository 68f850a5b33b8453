"""Draws each sample's walks and lays them end to end in batches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytune_vlm.tasks.graph import auc_loss
from raytune_vlm.tasks.graph.cache.large import open_large
from raytune_vlm.tasks.graph.cache.rows import row_labels
from raytune_vlm.tasks.graph.fit.fitting import Fitted
from raytune_vlm.tasks.graph.graph import Graph, from_columns
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.pretraining import mask, next_tokens
from raytune_vlm.tasks.graph.tokenising.tokens import Tokeniser, Written
from raytune_vlm.tasks.graph.tokenising.vocabulary import PAD
from raytune_vlm.tasks.protocol import Arrays, Batch, Sample

NO_VECTOR, HIDDEN_VECTOR, FIRST_VECTOR = range(3)  # what `vector_at` may name


@dataclass
class Visit:
    """One walk through a sample's graph."""

    graph: Graph
    targets: Sequence[int]
    written: Written
    arrays: Arrays  # they count places from this walk's start


@dataclass
class Drawn:
    """A sample with its walks: one in training, and `graph.walks` in evaluation."""

    member: int
    visits: list[Visit]
    labels: np.ndarray  # [items, columns]
    weight: float
    rng: np.random.Generator

    @property
    def lengths(self) -> list[int]:
        return [len(visit.written.tokens) for visit in self.visits]


class Collator:
    def __init__(self, options: GraphOptions, fitted: Fitted, pooling: str, packing: bool, cache: str) -> None:
        self.options, self.fitted, self.pooling, self.packing, self.cache = options, fitted, pooling, packing, cache
        self.tokeniser = Tokeniser(options, fitted.vocabulary)
        self.labels = None if options.pretrains else fitted.labels
        self.clusters = self.labels.outputs if self.labels and self.labels.kind == "clustering" else 0
        self.scales = np.array([] if options.tokens == "flat" else fitted.scales, np.float32)

    def __call__(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        """Samples of like length share a batch, because attention pads them even when nothing else does."""
        drawn = [self.draw(member, sample, training) for member, sample in enumerate(samples)]
        groups: list[list[Drawn]] = []
        tokens = padded = longest = 0
        for one in sorted(drawn, key=lambda one: -max(one.lengths)):
            tokens, padded = tokens + sum(one.lengths), padded + longest * len(one.visits)
            if not groups or tokens > budget or padded > budget * (2 if self.packing else 1):
                groups.append([])
                tokens, longest = sum(one.lengths), max(one.lengths)
                padded = longest * len(one.visits)
            groups[-1].append(one)
        return [self._batch(group, training) for group in groups]

    def draw(self, member: int, sample: Sample, training: bool) -> Drawn:
        row, options = sample.row, self.options
        # In evaluation the seed is the graph itself, so its prediction does not depend on its place or company.
        rng = np.random.default_rng(sample.seed if training else (row["group"], row["draw"]))
        targets, relation, visits = row["targets"], row["relation"], []
        large = open_large(self.cache, row["large"]) if row["large"] else None
        if large and row["draw"]:
            targets, relation = large.negative(targets, relation, options.negative_sampling == "local", rng)
        for _ in range(1 if training else options.walks):
            graph, doubled, local = (
                large.subgraph(targets, options, rng)[:3] if large else (*from_columns(row), targets)
            )
            written = self.tokeniser(graph, doubled, rng, local if self.labels else (), relation, self.clusters)
            visits.append(Visit(graph, local, written, self._arrays(graph, written, rng)))
        labels = row_labels(row, options)
        if self.labels and not labels.size:
            labels = np.full((len(labels), self.labels.columns), np.nan)
        elif self.clusters:
            labels = _number_clusters(labels[:, 0], visits[0].arrays["read_at"])[:, None]
        return Drawn(member, visits, labels, row["weight"], rng)

    def _arrays(self, graph: Graph, written: Written, rng: np.random.Generator) -> Arrays:
        arrays, length = {"tokens": written.tokens}, len(written.tokens)
        if len(self.scales):
            arrays["vectors"], arrays["vector_at"] = self._vectors(graph, written)
        if self.options.objective == "masked":
            size = len(self.fitted.vocabulary)
            arrays["label_at"], arrays["label_ids"], hidden = mask(written, self.options, size, rng)
            if len(self.scales):
                arrays["vector_at"][hidden] = HIDDEN_VECTOR
        elif self.options.predicts_next:
            arrays["label_at"], arrays["label_ids"] = next_tokens(written)
        if self.labels:  # the head's output at `read_at` goes, times `read_share`, to the item `read_to`
            each = self.options.level == "all_nodes"
            at = written.first_places() if each else np.arange(length - 1 if self.pooling == "last" else 0, length)
            arrays["read_at"], arrays["read_to"] = at, np.arange(len(at)) * each
            arrays["read_share"] = np.full(len(at), 1 / length if self.pooling == "mean" else 1, np.float32)
            if self.clusters:
                arrays["cluster_at"] = np.tile(np.arange(length - self.clusters, length), (len(at), 1))
        return arrays

    def _vectors(self, graph: Graph, written: Written) -> tuple[np.ndarray, np.ndarray]:
        """The distinct vectors of a walk, and which one each position has."""
        width, stride = self.fitted.widths[2], len(graph.edges) + 1
        keys = (written.nodes + 1) * stride * bool(width) + (written.edges + 1) * bool(self.fitted.widths[3])
        distinct, at = np.unique(keys, return_inverse=True)
        nodes, edges = np.divmod(distinct, stride)
        vectors = np.zeros((len(distinct), len(self.scales) + 1), np.float32)
        vectors[nodes > 0, :width] = graph.node_floats[nodes[nodes > 0] - 1]
        if graph.edge_floats.size:
            vectors[edges > 0, width:-1] = graph.edge_floats[edges[edges > 0] - 1]
        vectors[:, :-1] /= self.scales
        vectors[:, -1] = 1  # normalising would otherwise lose a vector's size, which is all that one column has
        return vectors, np.where(keys > 0, at + FIRST_VECTOR, NO_VECTOR)

    def _batch(self, group: list[Drawn], training: bool) -> Batch:
        lengths = np.array([length for one in group for length in one.lengths])
        spans = lengths if self.packing else np.full(len(lengths), lengths.max())
        starts = spans.cumsum() - spans
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        items = vectors = 0
        for member, one in enumerate(group):
            for walk in (visit.arrays for visit in one.visits):
                at = len(parts["tokens"])
                for name, array in walk.items():
                    if name in ("label_at", "read_at", "cluster_at"):
                        array = array + starts[at]
                    elif name == "read_to":
                        array = array + items
                    elif name == "read_share":
                        array = array / len(one.visits)
                    elif name == "vector_at":
                        array = np.where(array >= FIRST_VECTOR, array + vectors, array)
                    if name in ("tokens", "vector_at") and not self.packing:
                        array = np.pad(array, [(0, spans[at] - len(array))] + [(0, 0)] * (array.ndim - 1))
                    parts[name].append(array)
                if "label_at" in walk:
                    parts["label_of"].append(np.full(len(walk["label_at"]), member))
                vectors += len(walk.get("vectors", ()))
            items += len(one.labels)
        arrays = {name: np.concatenate(found) for name, found in parts.items()}
        arrays["lengths"], arrays["spans"] = lengths, spans
        weights = {"tokens": float((arrays["label_ids"] != PAD).sum())} if "label_ids" in arrays else {}
        if self.labels:
            arrays |= self._targets(group, training)
            if self.options.loss == "auc" and not training:
                weights |= auc_loss.moment_weights(arrays["targets"], arrays["weights"])
            else:
                weights["labels"] = float(arrays["weights"].sum(dtype=np.float64))
        info = {"items": [len(one.labels) for one in group]}
        return Batch(arrays, weights, [one.member for one in group], int(lengths.sum()), info=info)

    def _targets(self, group: list[Drawn], training: bool) -> Arrays:
        assert self.labels
        targets, known = self.labels.encode(np.concatenate([one.labels for one in group]))
        weights = known * np.repeat([one.weight for one in group], [len(one.labels) for one in group])[:, None]
        arrays = {"targets": targets.astype(np.float32), "weights": weights.astype(np.float32)}
        if self.options.loss == "auc" and training:
            classes = np.where(known, targets, np.nan)
            arrays |= auc_loss.draw_pairs(classes, arrays["weights"], self.options.negatives, group[0].rng)
        return arrays


def _number_clusters(labels: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A cluster's name means nothing, so they are numbered in the order that the walk meets them."""
    met = dict.fromkeys(labels[places.argsort()][~np.isnan(labels[places.argsort()])].tolist())
    numbers = {label: at for at, label in enumerate(met)}
    return np.array([numbers.get(label, np.nan) for label in labels.tolist()])
