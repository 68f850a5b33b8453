"""The Open Graph Benchmark's folders, as they are downloaded: sets of graphs, of nodes and of links."""

import io
import pickle
import re
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.graph.cache.large import index_graph
from raytune_vlm.tasks.graph.cache.store import Stored
from raytune_vlm.tasks.graph.graph import make_graph
from raytune_vlm.tasks.graph.readers.folders import Files, one_file, read_cells, read_rows, trimmed, whole
from raytune_vlm.tasks.graph.readers.molecules import ATOM_SIZES, BOND_SIZES
from raytune_vlm.tasks.graph.readers.sets import with_splits
from raytune_vlm.tasks.graph.readers.splits import split_name
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.protocol import Arrays

FILES = r"(^|/)(raw/[^/]+\.csv(\.gz)?|split/[^/]+/(train|valid|test)\.(csv(\.gz)?|pt))$"
_DIRECTED = "arxiv|citation|wikikg|code2"  # the files do not say so; only OGB's own code knows


def is_directed(source: GraphSource) -> bool:
    return bool(re.search(_DIRECTED, storage.name(source.path).lower())) if source.directed is None else source.directed


def parse(files: Files, source: GraphSource, options: GraphOptions) -> Stored:
    def raw(name: str) -> str | None:
        return one_file(files, rf"(^|/)raw/{name}\.csv")

    def numbers(name: str, columns: int) -> np.ndarray:
        if not (file := raw(name)):
            raise UserError(f"{source.path} lacks raw/{name}.csv.gz; OGB's binary and heterogeneous sets are not read")
        return whole(read_cells(file), file, columns)

    edges, nodes, sizes = numbers("edge", 2), numbers("num-node-list", 1)[:, 0], numbers("num-edge-list", 1)[:, 0]
    if len(nodes) != len(sizes) or sizes.sum() != len(edges) or min(nodes.min(initial=0), sizes.min(initial=0)) < 0:
        raise UserError(f"{source.path}: num-node-list, num-edge-list and edge do not agree")
    large, splits = options.level in ("node", "edge"), _split_files(files, source)
    if large and len(nodes) != 1:
        raise UserError(f"graph.level: {source.path} has {len(nodes)} graphs, and level {options.level} needs one")
    if not large and len(nodes) == 1 and splits:
        raise UserError(f"graph.level: {source.path} is one large graph, so the level is node or edge")
    arrays = _attributes(files, "node", int(nodes.sum())) | _attributes(files, "edge", len(edges))
    graph = make_graph(int(nodes[0]), edges, is_directed(source), True, **arrays) if large else None
    if graph and options.level == "edge":
        links = _links(splits, len(graph), options, has_relations=bool(raw("edge_reltype")))
        relations = {"relations": np.unique(graph.edge_values[:, 0])} if "relations.train" in links else {}
        return Stored(index_graph(graph, options) | links | relations)
    of = "graph" if options.level == "graph" else "node"
    if graph:
        arrays = index_graph(graph, options)
    else:
        starts = {"node_starts": np.append(0, nodes.cumsum()), "edge_starts": np.append(0, sizes.cumsum())}
        arrays |= {"edges": edges, **starts}
    if file := raw(f"{of}-label"):
        count = len(nodes) if of == "graph" else int(nodes.sum())
        arrays["labels"] = trimmed(read_rows(file, count, f"{of}s", keep_blank=True)).astype(float)
    if any(file.endswith(".pt") for file in splits.values()):
        raise UserError(f"graph.level: {source.path} is a set of links, so the level is edge")
    given = {name: whole(read_cells(file), file, 1) for name, file in splits.items()}
    widths = [arrays[name].shape[1] for name in ("node_values", "edge_values") if name in arrays]
    about = {"directed": is_directed(source), "once": True, "molecules": widths == [len(ATOM_SIZES), len(BOND_SIZES)]}
    return Stored(arrays | with_splits(len(graph) if graph else len(nodes), given, options), about=about)


def _attributes(files: Files, kind: str, count: int) -> Arrays:
    """A file of whole numbers is categorical. The relation comes first, then features, then the rest by name."""
    parts: dict[str, list[np.ndarray]] = {}
    names = [name for name in files if re.search(rf"(^|/)raw/{kind}(-feat\.|_)", name)]
    for name in sorted(names, key=lambda name: ("reltype" not in name, name)) if count else ():
        cells = read_rows(files[name], count, f"{kind}s")
        parts.setdefault(f"{kind}_{'values' if cells.dtype == np.int64 else 'floats'}", []).append(cells)
    return {name: np.hstack(found) for name, found in parts.items()}


def _split_files(files: Files, source: GraphSource) -> Files:
    schemes: dict[str, Files] = {}
    for name, file in files.items():
        if found := re.search(r"split/([^/]+)/(\w+)\.", name):
            schemes.setdefault(found[1], {})[split_name(found[2])] = file
    wanted = (source.scheme or "").lower()
    if wanted not in schemes and (wanted or len(schemes) > 1):
        raise UserError(f"{source.path}: `scheme` must name a folder under split/; {suggest(wanted, schemes)}")
    return schemes[wanted] if wanted else next(iter(schemes.values()), {})


def _load_arrays(file: str) -> Arrays:
    """OGB pickles these. Only tensors and NumPy's plain arrays are let through."""
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    kinds = [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64", "bool")]
    allowed = [np.ndarray, np.dtype, *kinds, rebuild, (rebuild, "numpy.core.multiarray._reconstruct")]
    try:
        with torch.serialization.safe_globals(allowed):
            loaded = torch.load(io.BytesIO(storage.read(file)), map_location="cpu", weights_only=True)
        return {name: np.asarray(value) for name, value in loaded.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError):
        raise UserError(f"{file} is not a dictionary of plain arrays, and nothing else is unpickled") from None


def _links(splits: Files, count: int, options: GraphOptions, has_relations: bool) -> Arrays:
    if not splits or not all(file.endswith(".pt") for file in splits.values()):
        raise UserError("graph.level: level edge needs an OGB set of links, with split/SCHEME/train.pt")
    arrays: Arrays = {}
    for split, file in splits.items():
        try:
            found = _pairs(_load_arrays(file))
        except (KeyError, ValueError):
            raise UserError(f"{file} needs `edge`; `source_node` and `target_node`; or `head` and `tail`") from None
        if found["targets"].size and not 0 <= found["targets"].min() <= found["targets"].max() < count:
            raise UserError(f"{file} names nodes outside 0 to {count - 1}")
        if "relations" in found and not has_relations:
            raise UserError(f"{file} has relations, but there is no raw/edge_reltype.csv.gz")
        if options.frequency_weights and split == "train":
            if "relations" not in found:
                raise UserError("graph.frequency_weights needs a set with relations")
            found["weights"] = _frequency_weights(found["targets"], found["relations"])
        arrays |= {f"{name}.{split}": array for name, array in found.items()}
    return arrays


def _pairs(given: Arrays) -> Arrays:
    """The edges and then their negatives. Each side that has negatives of its own is a query."""
    ends = ("head", "tail") if "head" in given else ("source_node", "target_node")
    edges = (given["edge"] if "edge" in given else np.stack([given[end] for end in ends], 1)).astype(np.int64)
    of_edge, found = np.arange(len(edges)), {"targets": edges.reshape(len(edges), 2)}
    if "edge_neg" in given:
        found["targets"] = np.concatenate([edges, given["edge_neg"].astype(np.int64)])
        found["labels"] = (np.arange(len(found["targets"])) < len(edges)).astype(float)[:, None]
    elif sides := [(side, given[f"{end}_neg"]) for side, end in enumerate(ends) if f"{end}_neg" in given]:
        blocks = np.tile(edges[None, :, None], (len(sides), 1, 1 + sides[0][1].shape[1], 1))  # [side, edge, pair, 2]
        for block, (side, others) in zip(blocks, sides, strict=True):
            block[:, 1:, side] = others
        queries, place = np.divmod(np.arange(blocks.size // 2), blocks.shape[2])
        found = {"targets": blocks.reshape(-1, 2), "labels": (place == 0).astype(float)[:, None], "queries": queries}
        of_edge = queries % len(edges)
    return found | ({"relations": given["relation"].astype(np.int64)[of_edge]} if "relation" in given else {})


def _frequency_weights(pairs: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """One over the root of how often the head, and the tail, have the relation. Each count starts at 4."""
    total = np.zeros(len(pairs))
    for nodes in pairs.T:
        _, group, counts = np.unique(nodes * (relations.max() + 1) + relations, return_inverse=True, return_counts=True)
        total += 3 + counts[group]
    return total**-0.5
