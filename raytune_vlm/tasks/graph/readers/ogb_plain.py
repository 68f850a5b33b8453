"""OGB's two layouts for graphs without types, text and binary, and the form that every layout is read into."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.readers.folders import read_cells, read_rows, trimmed, whole
from raytune_vlm.tasks.graph.readers.ogb_files import Folder, integers, read_npz
from raytune_vlm.tasks.protocol import Arrays


@dataclass
class Raw:
    """What is under raw/. The graphs' nodes and edges lie end to end."""

    nodes: np.ndarray  # [graphs] how many each has
    sizes: np.ndarray  # [graphs] its edges
    edges: np.ndarray  # [edges, 2], numbered within their graph
    attributes: Arrays  # as a Graph's
    labels: np.ndarray | None
    has_relations: bool  # the edges' first column is then `edge_reltype`
    once: bool = False  # an undirected edge is listed once, and not in both directions
    types: Mapping[str, range] = field(default_factory=dict)  # each one's nodes
    words: dict[int, str] = field(default_factory=dict)


def in_order(names: Iterable[str]) -> list[str]:
    """The relation comes first, then the features, then the rest by name."""
    return sorted(names, key=lambda name: ("reltype" not in name, name[5:] not in ("feat", "feat_dict"), name))


def as_table(array: np.ndarray, what: str, count: int, of: str) -> np.ndarray:
    """[count, columns] of a binary array: int64 for categories, or else floats."""
    if len(array) != count:
        raise UserError(f"{what} has {len(array)} rows, but there are {count} {of}s")
    table = array.reshape(count, math.prod(array.shape[1:]))
    return table if table.dtype.kind == "f" else whole(table.astype(np.int64, copy=False), what)


def part_of(kind: str, table: np.ndarray) -> str:
    return f"{kind}_{'values' if table.dtype == np.int64 else 'floats'}"


def joined(tables: Iterable[tuple[str, np.ndarray]]) -> Arrays:
    """Tables of nodes and of edges as a Graph's attributes."""
    parts: dict[str, list[np.ndarray]] = {}
    for kind, table in tables:
        parts.setdefault(part_of(kind, table), []).append(table)
    return {name: np.hstack(found) for name, found in parts.items()}


def text_labels(file: str, count: int, of: str) -> np.ndarray:
    return trimmed(read_rows(file, count, f"{of}s", keep_blank=True)).astype(float)


def text_numbers(folder: Folder, name: str, columns: int) -> np.ndarray:
    file = folder.need(f"{name}.csv")
    return whole(read_cells(file), file, columns)


def text_attributes(folder: Folder, inside: str, kind: str, count: int) -> Arrays:
    """By name. A file of whole numbers is categorical."""
    names = in_order(folder.names(inside, rf"({kind}-feat|{kind}_[^/]*)\.csv"))
    files = {name: folder.need(f"{inside}/{name}.csv") for name in names}
    return {name: read_rows(file, count, f"{kind}s") for name, file in files.items() if count}


def _counts(folder: Folder, nodes: np.ndarray, sizes: np.ndarray, edges: np.ndarray) -> dict[str, int]:
    if len(nodes) != len(sizes) or sizes.sum() != len(edges) or min(nodes.min(initial=0), sizes.min(initial=0)) < 0:
        raise UserError(f"{folder.path}: num-node-list, num-edge-list and edge do not agree")
    return {"graph": len(nodes), "node": int(nodes.sum()), "edge": len(edges)}


def read_text(folder: Folder, labelled: str | None) -> Raw:
    """`labelled` is what has labels: `graph`, `node`, or nothing."""
    edges = text_numbers(folder, "raw/edge", 2)
    nodes, sizes = (text_numbers(folder, f"raw/num-{kind}-list", 1)[:, 0] for kind in ("node", "edge"))
    counts = _counts(folder, nodes, sizes, edges)
    tables = (
        (kind, table)
        for kind in ("node", "edge")
        for table in text_attributes(folder, "raw", kind, counts[kind]).values()
    )
    labels = None
    if labelled and (file := folder.find(f"raw/{labelled}-label.csv")):
        labels = text_labels(file, counts[labelled], labelled)
    return Raw(nodes, sizes, edges, joined(tables), labels, bool(folder.find("raw/edge_reltype.csv")), once=True)


def read_binary(folder: Folder, labelled: str | None) -> Raw:
    arrays = read_npz(file := folder.need("raw/data.npz"))

    def take(name: str, *shape: int | None) -> np.ndarray:
        if name not in arrays:
            raise UserError(f"{file} lacks '{name}'")
        return integers(arrays.pop(name), f"{file}: '{name}'", *shape)

    edges, nodes, sizes = take("edge_index", 2, None).T, take("num_nodes_list", None), take("num_edges_list", None)
    counts = _counts(folder, nodes, sizes, edges)
    names = in_order(name for name in arrays if name.startswith(("node_", "edge_")))
    folder.left_out += [f"'{name}' of raw/data.npz" for name in arrays if name not in names]
    tables = {name: as_table(arrays.pop(name), f"{file}: '{name}'", counts[name[:4]], name[:4]) for name in names}
    has_relations = "edge_reltype" in tables and tables["edge_reltype"].dtype == np.int64
    labels = None
    if labelled and (label_file := folder.find(f"raw/{labelled}-label.npz")):
        if list(given := read_npz(label_file)) != [name := f"{labelled}_label"]:
            raise UserError(f"{label_file} must hold one array, '{name}'")
        labels = as_table(given[name], label_file, counts[labelled], labelled).astype(float)
    return Raw(nodes, sizes, edges, joined((name[:4], table) for name, table in tables.items()), labels, has_relations)
