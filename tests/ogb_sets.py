"""The `ogb` package without its check for updates, and small sets in the shapes of its large ones."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.graphs import write_tables


def imported(module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "outdated", None)  # through which importing ogb would look for a newer release
        assert pytest.importorskip("ogb.version").check_outdated is None
        return importlib.import_module(f"ogb.{module}")


def evaluate(name, **given):
    package = {"ogbg": "graphproppred", "ogbn": "nodeproppred", "ogbl": "linkproppred"}[name[:4]]
    return imported(package).Evaluator(name).eval(given)


def save(folder, name, graphs, splits, labels=None):
    """The binary layout, by OGB's own writer."""
    saver = imported("io").DatasetSaver(name, "num_nodes_dict" in graphs[0], 1, str(folder / "saved"))
    saver.save_graph_list(graphs)
    if labels is not None:
        saver.save_target_labels(labels)
    saver.save_split(splits, "time")
    return Path(saver.dataset_dir)


def save_as_text(folder, graphs, splits, labels=None):
    """The heterogeneous text layout, for which OGB has no writer; so its reader must give the graph back."""
    (graph,), tables = graphs, {}
    counts, extra = graph["num_nodes_dict"], [key for key in graph if not key.endswith("_dict")]
    tables["raw/num-node-dict"], tables["raw/triplet-type-list"] = (
        [[*counts], [*counts.values()]],
        graph["edge_index_dict"],
    )
    for triplet, ends in graph["edge_index_dict"].items():
        inside = f"raw/relations/{'___'.join(triplet)}"
        tables |= {f"{inside}/edge": ends.T, f"{inside}/num-edge-list": [ends.shape[1]]}
    for key in graph.keys() - {"num_nodes_dict", "edge_index_dict"}:
        for kind, table in graph[key].items():
            inside = f"node-feat/{kind}" if key.startswith("node") else f"relations/{'___'.join(kind)}"
            tables[f"raw/{inside}/{key.replace('_feat_dict', '-feat')}"] = table
    if labels:
        flags = [[*counts], [kind in labels for kind in counts]]
        tables |= {"raw/nodetype-has-label": flags, "split/time/nodetype-has-split": flags}
        tables |= {f"raw/node-label/{kind}/node-label": table for kind, table in labels.items()}
        tables |= {f"split/time/{kind}/{name}": own for name, each in splits.items() for kind, own in each.items()}
    write_tables(folder, {f"{name}.csv.gz": rows for name, rows in tables.items()})
    (folder / "split/time").mkdir(parents=True, exist_ok=True)
    for name, given in () if labels else splits.items():  # as in ogbl-biokg, the types are lists of texts
        torch.save({k: v.tolist() if "type" in k else v for k, v in given.items()}, folder / f"split/time/{name}.pt")
    more = ([key for key in extra if key.startswith(kind)] for kind in ("node", "edge"))
    (back,) = imported("io.read_graph_raw").read_csv_heterograph_raw(str(folder / "raw"), False, *more)
    np.testing.assert_equal({key: back[key] for key in graph}, graph)
    return folder


def papers():
    """Like ogbn-papers100M. Papers 0 and 1 cite each other, and 2 and 5 have no label."""
    graph = {"num_nodes": 6, "edge_index": np.array([[0, 1, 2, 3, 4, 5], [1, 0, 1, 2, 0, 4]])}
    graph |= {"node_year": np.arange(2000, 2006)[:, None], "node_feat": np.arange(12, dtype="f").reshape(6, 2) / 4}
    splits = {"train": np.array([4, 0, 2, 1]), "valid": np.array([3]), "test": np.array([5, 3])}
    return [graph], splits, np.array([[0], [1], [np.nan], [2], [2], [np.nan]], "f")


def mag():
    """Like ogbn-mag, where only papers have features, labels and splits. They are not the first type."""
    cites, writes = ("paper", "cites", "paper"), ("Author", "writes", "paper")
    graph = {
        "num_nodes_dict": {"paper": 5, "Author": 2, "venue": 1},
        "edge_index_dict": {cites: np.array([[0, 3, 4], [1, 1, 2]]), writes: np.array([[0, 1, 1], [0, 0, 4]])},
        "node_feat_dict": {"paper": np.arange(10, dtype="f").reshape(5, 2) / 4},
        "node_year": {"paper": np.arange(2010, 2015)[:, None]},
        "edge_reltype": {cites: np.full((3, 1), 0), writes: np.full((3, 1), 1)},
    }
    splits = {"train": [3, 0, 1], "valid": [2], "test": [4]}
    labels = {"paper": np.array([[7], [8], [7], [9], [8]])}
    return [graph], {name: {"paper": np.array(own)} for name, own in splits.items()}, labels


def biokg():
    """Like ogbl-biokg: triples that are numbered within their types, with negatives for both ends."""
    treats, binds = ("drug", "treats", "disease"), ("protein", "binds", "protein")
    graph = {
        "num_nodes_dict": {"protein": 6, "drug": 4, "disease": 5},
        "edge_index_dict": {treats: np.array([[0, 1, 2], [0, 0, 3]]), binds: np.array([[0, 1, 4], [1, 0, 5]])},
        "edge_reltype": {treats: np.full((3, 1), 0), binds: np.full((3, 1), 1)},
    }

    def split(*triples, **negatives):
        columns = map(np.array, zip(*triples, strict=True))
        given = dict(zip(("head_type", "head", "relation", "tail_type", "tail"), columns, strict=True))
        return given | {name: np.array(rows) for name, rows in negatives.items()}

    train = [("drug", a, 0, "disease", b) for a, b in graph["edge_index_dict"][treats].T]
    train += [("protein", a, 1, "protein", b) for a, b in graph["edge_index_dict"][binds].T]
    held = [("drug", 3, 0, "disease", 4), ("protein", 2, 1, "protein", 3)]
    negatives = {"head_neg": [[0, 1], [5, 4]], "tail_neg": [[1, 2], [0, 1]]}
    return [graph], {"train": split(*train), "valid": split(*held, **negatives), "test": split(*held, **negatives)}
