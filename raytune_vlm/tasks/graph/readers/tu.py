"""The TU collection's format: every graph's nodes and edges in the same few files, numbered from 1."""

import numpy as np

from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.cache.store import Stored
from raytune_vlm.tasks.graph.readers.folders import Files, one_file, read_cells, read_rows, trimmed, whole
from raytune_vlm.tasks.graph.readers.sets import with_splits
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource

FILES = r"_(a|graph_indicator|(graph|node|edge)_(labels|attributes))\.txt$"


def parse(files: Files, source: GraphSource, options: GraphOptions) -> Stored:
    if options.level in ("node", "edge"):
        raise UserError("graph.level: a TU set has labels for graphs, or at level all_nodes for their nodes")
    edge_file, owner_file = (one_file(files, rf"_{name}\.txt$") for name in ("a", "graph_indicator"))
    if not edge_file or not owner_file:
        raise UserError(f"{source.path} is no TU set: it lacks NAME_A.txt or NAME_graph_indicator.txt")
    owners = whole(read_cells(owner_file), owner_file, 1)[:, 0] - 1
    edges = whole(read_cells(edge_file), edge_file, 2) - 1
    if not len(owners) or not 0 <= owners.min() <= owners.max() < len(owners):
        raise UserError(f"{owner_file} must give each node's graph, numbered from 1")
    if not len(edges):
        raise UserError(f"{edge_file} lists no edges")
    if not 0 <= edges.min() <= edges.max() < len(owners):
        raise UserError(f"{edge_file}: the nodes must be numbered from 1 to {len(owners)}")
    if (across := np.flatnonzero(owners[edges[:, 0]] != owners[edges[:, 1]])).size:
        raise UserError(f"{edge_file}: row {across[0] + 1} joins nodes of two different graphs")
    count, arrays, orders = int(owners.max()) + 1, {}, {"graph": np.arange(owners.max() + 1)}
    for kind, of in (("node", owners), ("edge", owners[edges[:, 0]])):
        orders[kind] = of.argsort(kind="stable")
        arrays[f"{kind}_starts"] = np.append(0, np.bincount(of, minlength=count).cumsum())
    arrays["edges"] = (orders["node"].argsort() - arrays["node_starts"][owners])[edges[orders["edge"]]]
    labelled = "node" if options.level == "all_nodes" else "graph"
    endings = ["attributes"] * (options.objective == "regression") + ["labels"]
    label_file = next(filter(None, (one_file(files, rf"_{labelled}_{ending}\.txt$") for ending in endings)), None)
    if label_file:
        order = orders[labelled]
        cells = read_rows(label_file, len(order), f"{labelled}s", keep_blank=True)
        arrays["labels"] = trimmed(cells)[order].astype(float)
    for kind in ("node", "edge"):
        for ending, part in (("labels", "values"), ("attributes", "floats")):
            if (file := one_file(files, rf"_{kind}_{ending}\.txt$")) not in (None, label_file):
                cells = read_rows(str(file), len(orders[kind]), f"{kind}s")
                arrays[f"{kind}_{part}"] = (whole(cells, str(file)) if part == "values" else cells)[orders[kind]]
    about = {"directed": source.directed is not False, "once": False}
    return Stored(arrays | with_splits(count, {}, options), about=about)
