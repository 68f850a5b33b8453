"""Data sets that are parsed whole: their stored form, and the units that refer into it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytune_vlm.data.tables import UNIT_RECORDS, Unit
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import fingerprint, suggest
from raytune_vlm.tasks.graph.cache.large import node_name, open_large
from raytune_vlm.tasks.graph.cache.store import Stored, open_stored
from raytune_vlm.tasks.graph.graph import MISSING, PARTS, Example, make_graph
from raytune_vlm.tasks.graph.readers.splits import SPLITS, at_random, split_name
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.protocol import Arrays

WHOLE = "all"  # the split that a source without `split` reads
Records = Iterator[tuple[int, Example | RecordError]]
Names = Callable[[], Sequence[str]]


@dataclass(frozen=True)
class LazyUnit(Unit):
    """Its records are made by a function, where the unit is read."""

    records: Callable[[], Records] = field(kw_only=True)
    label_names: Names = field(default=tuple, kw_only=True)  # apart from the rows, since a name changes no result

    def read(self) -> Records:
        return self.records()


def with_splits(count: int, given: Mapping[str, np.ndarray], options: GraphOptions) -> Arrays:
    """`targets.<split>`: [targets, 1] of graphs or of nodes, as given or else drawn."""
    sides = at_random(count, options)
    splits = given or {name: np.flatnonzero(sides == side) for side, name in enumerate(SPLITS)}
    for name, members in splits.items():
        if len(members) and not 0 <= members.min() <= members.max() < count:
            raise UserError(f"the split '{name}' has numbers outside 0 to {count - 1}")
    return {f"targets.{name}": members.reshape(-1, 1) for name, members in {**splits, WHOLE: np.arange(count)}.items()}


@dataclass(frozen=True)
class Part:
    """One split of a stored set.

    Beside `targets.<split>` may be `weights.<split>`, and for links `labels.`, `relations.` and `queries.<split>`.
    Without labels the pairs are all edges, and negatives are drawn for them.
    """

    cache: str
    key: str
    split: str
    options: GraphOptions
    labelled: bool

    def read(self, start: int, stop: int) -> Records:
        stored = open_stored(self.cache, self.key)
        for at, targets in enumerate(stored.arrays[f"targets.{self.split}"][start:stop].tolist(), start):
            if len(targets) == 2:
                yield from ((at + 1, example) for example in self._pairs(stored, at, targets))
            elif "offsets" in stored.arrays:  # a node of one large graph
                labels = stored.arrays["labels"][targets[0]] if "labels" in stored.arrays else None
                yield targets[0] + 1, self._target(stored, at, targets, labels)
            else:
                try:
                    yield targets[0] + 1, self._graph(stored, targets[0])
                except RecordError as error:
                    yield targets[0] + 1, error

    def _graph(self, stored: Stored, at: int) -> Example:
        arrays, about = stored.arrays, stored.about
        nodes, edges = (slice(*arrays[f"{kind}_starts"][at : at + 2]) for kind in ("node", "edge"))
        parts = {name: arrays[name][nodes if name.startswith("node") else edges] for name in PARTS if name in arrays}
        graph = make_graph(nodes.stop - nodes.start, arrays["edges"][edges], about["directed"], about["once"], **parts)
        labels = arrays["labels"][nodes if self.options.level == "all_nodes" else at] if "labels" in arrays else None
        molecule, notes = about.get("molecules", False), about.get("notes", ())
        return Example(graph, labels=labels, id=str(at), molecule=molecule, notes=notes)

    def _target(self, stored: Stored, at: int, targets: list[int], labels: np.ndarray | None) -> Example:
        names = [node_name(stored.arrays, node) for node in targets]
        words = {int(c): stored.words[c] for c in ([] if labels is None else labels.tolist()) if c in stored.words}
        name, notes = " ".join(names), stored.about.get("notes", ())
        weights = stored.arrays.get(f"weights.{self.split}")
        weight = 1.0 if weights is None else float(weights[at])
        return Example(None, self.key, labels, targets, weight=weight, id=name, words=words, notes=notes)

    def _pairs(self, stored: Stored, at: int, pair: list[int]) -> Iterator[Example]:
        keys = {name: f"{name}.{self.split}" for name in ("labels", "relations", "queries")}
        own = {name: stored.arrays[key][at] for name, key in keys.items() if key in stored.arrays}
        is_edge = self.labelled or self.split in SPLITS
        example = self._target(stored, at, pair, own.get("labels", np.ones(1) if is_edge else None))
        example.relation, example.query = int(own.get("relations", MISSING)), int(own.get("queries", -1))
        draws = self.options.negatives if self.labelled and "labels" not in own else 0
        if draws and self.options.objective != "classification":
            raise UserError(f"the pairs of '{self.split}' have no labels, which {self.options.objective} needs")
        example.negatives = draws * (self.split == "train")
        yield example
        rng = np.random.default_rng([self.options.split_seed, *pair])
        for _ in range(draws - example.negatives):
            local = self.options.negative_sampling == "local"
            other = open_large(self.cache, self.key).negative(pair, MISSING, local, rng, evaluating=True)[0]
            yield self._target(stored, at, other, np.zeros(1))


def stored_units(
    source: GraphSource, options: GraphOptions, cache: str, key: str, labelled: bool, names: Names
) -> Iterator[Unit]:
    stored, split = open_stored(cache, key), split_name(source.split or WHOLE)
    known = [name.removeprefix("targets.") for name in stored.arrays if name.startswith("targets.")]
    if split not in known:
        problem = f"has no split '{source.split}'" if source.split else "needs a `split`"
        raise UserError(f"{source.path} {problem}; {suggest(split, known)}")
    if labelled and split not in (*SPLITS, WHOLE):
        raise UserError(f"only train, validation and test are kept apart, so the split '{split}' can only be predicted")
    part = Part(cache, key, split, options, labelled)
    for start in range(0, total := len(stored.arrays[f"targets.{split}"]), UNIT_RECORDS):
        read = functools.partial(part.read, start, start + UNIT_RECORDS)
        count = min(total - start, UNIT_RECORDS)
        yield LazyUnit(source.path, start + 1, key, records=read, label_names=names, count=count)
    for name, lines in stored.about.get("rejects", {}).items():
        owner = split_name(name.rpartition(".")[0])  # a split's own table; the graph's count against training
        if split == owner or (owner not in known and split in ("train", WHOLE)):
            rows = [(line, RecordError(reason)) for line, reason in lines]
            yield Unit(f"{source.path}/{name}", 1, fingerprint(key, name), rows=rows)
