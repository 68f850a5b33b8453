"""OGB's heterogeneous layouts, text and binary, as one graph whose nodes and edges have their type as a category."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm.errors import UserError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.graph.cache.large import check_size
from raytune_vlm.tasks.graph.graph import MISSING, as_number, category
from raytune_vlm.tasks.graph.readers import ogb_plain
from raytune_vlm.tasks.graph.readers.folders import read_cells, refuse_large, trimmed
from raytune_vlm.tasks.graph.readers.ogb_files import Folder, integers, read_npz
from raytune_vlm.tasks.graph.readers.ogb_plain import Raw, as_table
from raytune_vlm.tasks.protocol import Arrays

_JOIN = "___"  # an edge's type is named head___relation___tail
_RELATION = "edge_reltype"


@dataclass
class _Typed:
    """Everything by the name of a type, as the files have it."""

    counts: dict[str, int]
    edges: Arrays = field(default_factory=dict)  # [edges, 2], numbered within the types of their ends
    attributes: dict[str, Arrays] = field(default_factory=lambda: defaultdict(dict))  # by their own name first
    labels: Arrays = field(default_factory=dict)


def _by_heading(file: str) -> dict[str, float]:
    """A table with the types as its header, and one row of numbers or of True and False."""
    cells = trimmed(read_cells(file, text=True))
    found = {str(name).strip(): as_number(value) for name, value in zip(*cells, strict=True)} if len(cells) == 2 else {}
    if not found or not all(value is not None and value >= 0 and value.is_integer() for value in found.values()):
        raise UserError(f"{file} must name the types of node on one line, and give a count or a flag on a second")
    if len({name.lower() for name in found}) < cells.shape[1]:
        raise UserError(f"{file} names a type twice")
    return {name: value or 0 for name, value in found.items()}


def flagged(folder: Folder, name: str) -> list[str]:
    """The types that a file such as nodetype-has-label.csv.gz marks True."""
    return [kind for kind, value in _by_heading(folder.need(name)).items() if value]


def _known(name: str, types: Collection[str], what: str) -> str:
    if name not in types:
        raise UserError(f"{what}: the graph has no type '{name}'; {suggest(name, types)}")
    return name


def of_type(numbers: np.ndarray, names: Any, types: Mapping[str, range], what: str) -> np.ndarray:
    """Numbers within a type as the graph's nodes. `names` is one type for all of the rows, or one for each."""
    distinct, at = np.unique(np.asarray(names, str), return_inverse=True)
    spans = [types[_known(name, types, what)] for name in distinct.tolist()]
    at = at.reshape(-1, *[1] * (numbers.ndim - 1))
    starts, counts = np.array([(span.start, len(span)) for span in spans], np.int64).reshape(-1, 2).T
    if (wrong := (numbers < 0) | (numbers >= counts[at])).any():
        own = np.broadcast_to(at, numbers.shape)[wrong][0]
        raise UserError(f"{what} names node {numbers[wrong][0]} of '{distinct[own]}', which has {counts[own]} from 0")
    return numbers + starts[at]


def read_text(folder: Folder, labelled: str | None) -> Raw:
    typed = _Typed({name: int(count) for name, count in _by_heading(folder.need("raw/num-node-dict.csv")).items()})
    for triplet in trimmed(read_cells(folder.need("raw/triplet-type-list.csv"), text=True)):
        inside = f"raw/relations/{(name := _JOIN.join(part.strip() for part in triplet))}"
        typed.edges[name] = edges = ogb_plain.text_numbers(folder, f"{inside}/edge", 2)
        if ogb_plain.text_numbers(folder, f"{inside}/num-edge-list", 1).ravel().tolist() != [len(edges)]:
            raise UserError(f"{folder.path}: in {inside}, num-edge-list and edge do not agree")
        for attribute, table in ogb_plain.text_attributes(folder, inside, "edge", len(edges)).items():
            typed.attributes[attribute][name] = table
    if unlisted := {*folder.names("raw/relations", "([^/]+)/")} - {name.lower() for name in typed.edges}:
        raise UserError(
            f"{folder.path}: raw/triplet-type-list does not list the edges in raw/relations/{min(unlisted)}"
        )
    for name, count in typed.counts.items():
        for attribute, table in ogb_plain.text_attributes(folder, f"raw/node-feat/{name}", "node", count).items():
            typed.attributes[attribute][name] = table
    if labelled == "node" and folder.find(flags := "raw/nodetype-has-label.csv"):
        for name in flagged(folder, flags):
            count = typed.counts[_known(name, typed.counts, folder.need(flags))]
            typed.labels[name] = ogb_plain.text_labels(
                folder.need(f"raw/node-label/{name}/node-label.csv"), count, "node"
            )
    return _merge(typed, folder.path)


def read_binary(folder: Folder, labelled: str | None) -> Raw:
    def numbers(name: str, *shape: int | None) -> Arrays:
        file = folder.need(f"raw/{name}.npz")
        return {kind: integers(array, f"{file}: '{kind}'", *shape) for kind, array in read_npz(file).items()}

    def tables(file: str, kind: str) -> Arrays:
        given, known = read_npz(file), counts[kind]
        return {n: as_table(array, f"{file}: '{n}'", known[_known(n, known, file)], kind) for n, array in given.items()}

    counts = {kind: {n: int(one[0]) for n, one in numbers(f"num_{kind}s_dict", 1).items()} for kind in ("node", "edge")}
    typed = _Typed(counts["node"], {name: ends.T for name, ends in numbers("edge_index_dict", 2, None).items()})
    if counts["edge"] != {name: len(edges) for name, edges in typed.edges.items()}:
        raise UserError(f"{folder.path}: num_edges_dict and edge_index_dict do not agree")
    for name in folder.names("raw", r"((?:node|edge)_[^/]*)\.npz"):
        if name != "edge_index_dict":
            own = _RELATION if name == f"{_RELATION}_dict" else name
            typed.attributes[own] = tables(folder.need(f"raw/{name}.npz"), name[:4])
    if labelled == "node" and (file := folder.find("raw/node-label.npz")):
        typed.labels = {name: table.astype(float) for name, table in tables(file, "node").items()}
    return _merge(typed, folder.path)


def _spans(counts: Mapping[str, int]) -> dict[str, range]:
    """In alphabetical order, so that both layouts of a set give the same graph."""
    ends = np.cumsum([counts[name] for name in sorted(counts)]).tolist()
    return {name: range(end - counts[name], end) for name, end in zip(sorted(counts), ends, strict=True)}


def _spread(tables: Arrays, spans: Mapping[str, range], blank: Any, what: str) -> np.ndarray:
    """A row for every node or edge, which is `blank` in the types that have no table."""
    shape = sum(map(len, spans.values())), next(iter(tables.values())).shape[1]
    refuse_large(f"{what}, with a row for every type,", shape[0] * shape[1] * blank.itemsize)
    whole = np.full(shape, blank)
    for name, table in tables.items():
        whole[spans[name].start : spans[name].stop] = table
    return whole


def _columns(typed: _Typed, kind: str, spans: Mapping[str, range], words: dict[int, str]) -> Iterator[np.ndarray]:
    """The relation's number, the type, and the rest. Types share an attribute's columns if their tables are alike."""
    own = {name: typed.attributes[name] for name in ogb_plain.in_order(typed.attributes) if name.startswith(kind)}
    if relations := own.pop(_RELATION, None):
        for name in (name for name, span in spans.items() if span):
            if name not in relations or (relations[name].dtype, relations[name].shape[1]) != (np.int64, 1):
                raise UserError(f"{_RELATION} must give every edge one whole number, and does not for '{name}'")
        yield _spread(relations, spans, np.int64(MISSING), _RELATION)
    codes = np.array([category(name, words) for name in spans], np.int64)
    yield codes.repeat([len(span) for span in spans.values()])[:, None]
    for attribute, tables in own.items():
        alike: dict[tuple[bool, int], Arrays] = defaultdict(dict)
        for name in sorted(name for name in tables if spans[name]):
            alike[tables[name].dtype == np.int64, tables[name].shape[1]][name] = tables[name]
        for (categorical, _), some in alike.items():
            yield _spread(some, spans, np.int64(MISSING) if categorical else np.float32(0), attribute)


def _merge(typed: _Typed, path: str) -> Raw:
    if min(typed.counts.values(), default=-1) < 0:
        raise UserError(f"{path} must count the nodes of each type, from 0 up")
    check_size(count := sum(typed.counts.values()), path)
    nodes, links = _spans(typed.counts), _spans({name: len(edges) for name, edges in typed.edges.items()})
    edges = np.empty((sum(map(len, links.values())), 2), np.int64)
    for name, span in links.items():
        if len(parts := name.split(_JOIN)) != 3:
            raise UserError(f"{path}: '{name}' is not a type of edge, which is a head, a relation and a tail")
        for end, kind in enumerate(parts[::2]):
            edges[span.start : span.stop, end] = of_type(typed.edges[name][:, end], kind, nodes, f"{path}: '{name}'")
    if len(typed.labels) > 1:
        raise UserError(f"{path}: {' and '.join(typed.labels)} have labels, but a model learns those of one type")
    labels = _spread(typed.labels, nodes, np.float64(np.nan), "node-label") if typed.labels else None
    words: dict[int, str] = {}
    tables = ((kind, t) for kind, own in (("node", nodes), ("edge", links)) for t in _columns(typed, kind, own, words))
    sizes, has_relations = np.array([[count], [len(edges)]]), bool(typed.attributes.get(_RELATION))
    return Raw(sizes[0], sizes[1], edges, ogb_plain.joined(tables), labels, has_relations, types=nodes, words=words)
