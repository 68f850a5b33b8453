"""Each graph format gives the same graphs, splits without overlap, and accounts for what it cannot use."""

import base64
import csv
import gzip
import json
import shutil
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raytune_vlm.errors import UserError
from raytune_vlm.events import WarningEvent
from raytune_vlm.tasks.graph.cache.large import open_large
from raytune_vlm.tasks.graph.graph import MISSING, from_columns
from raytune_vlm.tasks.graph.readers.pyg import from_pyg
from tests import graphs
from tests.graphs import SPLITS, content, read, recipe_on, rows_of, write_lines, write_tables
from tests.harness import ready_for, said

# A chain of three nodes, and a pair. Each edge is listed in both directions.
TABLE = [
    {"edge_index": [[0, 1, 1, 2], [1, 0, 2, 1]], "x": [[5], [6], [5]], "edge_attr": [[1], [1], [2], [2]], "y": [1]},
    {"edge_index": [[0, 1], [1, 0]], "x": [[6], [7]], "edge_attr": [[3], [3]], "y": [-1]},
]
TU = {
    "S_A.txt": [(1, 2), (2, 1), (2, 3), (3, 2), (4, 5), (5, 4)],
    "S_graph_indicator.txt": [1, 1, 1, 2, 2],
    "S_graph_labels.txt": [1, -1],
    "S_node_labels.txt": [5, 6, 5, 6, 7],
    "S_edge_labels.txt": [1, 1, 2, 2, 3, 3],
}
OGB = {
    "raw/edge.csv.gz": [(0, 1), (1, 2), (0, 1)],
    "raw/num-node-list.csv.gz": [3, 2],
    "raw/num-edge-list.csv.gz": [2, 1],
    "raw/node-feat.csv.gz": [5, 6, 5, 6, 7],
    "raw/edge-feat.csv.gz": [1, 2, 3],
    "raw/graph-label.csv.gz": [1, -1],
}
MOLECULES = "smiles,label\nCCO,1\nc1ccccc1,0\n[Na+].[Cl-],1\n"


@pytest.fixture
def expected(tmp_path):
    found = [content(row) for row in read(tmp_path, write_lines(tmp_path / "t.jsonl", TABLE), "table")[1]]
    assert found[0][0]["edges"] == [[0, 1], [1, 2]] and found[0][0]["two_way"] == [True, True]
    assert (found[1][0]["node_values"], found[1][0]["edge_values"], found[1][1]) == ([[6], [7]], [[3]], "[-1.0]")
    return found


def test_folders_and_their_zips_give_the_same_graphs(tmp_path, expected):
    for form, files in (("tu", TU), ("ogb", OGB)):
        folder = write_tables(tmp_path / form, files)
        for path in (folder, shutil.make_archive(str(folder), "zip", tmp_path, form)):
            assert [content(row) for row in read(tmp_path, path, form)[1]] == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t") + "\n\n",
        lambda text: "\n" + text.replace(",", " ").replace("\n", "\n\n"),
        lambda text: text.replace(",", "; ").rstrip(),
    ],
)
def test_a_tu_set_as_people_save_it(tmp_path, expected, save):
    for file in list(write_tables(tmp_path / "tu", TU).iterdir()):
        file.with_name(file.name.upper()).write_bytes(save(file.read_text()).encode())
        file.unlink()
    assert [content(row) for row in read(tmp_path, tmp_path / "tu", "tu")[1]] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"S_A.txt": [("from", "to"), (1, 2)]}, "line 1: 'from' is not a number"),
        ({"S_A.txt": []}, "lists no edges"),
        ({"S_A.txt": [(0, 1)]}, "numbered from 1 to 5"),
        ({"S_A.txt": [(3, 4)]}, "two different graphs"),
        ({"S_node_labels.txt": [1, 2]}, "has 2 lines, but there are 5 nodes"),
        ({"S_graph_labels.txt": [1, 1]}, "1 class"),
        ({"T_A.txt": [(1, 2)]}, "one data set"),
    ],
)
def test_a_broken_tu_set_names_the_cause(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, write_tables(tmp_path / "tu", TU | change), "tu")


def test_a_comma_after_each_ogb_label_adds_no_column(tmp_path, expected):
    folder = write_tables(tmp_path / "set", OGB | {"raw/graph-label.csv.gz": ["1,", "-1,"]})
    assert [content(row) for row in read(tmp_path, folder, "ogb")[1]] == expected


def test_a_tables_headings_may_be_worded(tmp_path, expected):
    with open(tmp_path / "worded.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Edge Index", "X", "Edge Attr", "Y"], *(one.values() for one in TABLE)])
    assert [content(row) for row in read(tmp_path, tmp_path / "worded.csv", "table")[1]] == expected


def test_a_blank_line_among_ogb_labels_is_a_missing_label(tmp_path):
    folder = write_tables(tmp_path / "set", OGB | {"raw/graph-label.csv.gz": ["", 2.5]})
    ready, rows = read(tmp_path, folder, "ogb", objective="regression")
    assert [(row["id"], row["labels"]) for row in rows] == [("1", [2.5])]
    assert [(one["record"], one["reason"]) for one in ready.rejects] == [(1, "its label is blank")]


def test_a_database_of_base64_rows_gives_the_same_graphs_and_its_changes_are_seen(tmp_path, expected):
    def packed(values):
        return base64.urlsafe_b64encode(np.array(values, "<i8").tobytes()).decode()

    name = 'odd"; DROP TABLE x'
    quoted, database = '"odd""; DROP TABLE x"', sqlite3.connect(tmp_path / "graphs.db", isolation_level=None)
    database.execute(f"CREATE TABLE {quoted} (ID INTEGER, edges TEXT, x TEXT, edge_attr TEXT, y TEXT)")
    for at, one in enumerate(TABLE):
        cells = np.transpose(one["edge_index"]), one["x"], one["edge_attr"], one["y"]
        database.execute(f"INSERT INTO {quoted} VALUES (?, ?, ?, ?, ?)", [2**60 + at, *map(packed, cells)])
    rows = read(tmp_path, f"sqlite:///{tmp_path}/graphs.db", "table", {"table": name})[1]
    assert [content(row) for row in rows] == expected and rows[1]["id"] == str(2**60 + 1)
    database.execute(f"UPDATE {quoted} SET y = 4 WHERE ID = ?", [2**60])
    assert read(tmp_path, tmp_path / "graphs.db", "table", {"table": name})[1][0]["labels"] == [4]
    database.execute(f"UPDATE {quoted} SET ID = 1")
    for path, table, message in [
        (tmp_path / "graphs.db", name, "must be unique"),
        (tmp_path / "graphs.db", "other", "has no table"),
        (tmp_path / "absent.db", name, "no database file"),
        ("sqlite://me:secret@/graphs.db", name, "may not hold credentials"),
        ("sqlite://me:secret/too@/graphs.db", name, "credentials.*SQL_PASSWORD"),
        ("sqlite:///graphs.db?password=secret", name, "may not hold credentials"),
    ]:
        with pytest.raises(UserError, match=message) as caught:
            read(tmp_path, path, "table", {"table": table})
        assert ":secret" not in str(caught.value) and "=secret" not in str(caught.value)


def test_pyg_objects_give_the_same_graphs(tmp_path, expected):
    data = pytest.importorskip("torch_geometric.data").Data
    objects = [data(**{name: torch.tensor(value) for name, value in one.items()}) for one in TABLE]
    assert [
        content(row) for row in read(tmp_path, from_pyg(objects, tmp_path / "a.parquet")["path"], "table")[1]
    ] == expected
    for one in objects:
        one.x, one.wgt, one.root_n_id = one.x / 2, torch.tensor([3.0]), torch.tensor([1])
    row = read(tmp_path, from_pyg(objects, tmp_path / "b.parquet")["path"], "table", level="node")[1][1]
    assert (from_columns(row)[0].node_floats.tolist(), row["weight"], row["targets"]) == ([[3], [3.5]], 3, [1])


def test_node_link_json_gives_the_same_graphs_whatever_the_types(tmp_path, expected):
    first = {"nodes": [{"id": "a", "Kind": 5}, {"id": 7, "kind": "6"}, {"id": "c", "kind": 5.0, "note": "x"}]}
    first |= {"links": [{"source": "a", "target": "7", "b": 1}, {"source": 7, "target": "c", "b": 2}], "label": "1"}
    second = {"nodes": [{"id": 0, "kind": 6}, {"id": 1, "kind": 7}], "directed": True, "graph": {"y": -1}}
    second["edges"] = [{"source": 0, "target": 1, "b": 3}, {"source": 1, "target": 0, "b": 3}]
    (file := tmp_path / "graphs.json").write_text(json.dumps([first, second]))
    events = []
    ready = ready_for(
        recipe_on(tmp_path, file, "node_link", (), node_attributes="kind", edge_attributes="b"), sink=events.append
    )
    assert [content(row) for row in rows_of(ready)] == expected
    assert "omit: note" in events[0].text


def as_table(record):
    return {"edges": [[0, 1]], "y": record["class"]}


def test_a_format_of_your_own(tmp_path):
    file = write_lines(tmp_path / "own.jsonl", [{"class": 0}, {"class": 1}])
    assert [row["labels"] for row in read(tmp_path, file, f"{__name__}:as_table")[1]] == [[0], [1]]


def test_every_record_is_used_or_rejected_once_over_the_three_splits(tmp_path):
    good = [{"id": f"ok{at}", "edges": [[0, 1 + at % 5]], "y": at % 2} for at in range(200)]
    bad = {
        "numbered from 0 to 1": {"edges": [[0, 2]], "num_nodes": 2, "y": 1},
        "above graph.scope": {"edges": [[0, 10**12]], "y": 1},
        "above graph.max_length": {"edges": [[0, leaf] for leaf in range(1, 20)], "y": 1},
        "no nodes": {"edges": [], "y": 1},
        "give it as node_floats": {"edges": [[0, 1]], "x": [[0.5], [1]], "y": 1},
        "equally long": {"edges": [[0, 1], [1]], "y": 1},
        "not a class": {"edges": [[0, 1]], "y": 0.5},
        "no 'label'": {"edges": [[0, 1]]},
        "its weight": {"edges": [[0, 1]], "y": 1, "wgt": -1},
        "not an object": [1, 2],
    }
    recipe = recipe_on(tmp_path, write_lines(tmp_path / "t.jsonl", [*good, *bad.values()]), "table", max_length=30)
    ready = ready_for(recipe, "data.max_rejected=1")
    sides = [[row["id"] for row in rows_of(ready, split)] for split in SPLITS]
    assert sorted(name for side in sides for name in side) == sorted(one["id"] for one in good)
    assert [len(side) for side in sides] == pytest.approx([160, 20, 20], abs=12)
    rejects = sorted(ready.rejects, key=lambda one: one["record"])
    assert [one["record"] for one in rejects] == list(range(201, 211))
    assert all(reason in one["reason"] for reason, one in zip(bad, rejects, strict=True))
    assert [row["id"] for row in rows_of(ready_for(recipe, "graph.split_seed=1"), "test")] != sides[2]


def test_smiles_as_people_save_them_and_those_that_are_not_molecules(tmp_path):
    (clean := tmp_path / "clean.csv").write_text(MOLECULES)
    saved = "\ufeffMy assay\r\n\r\n" + MOLECULES.replace("smiles,label", "SMILES ,Label").replace(",", ";")
    (other := tmp_path / "other.csv").write_text(saved + "C1CC;1\nCC O;0\nCCé;1\n;1\nCC;\n")
    ready = ready_for(recipe_on(tmp_path, other, "smiles", ()), "data.max_rejected=1")
    assert [content(row) for row in rows_of(ready)] == [content(row) for row in read(tmp_path, clean, "smiles")[1]]
    assert [one["record"] for one in ready.rejects] == [7, 8, 9, 10, 11]
    assert "node#0#117" in ready.task.fitted.vocabulary.ids  # an element that no molecule here has


def test_smiles_give_ogbs_own_graphs_and_scaffold_split(tmp_path, shared):
    folder = shared / "data/graph/ogbg_molesol"
    (file := tmp_path / "esol.csv").write_bytes(gzip.decompress((folder / "mapping/mol.csv.gz").read_bytes()))
    options = {"objective": "regression", "scope": 64}
    ours = ready_for(recipe_on(tmp_path, file, "smiles", labels="measured*", **options))
    theirs = ready_for(recipe_on(tmp_path, folder, "ogb", **options))
    assert ours.counts() == theirs.counts() == {"train": 902, "validation": 113, "test": 113, "rejected": 0}
    for split in SPLITS:
        pairs = zip(rows_of(ours, split), sorted(rows_of(theirs, split), key=lambda row: int(row["id"])), strict=True)
        assert np.mean([content(a) == content(b) for a, b in pairs]) > 0.9  # RDKit's perception has changed a little


def test_a_seeded_split_of_a_real_tu_set(tmp_path, shared):
    ready = ready_for(recipe_on(tmp_path, shared / "data/graph/MUTAG", "tu"))
    assert ready.counts() == {"train": 150, "validation": 19, "test": 19, "rejected": 0}
    rows = [row for split in SPLITS for row in rows_of(ready, split)]
    assert len({row["id"] for row in rows}) == 188 and sum(row["shape"][0] for row in rows) == 3371


def test_coras_two_files(tmp_path):
    (folder := tmp_path / "cora").mkdir()
    (folder / "a.content").write_text("31\t0\t1\tRule_Learning\n7\t1\t1\tTheory\n500\t1\t0\tTheory\n")
    (folder / "a.cites").write_text("31\t7\n\n31\t99\n500\t7\n")
    ready = ready_for(recipe_on(tmp_path, folder, "edge_list", (), level="node"), "data.max_rejected=1")
    rows = rows_of(ready)
    graph = open_large(ready.task.cache, rows[0]["large"]).graph
    assert (graph.edges.tolist(), graph.node_floats.tolist()) == ([[1, 0], [1, 2]], [[0, 1], [1, 1], [1, 0]])
    assert [(row["id"], ready.task.reference(row)["target"]) for row in rows[:2]] == [
        ("31", "Rule_Learning"),
        ("7", "Theory"),
    ]
    assert [(Path(one["file"]).name, one["record"]) for one in ready.rejects] == [("a.cites", 3)]
    assert isinstance(graph.edges.base, np.memmap) and not any(row["integers"] for row in rows)


def test_held_out_links_are_nowhere_in_training_and_negatives_are_no_edges(tmp_path):
    folder = graphs.write_club(tmp_path / "club")
    ready = ready_for(recipe_on(tmp_path, folder, "edge_list", level="edge", negatives=2, neighbours=[[2, 3]]))
    train, held = rows_of(ready), rows_of(ready, "validation") + rows_of(ready, "test")
    large, options = open_large(ready.task.cache, train[0]["large"]), ready.task.options
    kept = set(map(frozenset, large.graph.edges.tolist()))
    edges, others = ({frozenset(row["targets"]) for row in held if row["labels"] == [y]} for y in (1, 0))
    assert (len(train), len(held), len(kept), len(edges)) == (3 * 62, 3 * 16, 62, 16)
    assert not kept & edges and not others & (kept | edges)
    rng = np.random.default_rng(0)
    for row in train[::3]:
        graph, _, targets, _ = large.subgraph(row["targets"], options, rng)
        assert targets == [0, 1] and {0, 1} not in map(set, graph.edges.tolist()) and len(graph) <= 2 + 6 + 18
        for local in (False, True):
            pair = large.negative(row["targets"], MISSING, local, rng)[0]
            assert frozenset(pair) not in kept and (not local or set(pair) & set(row["targets"]))


def test_a_subgraph_is_induced_and_shrinks_to_fit(tmp_path):
    import networkx as nx

    folder, club = graphs.write_club(tmp_path / "club"), nx.karate_club_graph()
    ready, rows = read(tmp_path, folder, "edge_list", {"directed": False}, level="node", identity_block=10)
    large, rng = open_large(ready.task.cache, rows[0]["large"]), np.random.default_rng(0)
    for limit, nodes in ((1024, [15]), (12, range(2, 8))):
        graph, _, _, length = large.subgraph([0], ready.task.options.model_copy(update={"max_length": limit}), rng)
        names = graph.node_values @ [10, 1]
        assert names[0] == 0 and len(graph) in nodes and length <= limit
        assert set(map(frozenset, names[graph.edges].tolist())) == set(map(frozenset, club.subgraph(names).edges))


def test_files_name_the_splits_and_the_pairs_to_predict(tmp_path):
    folder = graphs.write_club(tmp_path / "club")
    write_tables(folder, {"valid.csv": [("source", "target", "label"), ("n1", "n0", 1), ("n0", "n9", 0)]})
    write_tables(folder, {"new.csv": [("source", "target"), ("n3", "n30"), ("n3", "nobody")]})
    ready = ready_for(recipe_on(tmp_path, folder, "edge_list", SPLITS[:2], level="edge"))
    assert [(row["id"], row["labels"]) for row in rows_of(ready, "validation")] == [("n1 n0", [1]), ("n0 n9", [0])]
    assert ready.counts()["train"] == 2 * 77
    source = ready.recipe.data.train[0].model_copy(update={"split": "new"})
    (_, example), (line, error) = (record for unit in ready.task.units(source, False) for record in unit.read())
    assert (example.id, example.labels, line, "'nobody'" in str(error)) == ("n3 n30", None, 3, True)


@pytest.mark.parametrize(
    ("tables", "change", "message"),
    [
        ({"train.csv": [("source", "target", "is_edge"), ("n0", "n9", 0)]}, "", "need a label that graph.labels"),
        ({"edges.csv": [("source", "target", "label"), ("n0", "n9", 0)]}, "", "its rows are all edges"),
        ({n: [("source", "target"), ("n0", "n1")] for n in ("train.csv", "dev.csv")}, "", "also in 'train'"),
        ({"mine.csv": [("source", "target"), ("n0", "n1")]}, "data.train.0.split=mine", "can only be predicted"),
        ({}, "data.validation_share=0.2", "would leave its edges in the graph"),
    ],
)
def test_links_that_would_leak_or_be_misread_are_refused(tmp_path, tables, change, message):
    folder = write_tables(graphs.write_club(tmp_path / "club"), tables)
    with pytest.raises(UserError, match=message):
        ready_for(recipe_on(tmp_path, folder, "edge_list", SPLITS[:1], level="edge"), *change.split())


def test_a_column_names_the_splits_of_nodes(tmp_path):
    nodes = [("id", "label", "split"), (1, "a", "train"), (2, "b", "Train"), (3, "a", "val"), (4, "b", "")]
    folder = write_tables(tmp_path / "set", {"nodes.csv": nodes, "edges.csv": [("source", "target"), (1.0, 4)]})
    ready = ready_for(recipe_on(tmp_path, folder, "edge_list", SPLITS[:2], level="node"))
    assert [[row["id"] for row in rows_of(ready, split)] for split in SPLITS[:2]] == [["1", "2"], ["3"]]
    assert not ready.rejects


def test_short_rows_have_blank_labels_and_doubtful_labels_are_refused(tmp_path):
    (file := tmp_path / "a.csv").write_text("smiles,t_a,t_b,label\nC,1,0,Active\nCC,0\nCCC,0,1,active\n")
    assert [str(row["labels"]) for row in read(tmp_path, file, "smiles", labels="t_*")[1]][1] == "[0.0, nan]"
    assert "no 'u_*'" in read(tmp_path, file, "smiles", labels=["t_*", "u_*"])[0].rejects[0]["reason"]
    with pytest.raises(UserError, match="differ only in case"):
        read(tmp_path, file, "smiles", labels="label")


def test_an_ogb_node_set_with_identity_by_species(tmp_path):
    files = {
        "raw/num-node-list.csv.gz": [4],
        "raw/num-edge-list.csv.gz": [3],
        "raw/edge.csv.gz": [(0, 1), (1, 2), (3, 1)],
    }
    files |= {"raw/node_species.csv.gz": [9, 4, 9, 9], "raw/edge-feat.csv.gz": [0.5, 0.25, 1.0]}
    files |= {"raw/node-label.csv.gz": [(0, 1), (1, 1), (1, 0), (0, 0)]}
    files |= {
        f"split/species/{name}.csv.gz": nodes for name, nodes in (("train", [3, 0]), ("valid", [1]), ("test", [2]))
    }
    ready = ready_for(recipe_on(tmp_path, write_tables(tmp_path / "set", files), "ogb", level="node", identity_group=0))
    assert [(row["targets"], row["labels"]) for row in rows_of(ready)] == [([3], [0, 0]), ([0], [0, 1])]
    graph = open_large(ready.task.cache, rows_of(ready)[0]["large"]).graph
    assert graph.node_values.tolist() == [[9, 0], [4, 0], [9, 1], [9, 2]] and graph.two_way.all()
    assert (ready.task.labels.kind, ready.task.fitted.widths) == ("multi", [2, 0, 0, 1])


def test_ogb_link_sets_bring_their_negatives_and_no_code(tmp_path):
    folder = graphs.write_ogb_links(tmp_path / "ogbl_citation2", "citation2")
    recipe = recipe_on(tmp_path, folder, "ogb", SPLITS[:2], level="edge")
    ready = ready_for(recipe)
    query = [(row["targets"], row["labels"]) for row in rows_of(ready, "validation") if row["query"] == 0]
    assert query == [([6, 8], [1]), ([6, 11], [0]), ([6, 0], [0]), ([6, 1], [0])]
    assert not open_large(ready.task.cache, rows_of(ready)[0]["large"]).graph.two_way.any()
    torch.save({"edge": Path("an object")}, folder / "split/time/valid.pt")
    with pytest.raises(UserError, match="nothing else is unpickled"):
        ready_for(recipe)


def test_frequent_relations_weigh_less(tmp_path):
    folder = graphs.write_ogb_links(tmp_path / "kg", "wikikg2")
    rows = rows_of(ready_for(recipe_on(tmp_path, folder, "ogb", SPLITS[:1], level="edge", frequency_weights=True)))
    weights = {tuple(row["targets"]): row["weight"] for row in rows}
    assert (weights[0, 1], weights[6, 7]) == pytest.approx([(5 + 4) ** -0.5, (4 + 4) ** -0.5])


def test_weights_of_nodes_and_pairs_come_from_the_column_that_fields_names(tmp_path):
    nodes = [("id", "label", "w"), (1, "a", 2), (2, "b", ""), (3, "a", 0.5), (4, "b", "heavy")]
    edges = [("source", "target", "w"), (1, 2, 3), (3, 2, ""), (3, 4, 4)]
    folder = write_tables(tmp_path / "set", {"nodes.csv": nodes, "edges.csv": edges})

    def weights(level, splits, column="W"):
        source = {"fields": {"weight": column}} if column else {}
        ready = ready_for(recipe_on(tmp_path, folder, "edge_list", splits, source, level=level), "data.max_rejected=1")
        return [(row["id"], row["weight"]) for split in SPLITS for row in rows_of(ready, split)], ready.rejects

    found, rejects = weights("node", ())
    assert found == [("1", 2), ("2", 1), ("3", 0.5)] and "its weight" in rejects[0]["reason"]
    assert {weight for _, weight in weights("node", (), None)[0]} == {1}
    with pytest.raises(UserError, match="no table gives a node a 'mass'"):
        weights("node", (), "mass")
    write_tables(folder, {"valid.csv": [("source", "target", "w"), (3, 4, 7)]})
    found = weights("edge", SPLITS[:2])[0]  # each edge, and the negative beside it
    assert [weight for _, weight in found] == [3, 3, 1, 1, 7, 7]


def test_a_separator_at_the_end_of_each_line_adds_no_column(tmp_path):
    folder = write_tables(tmp_path / "tu", TU | {"S_graph_attributes.txt": [(1.5, ""), ("\N{MINUS SIGN}2", "")]})
    assert [row["labels"] for row in read(tmp_path, folder, "tu", objective="regression")[1]] == [[1.5], [-2]]
    folder = write_tables(tmp_path / "cora", {"a.content": [(5, 1, "a", ""), (6, 0, "b", "")], "a.cites": [(5, 6, "")]})
    ready, rows = read(tmp_path, folder, "edge_list", level="node")
    assert open_large(ready.task.cache, rows[0]["large"]).graph.edges.tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([], "edges.csv lists no edges$"),
        ([("n0", "N1", 1)], "no edges that can be used; line 2: it names the node 'N1'"),
        ([("n0", "n1", 1), (), ("n1", "n2", "about 2")], "edges.csv, line 4: its attribute 'about 2'"),
        ([("n0", "n1", 1), (), ("n1", "n2", "n/a")], "edges.csv, line 4: it lacks a number for length"),
    ],
)
def test_a_broken_edge_list_names_the_line(tmp_path, edges, message):
    folder = write_tables(graphs.write_club(tmp_path / "club"), {"edges.csv": [("source", "target", "length"), *edges]})
    with pytest.raises(UserError, match=message):
        read(tmp_path, folder, "edge_list", level="node", edge_floats="length")


@pytest.mark.parametrize("twin", ["Sky blue", "sky blue.", "sky\N{NO-BREAK SPACE}blue", "\uff53ky blue"])
def test_words_that_look_alike_are_doubted_even_across_splits(tmp_path, twin):
    recipe, records = graphs.coloured_recipe(tmp_path), graphs.coloured()
    assert not ready_for(recipe).task.warnings
    records[20]["nodes"][0]["colour"], records[21]["graph"]["kind"] = twin, "odd."
    write_lines(tmp_path / "graphs.jsonl", records)
    events = []
    ready_for(recipe, sink=events.append)
    labels, colours = (event.text for event in events if isinstance(event, WarningEvent))
    assert "labels have both 'odd' and 'odd.'" in labels and "node column 1" in colours and ascii(twin) in colours


@pytest.mark.parametrize(
    ("module", "form", "source", "extra"),
    [("rdkit", "smiles", {}, "smiles"), ("sqlalchemy", "table", {"table": "graphs"}, "sql")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, form, source, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"needs the extra: pip install '\.\[{extra}\]'"):
        read(tmp_path, write_lines(tmp_path / "a.jsonl", [{"smiles": "C"}]), form, source)


def test_check_says_what_a_pattern_matched_and_what_a_name_did_not(tmp_path):
    events = []
    ready_for(graphs.coloured_recipe(tmp_path, labels="flag_*", node_attributes="color"), sink=events.append)
    said = "\n".join(event.text for event in events)
    assert "18 sample(s) have the labels, in this order: flag_a, flag_b" in said
    assert "18 sample(s) have no node with a 'color'" in said


def test_direction_that_the_tokens_would_lose_is_noted(tmp_path):
    folder, events = graphs.write_club(tmp_path / "club"), []
    for source in ({"directed": False}, {}):
        ready_for(
            recipe_on(tmp_path, folder, "edge_list", (), source, level="node", type_slot=False), sink=events.append
        )
    assert sum("direction is lost" in event.text for event in events) == 1


def test_a_records_other_fields_are_named_and_those_of_its_edges_stop_the_job(tmp_path):
    records = [one | {"edge_weight": [0.5] * len(one["edge_attr"]), "solvent": "water"} for one in TABLE]
    path = write_lines(tmp_path / "t.jsonl", records)

    def prepared(**source):
        recipe, events = recipe_on(tmp_path, path, "table", ()), []
        recipe["data"]["train"][0] |= source
        return ready_for(recipe, sink=events.append).faults, said(events)

    (fault,), note = prepared()
    assert "`edge_weight` is not read" in fault and "fields not read: `solvent` (2, such as 'water')." in note
    assert not prepared(ignore=["edge_weight"])[0] and not prepared(fields={"edge_floats": "edge_weight"})[0]


def test_label_names_of_lists_edge_lists_and_ogbs_molecules(tmp_path):
    def names(path, form, **options):
        return list(read(tmp_path, path, form, **options)[0].task.fitted.label_names)

    lists = write_lines(tmp_path / "lists.jsonl", [TABLE[0] | {"y": None}, TABLE[1] | {"y": [0.5, 2]}])
    assert names(lists, "table", objective="regression") == ["y[0]", "y[1]"]
    cased = write_lines(tmp_path / "cased.jsonl", [TABLE[0] | {"NR-ER": 1, "NR-AhR": 0}])
    assert names(cased, "table", labels="nr-*") == ["NR-AhR", "NR-ER"]
    each = write_lines(tmp_path / "each.jsonl", [TABLE[0] | {"y": [0, 1, 0]}])
    assert names(each, "table", level="all_nodes") == ["y"]
    assert names(graphs.write_club(tmp_path / "club"), "edge_list", level="node") == ["label"]
    folder = write_tables(tmp_path / "set", OGB)
    assert names(folder, "ogb") == []
    before = ready_for(recipe_on(tmp_path, folder, "ogb", ())).inputs()
    write_tables(folder, {"mapping/mol.csv.gz": [('"Toxic, acute"', "smiles", "mol_id")]})
    assert names(folder, "ogb") == names(shutil.make_archive(folder, "zip", folder), "ogb") == ["Toxic, acute"]
    assert ready_for(recipe_on(tmp_path, folder, "ogb", ())).inputs() == before


def test_a_pattern_that_matches_other_labels_in_another_file_is_refused(tmp_path):
    for name in "bc":
        write_lines(tmp_path / f"{name}.jsonl", [TABLE[0] | {"is_a": 1, f"is_{name}": 0}])
    with pytest.raises(UserError, match=r"c\.jsonl has the labels is_a, is_c, but the training data has is_a, is_b"):
        read(tmp_path, tmp_path / "*.jsonl", "table", labels="is_*")


def test_descriptors_are_the_labels_of_plain_smiles(tmp_path):
    pytest.importorskip("rdkit")
    file = write_tables(tmp_path, {"new.smi": ["CCO", "c1ccccc1"]}) / "new.smi"
    ready, rows = read(tmp_path, file, "smiles", objective="regression", descriptors=["TPSA", "NumH[AD]*ors"])
    assert list(ready.task.fitted.label_names) == ["TPSA", "NumHAcceptors", "NumHDonors"]
    assert [row["labels"] for row in rows] == [[pytest.approx(20.23), 1, 1], [0, 0, 0]]
    for form, options, message in (
        ("smiles", {"objective": "regression", "descriptors": "MolLogp"}, "no 'MolLogp'.*MolLogP"),
        ("smiles", {"descriptors": "TPSA"}, "needs objective: regression"),
        ("table", {"objective": "regression", "descriptors": "TPSA"}, "is for the format smiles"),
    ):
        with pytest.raises(UserError, match=message):
            read(tmp_path, file, form, **options)
