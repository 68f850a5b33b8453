"""The Open Graph Benchmark's folders, as they are downloaded or as its DatasetSaver writes them."""

import csv
import gzip
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.graph.cache.large import check_size, index_graph, pack_types
from raytune_vlm.tasks.graph.cache.store import Stored
from raytune_vlm.tasks.graph.graph import Graph, make_graph
from raytune_vlm.tasks.graph.readers import ogb_links, ogb_plain, ogb_typed
from raytune_vlm.tasks.graph.readers.folders import Files, opened, read_cells, whole
from raytune_vlm.tasks.graph.readers.molecules import ATOM_SIZES, BOND_SIZES
from raytune_vlm.tasks.graph.readers.ogb_files import Folder, integers, read_pickled
from raytune_vlm.tasks.graph.readers.ogb_plain import Raw
from raytune_vlm.tasks.graph.readers.sets import with_splits
from raytune_vlm.tasks.graph.readers.splits import split_name
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.protocol import Arrays

_TABLE, _SPLITS = r"\.csv(\.gz)?", ("train", "valid", "test")
_RAW = rf"raw/([^/]+\.npz|((relations|node-feat|node-label)/[^/]+/)?[^/]+{_TABLE})"
_SPLIT = rf"split/[^/]+/(split_dict\.pt|nodetype-has-split{_TABLE}|([^/]+/)?({'|'.join(_SPLITS)})({_TABLE}|\.pt))"
FILES = rf"(^|/)({_RAW}|{_SPLIT})$"
_LAYOUTS = {  # by the file that marks each
    "raw/edge.csv": ogb_plain.read_text,
    "raw/data.npz": ogb_plain.read_binary,
    "raw/triplet-type-list.csv": ogb_typed.read_text,
    "raw/edge_index_dict.npz": ogb_typed.read_binary,
}
_DIRECTED = "arxiv|citation|wikikg|code2"  # the files do not say so; only OGB's own code knows
Given = Mapping[str, tuple[Any, str]]  # for each split, what its file holds, and where that is


def is_directed(source: GraphSource) -> bool:
    """Of the plain text layout. The others list every arc."""
    return bool(re.search(_DIRECTED, storage.name(source.path).lower())) if source.directed is None else source.directed


def label_names(source: GraphSource) -> list[str]:
    """The sets of molecules have them as headings, in a file that is otherwise not needed."""
    with (
        opened(source.path, r"(^|/)mapping/mol\.csv\.gz$") as files,
        suppress(OSError, EOFError, ValueError, zlib.error),
    ):
        for file in files.values():
            with storage.open_file(file) as packed, gzip.open(packed, "rt", encoding="utf-8-sig") as text:
                headings = next(csv.reader([text.readline(csv.field_size_limit())]))
            return [name for name in headings if name not in ("smiles", "mol_id")]
    return []


def parse(files: Files, source: GraphSource, options: GraphOptions) -> Stored:
    folder = Folder(source.path, files)
    if len(marks := [mark for mark in _LAYOUTS if folder.find(mark)]) != 1:
        found = f"has both {' and '.join(marks)}" if marks else f"lacks {' or '.join(_LAYOUTS)}"
        raise UserError(f"{source.path} {found}; an OGB set has one of them, and its tables may be gzipped")
    scheme = _scheme(folder, source)
    raw = _LAYOUTS[marks[0]](folder, {"graph": "graph", "edge": None}.get(options.level, "node"))
    given = _given(folder, f"split/{scheme}", bool(raw.types)) if scheme else {}
    large, directed = (
        options.level in ("node", "edge"),
        is_directed(source) if raw.once else source.directed is not False,
    )
    if large and len(raw.nodes) != 1:
        raise UserError(f"graph.level: {source.path} has {len(raw.nodes)} graphs, and level {options.level} needs one")
    if not large and len(raw.nodes) == 1 and (given or raw.types):
        raise UserError(f"graph.level: {source.path} is one large graph, so the level is node or edge")
    about: dict[str, Any] = {"directed": directed, "once": raw.once}
    if large:
        check_size(count := int(raw.nodes[0]), source.path)
        graph = make_graph(count, raw.edges, directed, raw.once, **raw.attributes)
        arrays = index_graph(graph, options) | pack_types(raw.types)
    else:
        count, starts = len(raw.nodes), {"node_starts": raw.nodes, "edge_starts": raw.sizes}
        arrays = raw.attributes | {"edges": raw.edges} | {k: np.append(0, v.cumsum()) for k, v in starts.items()}
        widths = [arrays[name].shape[1] for name in ("node_values", "edge_values") if name in arrays]
        about["molecules"] = widths == [len(ATOM_SIZES), len(BOND_SIZES)]
    if options.level == "edge":
        arrays |= _links(given, raw, graph, options, folder)
    else:
        members = {name: _members(*one, raw, source) for name, one in given.items()}
        arrays |= with_splits(count, members, options) | ({} if raw.labels is None else {"labels": raw.labels})
    return Stored(arrays, raw.words, about | {"notes": folder.notes(scheme)})


def _scheme(folder: Folder, source: GraphSource) -> str:
    schemes, wanted = folder.names("split", "([^/]+)/"), (source.scheme or "").lower()
    if wanted not in schemes and (wanted or len(schemes) > 1):
        raise UserError(f"{source.path}: `scheme` must name a folder under split/; {suggest(wanted, schemes)}")
    return wanted or next(iter(schemes), "")


def _given(folder: Folder, inside: str, typed: bool) -> Given:
    """As in OGB's own code, split_dict.pt goes before a file for each split."""
    if file := folder.find(f"{inside}/split_dict.pt"):
        if not isinstance(splits := read_pickled(file), dict) or not splits:
            raise UserError(f"{file} is not a dictionary of splits")
        return {split_name(name): (value, f"{file}, '{name}'") for name, value in splits.items()}
    given: dict[str, tuple[Any, str]] = {}
    by_type = typed and folder.names(inside, "([^/]+)/")
    types = ogb_typed.flagged(folder, f"{inside}/nodetype-has-split.csv") if by_type else []
    for name in _SPLITS:
        if file := folder.find(f"{inside}/{name}.pt"):
            given[split_name(name)] = read_pickled(file), file
        elif types:
            each = {kind: ogb_plain.text_numbers(folder, f"{inside}/{kind}/{name}", 1) for kind in types}
            given[split_name(name)] = each, f"{folder.path}: {inside}, '{name}'"
        elif file := folder.find(f"{inside}/{name}.csv"):
            given[split_name(name)] = whole(read_cells(file), file, 1), file
    if not given:
        raise UserError(f"{folder.path}: {inside} has no train, valid or test for this layout")
    return given


def _members(value: Any, where: str, raw: Raw, source: GraphSource) -> np.ndarray:
    """A split's graphs or nodes. Those of a heterogeneous graph are given for each type."""
    if ogb_links.holds_links(value) and not value.keys() <= raw.types.keys():
        raise UserError(f"graph.level: {source.path} is a set of links, so the level is edge")
    if not raw.types:
        return integers(value, where, None)
    if not isinstance(value, dict):
        raise UserError(f"{where} must give the nodes of each type apart, as in {{'paper': [0, 1]}}")
    each = (ogb_typed.of_type(integers(own, where, None), kind, raw.types, where) for kind, own in value.items())
    return np.concatenate([np.zeros(0, np.int64), *each])


def _links(given: Given, raw: Raw, graph: Graph, options: GraphOptions, folder: Folder) -> Arrays:
    if not given or not all(ogb_links.holds_links(value) for value, _ in given.values()):
        raise UserError(
            "graph.level: level edge needs an OGB set of links, whose splits have `edge`; `source_node` and "
            "`target_node`; or `head` and `tail`"
        )
    arrays: Arrays = {}
    for name, (value, where) in given.items():
        found = (split := ogb_links.Split(value, where, raw)).pairs(options)
        folder.left_out += [f"'{key}' of the splits" for key in split.unread]
        if options.frequency_weights and name == "train":
            if "relations" not in found:
                raise UserError("graph.frequency_weights needs a set with relations")
            found["weights"] = ogb_links.frequency_weights(found["targets"], found["relations"])
        arrays |= {f"{key}.{name}": array for key, array in found.items()}
    if options.ranked_edges and not any(key.startswith("queries.") for key in arrays):
        raise UserError("graph.ranked_edges needs a set that gives each edge negatives of its own")
    return arrays | ({"relations": np.unique(graph.edge_values[:, 0])} if "relations.train" in arrays else {})
