"""One graph as a list of edges and a list of nodes: Cora's two files, or tables with headers."""

import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data import tables
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.tasks.graph.cache.large import index_graph, pack_names, pair_keys
from raytune_vlm.tasks.graph.cache.store import Stored
from raytune_vlm.tasks.graph.graph import Graph, as_number, make_graph
from raytune_vlm.tasks.graph.readers.fields import Item, Reader, as_spelt, named, node_key
from raytune_vlm.tasks.graph.readers.folders import Files, one_file, read_cells, trimmed
from raytune_vlm.tasks.graph.readers.sets import with_splits
from raytune_vlm.tasks.graph.readers.splits import SPELLINGS, SPLITS, at_random, split_name
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.protocol import Arrays

_TABLE = r"\.(csv|tsv|jsonl|parquet)$"
_ENDS = ("source", "target")


def files_for(source: GraphSource) -> str:
    """A split of another name is a file of that name."""
    own = "".join(character if character.isalnum() else "." for character in split_name(source.split or "train"))
    own = "train" if own in SPLITS else own
    return rf"\.(content|cites)$|(^|/)(nodes|edges|{'|'.join([*SPLITS, *SPELLINGS, own])}){_TABLE}"


class _Table(Sequence[Item]):
    """Rows kept by column, with equal texts held once, since a dict for each row takes several times as much."""

    _ABSENT = object()

    def __init__(self) -> None:
        self._columns: dict[str, list[Any]] = {}
        self._count = 0

    def append(self, item: Item, texts: dict[str, str]) -> None:
        for name in item:
            if name not in self._columns:
                self._columns[name] = [self._ABSENT] * self._count
        for name, column in self._columns.items():
            value = item.get(name, self._ABSENT)
            column.append(texts.setdefault(value, value) if isinstance(value, str) else value)
        self._count += 1

    def without(self, names: Sequence[str]) -> "_Table":
        rest = _Table()
        rest._columns, rest._count = {k: v for k, v in self._columns.items() if k not in names}, self._count
        return rest

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: Any) -> Any:
        at = range(self._count)[at]
        return {name: column[at] for name, column in self._columns.items() if column[at] is not self._ABSENT}


class _Lists:
    def __init__(self, source: GraphSource, options: GraphOptions) -> None:
        self.reader, self.options = Reader(source, options, labelled=False), options
        self.places: dict[str, int] = {}
        self.ends = [name for end in _ENDS for name in self.reader.spellings(end)]
        self.given: dict[str, tuple[np.ndarray, _Table]] = {}  # each split's nodes or pairs, and their rows
        # Only where `fields` names it: in a list of edges, a column of weights is as likely to be an attribute.
        self.weighed = [*self.reader.spellings("weight")] if "weight" in source.fields else []
        self.weights: dict[tuple[int, ...], float] = {}  # by node or pair
        self.lines: dict[str, array[int]] = {}  # of each table's usable rows
        self.rejects: dict[str, list[tuple[int, str]]] = {}

    def _rows(self, file: str, needed: Sequence[str]) -> Iterator[tuple[int, Any]]:
        if file.lower().endswith(".cites"):  # the cited paper comes first
            cells = trimmed(read_cells(file, keep_blank=True, text=True))
            if cells.shape[1] != 2:
                raise UserError(f"{file} must have two ids on each line")
            names = [self.reader.spellings(end)[0] for end in _ENDS]
            return ((at, dict(zip(names, row[::-1], strict=True))) for at, row in enumerate(cells, 1) if any(row))
        units = tables.units(file, [self.reader.spellings(name) for name in needed])
        return (row for unit in units for row in unit.read())

    def listed(self, file: str, needed: Sequence[str], adding: bool) -> tuple[np.ndarray, _Table]:
        """[rows, needed] of the nodes that each usable row names, and those rows."""
        places, items, texts = array("q"), _Table(), dict[str, str]()
        self.lines[file] = array("q")
        for line, record in self._rows(file, needed):
            try:
                if isinstance(record, RecordError):
                    raise record
                item = named(record)
                keys = [node_key(self.reader.need(item, name)) for name in needed]
                if not adding and (unknown := [key for key in keys if key not in self.places]):
                    raise RecordError(f"it names the node '{unknown[0]}', which is not among the nodes")
            except RecordError as error:
                self.rejects.setdefault(storage.name(file), []).append((line, str(error)))
                continue
            places.extend(own := [self.places.setdefault(key, len(self.places)) for key in keys])
            if self.weighed and (weight := self.reader.get(item, "weight")) is not None:
                self.weights[tuple(own)] = np.nan if (found := as_number(weight)) is None else found
            items.append(item, texts)
            self.lines[file].append(line)
        return np.array(places, np.int64).reshape(-1, len(needed)), items

    def describe(self, kind: str, file: str, items: Sequence[Item], taken: Sequence[str]) -> Arrays:
        """The attributes of a table's nodes or edges. One that cannot be left out is named where it is at fault."""
        try:
            parts = self.reader.attributes(kind, items, [*taken, *self.weighed, *self.reader.spellings("split")])
        except RecordError as error:
            for line, item in zip(self.lines[file], items, strict=True):
                try:
                    self.reader.attributes(kind, [item], ())
                except RecordError as own:
                    raise UserError(f"{file}, line {line}: {own}") from None
            raise UserError(f"{file}: {error}") from None
        if (blank := np.flatnonzero(~np.isfinite(parts[f"{kind}_floats"]).all(1))).size:
            named_floats = ", ".join(getattr(self.options, f"{kind}_floats"))
            raise UserError(f"{file}, line {self.lines[file][blank[0]]}: it lacks a number for {named_floats:.100}")
        return parts

    def splits_in(self, file: str, places: np.ndarray, items: Sequence[Item]) -> None:
        """Take the splits from a table's `split` column, if it has one. A row with a blank is in none."""
        names = [
            "" if (name := self.reader.get(item, "split")) is None else sys.intern(split_name(name)) for item in items
        ]
        for name in sorted(set(names) - {""}):
            self.add_split(name, file, places[np.array(names, object) == name], _Table())

    def add_split(self, name: str, file: str, places: np.ndarray, items: _Table) -> None:
        if name in self.given:
            raise UserError(f"{file}: another table also lists the split '{name}'")
        self.given[name] = places, items

    def nodes(self, file: str) -> tuple[Arrays, np.ndarray | None]:
        """Their attributes and labels."""
        options, by_node = self.options, self.options.level == "node"
        if file.lower().endswith(".content"):  # an id, the features, and the class
            if options.node_attributes or options.node_floats or (by_node and options.labels):
                raise UserError(f"{file} has no header for graph.labels, node_attributes or node_floats to name")
            cells = read_cells(file, text=True)
            self.places = {node_key(name): at for at, name in enumerate(cells[:, 0])} if cells.size else {}
            try:
                parts = {"node_floats": cells[:, 1:-1].astype(np.float32)}
            except ValueError as error:
                raise UserError(f"{file}: between a line's id and its class there must be numbers; {error}") from None
            count, labels = len(cells), np.array([[self.reader.label(row[-1])] for row in cells]) if by_node else None
        else:
            places, items = self.listed(file, ["id"], adding=True)
            hidden = self.reader.label_names({key for item in items for key in item}) if by_node else []
            parts = self.describe("node", file, items, [*self.reader.spellings("id"), *hidden])
            self.splits_in(file, places, items if by_node else [])
            count, labels = len(items), self.reader.labels(items) if by_node and items else None
        if len(self.places) < count:
            raise UserError(f"{file}: two nodes have the same id")
        return parts, labels

    def edges(self, file: str, adding: bool) -> tuple[np.ndarray, Arrays]:
        edges, items = self.listed(file, _ENDS, adding)
        if self.options.level == "edge":
            keys = {key for item in items for key in item} - {*self.ends}
            if found := keys & {*self.reader.label_names(keys)}:
                raise UserError(
                    f"{file}: its rows are all edges; list pairs with a '{min(found)}' in train.csv and so on"
                )
            self.splits_in(file, edges, items)
        return edges, self.describe("edge", file, items, self.ends)


def parse(files: Files, source: GraphSource, options: GraphOptions) -> Stored:
    if options.level not in ("node", "edge"):
        raise UserError("graph.level: an edge list is one large graph, so the level is node or edge")
    if options.frequency_weights:
        raise UserError("graph.frequency_weights needs an OGB set with relations")
    node_file = one_file(files, rf"\.content$|(^|/)nodes{_TABLE}")
    if not (edge_file := one_file(files, rf"\.cites$|(^|/)edges{_TABLE}")):
        raise UserError(f"{source.path} has no list of edges: NAME.cites, or edges.csv, .tsv, .jsonl or .parquet")
    lists = _Lists(source, options)
    parts, labels = lists.nodes(node_file) if node_file else ({}, None)
    edges, edge_parts = lists.edges(edge_file, adding=not node_file)
    if not len(edges):
        line, reason = next(iter(lists.rejects.get(storage.name(edge_file), ())), (0, ""))
        raise UserError(f"{edge_file} lists no edges" + f" that can be used; line {line}: {reason}" * bool(line))
    graph = make_graph(len(lists.places), edges, source.directed is not False, False, **parts, **edge_parts)
    for file in (file for file in files.values() if file not in (node_file, edge_file)):
        listed = lists.listed(file, ["id"] if options.level == "node" else _ENDS, adding=False)
        lists.add_split(split_name(storage.name(file).rpartition(".")[0]), file, *listed)
    members = {name: places for name, (places, _) in lists.given.items()}
    keys = {name: pair_keys(members[name], len(graph)) for name in SPLITS if name in members}
    for name in SPLITS[1:] if "train" in keys else ():
        if name in keys and np.isin(keys[name], keys["train"]).any():
            raise UserError(f"{source.path}: some of the split '{name}' is also in 'train'")
    if options.level == "node":
        drawn = {} if members.keys() & {*SPLITS} else with_splits(len(graph), {}, options)
        arrays = index_graph(graph, options) | drawn | with_splits(len(graph), members, options)
        arrays |= {} if labels is None else {"labels": labels}
    else:
        arrays = _links(graph, members, options) | _pair_labels(lists)
    arrays |= _weights(lists, arrays) if lists.weighed else {}
    names = as_spelt(lists.reader.columns, options.labels)
    about = {"rejects": lists.rejects, "notes": lists.reader.notes, "labels": names}
    return Stored(arrays | pack_names(lists.places), lists.reader.words, about)


def _weights(lists: _Lists, arrays: Arrays) -> Arrays:
    """For the targets of each split. One that no table gives a weight has 1."""
    width, kind = (1, "node") if lists.options.level == "node" else (2, "pair")
    if not any(len(key) == width for key in lists.weights):
        raise RecordError(f"no table gives a {kind} a '{lists.weighed[0]}', which `fields` names as the weight")
    return {
        name.replace("targets.", "weights.", 1): np.array([lists.weights.get(tuple(row), 1.0) for row in rows.tolist()])
        for name, rows in arrays.items()
        if name.startswith("targets.")
    }


def _pair_labels(lists: _Lists) -> Arrays:
    """Without labels a split's pairs count as edges, so a column that might be their label is not passed over."""
    arrays = {}
    for name, (_, items) in lists.given.items():
        rest = items.without(lists.ends + lists.weighed)
        if rest and (labels := lists.reader.labels(rest)) is not None:
            arrays[f"labels.{name}"] = labels
        elif name in SPLITS and not lists.options.pretrains and (any(rest) or lists.options.labels):
            raise RecordError(f"the pairs of '{name}' need a label that graph.labels names, or no other column at all")
    return arrays


def _links(graph: Graph, given: Mapping[str, np.ndarray], options: GraphOptions) -> Arrays:
    """Whatever joins a pair of validation or test is taken out of the graph, in both directions."""
    keys, firsts = np.unique(pair_keys(graph.edges, len(graph)), return_index=True)
    pairs, splits = graph.edges[firsts[keys // len(graph) != keys % len(graph)]], dict(given)
    if not given.keys() & {*SPLITS}:
        sides = at_random(len(pairs), options)
        splits |= {name: pairs[sides == side] for side, name in enumerate(SPLITS)}
    held = np.concatenate([pairs[:0], *(splits[name] for name in SPLITS[1:] if name in splits)])
    graph = graph.with_edges(~np.isin(pair_keys(graph.edges, len(graph)), pair_keys(held, len(graph))))
    splits.setdefault("train", pairs[~np.isin(pair_keys(pairs, len(graph)), pair_keys(held, len(graph)))])
    arrays = index_graph(graph, options, [held])
    arrays["linked"] = np.union1d(arrays["linked"], pair_keys(splits["train"], len(graph)))
    return arrays | {f"targets.{name}": found for name, found in splits.items()}
