"""OGB's binary and heterogeneous layouts, from files that its own writer makes or its own reader accepts."""

import os
import shutil

import numpy as np
import pytest
import torch
from pytest import approx

from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.cache.large import node_name, open_large
from raytune_vlm.tasks.graph.cache.store import open_stored
from raytune_vlm.tasks.graph.graph import MISSING, word_code
from raytune_vlm.tasks.graph.readers import folders, ogb_links
from tests import ogb_sets
from tests.graphs import SPLITS, content, read, recipe_on, rows_of, write_lines, write_tables
from tests.harness import fit, join_group, ready_for, said
from tests.ogb_sets import biokg, evaluate, mag, papers, save


@pytest.fixture(params=["binary", "text"])
def typed(request, tmp_path):
    """Writes a heterogeneous set."""
    if request.param == "text":
        return lambda name, *parts: ogb_sets.save_as_text(tmp_path / "set", *parts)
    return lambda name, *parts: save(tmp_path, name, *parts)


def prepared(tmp_path, folder, level, **options):
    ready = ready_for(recipe_on(tmp_path, folder, "ogb", level=level, **options))
    return ready, open_large(ready.task.cache, rows_of(ready)[0]["large"])


def arcs(large):
    names = [[node_name(large.arrays, node) for node in edge] for edge in large.graph.edges.tolist()]
    return [f"{a} {'-' if both else '>'} {b}" for (a, b), both in zip(names, large.graph.two_way, strict=True)]


def labelled(ready, split):
    return [(row["id"], *row["labels"]) for row in rows_of(ready, split)]


def test_a_binary_set_of_graphs_equals_the_same_graphs_as_a_table(tmp_path):
    chain = {"edge_index": [[0, 1, 1], [1, 0, 2]], "node_feat": [[5], [6], [5]], "edge_feat": [[1], [1], [2]]}
    pair = {"edge_index": [[0, 1], [1, 0]], "node_feat": [[6], [7]], "edge_feat": [[3], [3]]}
    saved = [{k: np.array(v) for k, v in one.items()} | {"num_nodes": len(one["node_feat"])} for one in (chain, pair)]
    splits = {"train": np.array([1]), "valid": np.array([0]), "test": np.array([], float)}
    folder = save(tmp_path, "ogbg-toy", saved, splits, np.array([[1, np.nan], [0, 1]]))
    table = write_lines(tmp_path / "table.jsonl", [chain | {"y": [1, None]}, pair | {"y": [0, 1]}])
    expected = [content(row) for row in read(tmp_path, table, "table")[1]]
    assert expected[0][0]["two_way"] == [True, False]
    for path in (folder, shutil.make_archive(folder, "zip", folder)):
        assert [content(row) for row in read(tmp_path, path, "ogb")[1]] == expected
    assert [content(row) for row in read(tmp_path, folder, "ogb", {"split": "valid"})[1]] == expected[:1]


@pytest.mark.parametrize("splits_as_text", [False, True])
def test_papers_keep_their_direction_and_those_without_a_label_are_listed(tmp_path, splits_as_text):
    graphs, splits, labels = papers()
    folder = save(tmp_path, "ogbn-papers", graphs, splits, labels)
    if splits_as_text:  # as ogbn-papers100M is shipped
        (folder / "split/time/split_dict.pt").unlink()
        write_tables(folder, {f"split/time/{name}.csv.gz": nodes for name, nodes in splits.items()})
    ready, large = prepared(tmp_path, folder, "node")
    assert arcs(large) == ["0 - 1", "2 > 1", "3 > 2", "4 > 0", "5 > 4"]
    np.testing.assert_equal([large.graph.node_values, large.graph.node_floats], [*graphs[0].values()][2:])
    assert [labelled(ready, split) for split in SPLITS] == [[("4", 2), ("0", 0), ("1", 1)], [("3", 2)], [("3", 2)]]
    assert [(one["record"], one["reason"]) for one in ready.rejects] == [(n, "its label is blank") for n in (3, 6)]
    assert not ready.faults
    assert prepared(tmp_path, folder, "node", source={"directed": False})[1].graph.two_way.tolist() == [True] * 5


def test_types_features_labels_and_splits_of_a_heterogeneous_graph(tmp_path, typed):
    events, folder = [], typed("ogbn-mag", *mag())
    ready, large = prepared(tmp_path, folder, "node")
    assert arcs(large) == [
        *("Author:0 > paper:0", "Author:1 > paper:0", "Author:1 > paper:4"),
        *("paper:0 > paper:1", "paper:3 > paper:1", "paper:4 > paper:2"),
    ]
    author, paper, venue = map(word_code, ("Author", "paper", "venue"))
    years = [[paper, year] for year in range(2010, 2015)]
    assert large.graph.node_values.tolist() == [[author, MISSING]] * 2 + years + [[venue, MISSING]]
    assert (4 * large.graph.node_floats).ravel().tolist() == [0] * 4 + [*range(10)] + [0] * 2
    writes, cites = word_code("Author___writes___paper"), word_code("paper___cites___paper")
    assert large.graph.edge_values.tolist() == [[1, writes]] * 3 + [[0, cites]] * 3
    expected = [[("paper:3", 9), ("paper:0", 7), ("paper:1", 8)], [("paper:2", 7)], [("paper:4", 8)]]
    assert [labelled(ready, split) for split in SPLITS] == expected
    assert {"node#0#venue", "edge#1#paper___cites___paper"} <= {*ready.task.fitted.vocabulary.tokens}
    ready_for(ready.recipe.to_dict(), sink=events.append)
    assert "not read" not in said(events)


def test_types_share_the_columns_of_an_attribute_only_where_their_tables_are_alike(tmp_path, typed):
    graphs, splits, labels = mag()
    graphs[0]["node_feat_dict"] |= {"Author": np.array([[3], [4]]), "venue": np.array([[0.5, 9.5]], "f")}
    graphs[0]["edge_weight"] = {("paper", "cites", "paper"): np.array([[0.5], [1.5], [2.5]], "f")}
    graph = prepared(tmp_path, typed("ogbn-mag", graphs, splits, labels), "node")[1].graph
    assert graph.node_values[:, 1].tolist() == [3, 4] + [MISSING] * 6
    assert graph.node_floats[[0, 3, 7]].tolist() == [[0, 0], [0.5, 0.75], [0.5, 9.5]]
    assert graph.edge_floats.ravel().tolist() == [0, 0, 0, 0.5, 1.5, 2.5]


def test_triples_and_their_negatives_are_numbered_within_their_types(tmp_path, typed):
    folder = typed("ogbl-biokg", *biokg())
    ready, large = prepared(tmp_path, folder, "edge")
    assert arcs(large)[2:] == ["drug:2 > disease:3", "protein:0 - protein:1", "protein:4 > protein:5"]
    rows = rows_of(ready, "validation")
    assert [[row["id"] for row in rows if row["query"] == query] for query in range(4)] == [
        ["drug:3 disease:4", "drug:0 disease:4", "drug:1 disease:4"],
        ["protein:2 protein:3", "protein:5 protein:3", "protein:4 protein:3"],
        ["drug:3 disease:4", "drug:3 disease:1", "drug:3 disease:2"],
        ["protein:2 protein:3", "protein:2 protein:0", "protein:2 protein:1"],
    ]
    assert [(*row["labels"], row["relation"]) for row in rows] == [(y, r) for r in (0, 1) for y in (1, 0, 0)] * 2
    rng, edge = np.random.default_rng(0), rows[0]["targets"]
    for local in (False, True):
        drawn = [[node_name(large.arrays, n) for n in large.negative(edge, 0, local, rng)[0]] for _ in range(150)]
        assert {head for head, _ in drawn} == {f"drug:{n}" for n in range(4)}
        assert {tail for _, tail in drawn} == {f"disease:{n}" for n in range(5)}
    sample = rows_of(prepared(tmp_path, folder, "edge", ranked_edges=1)[0], "validation")
    whole = [[(row["id"], row["relation"]) for row in rows if row["query"] % 2 == at] for at in (0, 1)]
    assert [(row["id"], row["relation"]) for row in sample] in whole


def test_a_run_on_each_kind_of_set_reports_what_ogbs_evaluator_makes_of_its_predictions(tmp_path, home):
    join_group(home)
    graphs, splits, labels = mag()
    folder = save(tmp_path, "ogbn-mag", graphs, splits | {"valid": {"paper": np.arange(5)}}, labels)
    run = fit(recipe_on(tmp_path, folder, "ogb", level="node"))
    guesses = np.array([[one["prediction"]] for one in run.predictions()])
    assert run.result["after"]["accuracy"] == approx(
        evaluate("ogbn-mag", y_true=labels["paper"], y_pred=guesses)["acc"]
    )
    run = fit(recipe_on(tmp_path, save(tmp_path, "ogbl-biokg", *biokg()), "ogb", level="edge", identity_group=0))
    scores = torch.tensor([one["prediction"] for one in run.predictions()], dtype=torch.float64).reshape(4, 3)
    theirs = evaluate("ogbl-biokg", y_pred_pos=scores[:, 0], y_pred_neg=scores[:, 1:])
    assert [run.result["after"][name] for name in ("mrr", "hits_at_1")] == approx(
        [float(theirs[name].mean()) for name in ("mrr_list", "hits@1_list")]
    )


def test_shared_negatives_of_a_binary_set_and_what_has_no_use_is_named(tmp_path):
    edges, events = papers()[0][0]["edge_index"].T, []
    held = {"edge": np.array([[3, 5]]), "edge_neg": np.array([[0, 3], [2, 5]]), "year": np.array([2020])}
    folder = save(tmp_path, "ogbl-toy", papers()[0], {"train": {"edge": edges}, "valid": held, "test": held})
    np.savez(folder / "raw/extra.npz", sizes=[1])
    ready = ready_for(recipe_on(tmp_path, folder, "ogb", level="edge"), sink=events.append)
    assert labelled(ready, "validation") == [("3 5", 1), ("0 3", 0), ("2 5", 0)]
    assert "these are not read: 'year' of the splits, raw/extra.npz" in said(events)
    assert open_stored(ready.task.cache, rows_of(ready)[0]["large"]).arrays["targets.train"].tolist() == edges.tolist()
    with pytest.raises(UserError, match="ranked_edges needs a set that gives each edge negatives"):
        prepared(tmp_path, folder, "edge", ranked_edges=1)


def resave(name, **changes):
    def change(folder):
        with np.load(file := folder / f"raw/{name}.npz") as saved:
            arrays = {key: value for key, value in ({**saved} | changes).items() if value is not None}
        np.savez(file, **arrays)

    return change


def resplit(make, valid):
    splits = make()[1]
    given = {k: v for k, v in (splits["valid"] | valid).items() if v is not None} if make is biokg else valid
    return lambda folder: torch.save(splits | {"valid": given}, folder / "split/time/split_dict.pt")


def cut(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


FAULTS = [
    (papers, resave("data", node_year=np.arange(5)), "'node_year' has 5 rows, but there are 6 nodes"),
    (papers, resave("data", node_year=np.array([{}] * 6)), "not a NumPy archive of numbers"),
    (papers, resave("data", node_year=np.array(["a"] * 6)), "'node_year' is not an array of numbers"),
    (papers, resave("data", edge_index=np.zeros((6, 2), int)), r"of shape \[2, n\]"),
    (papers, resave("data", num_edges_list=None), "lacks 'num_edges_list'"),
    (papers, resave("data", num_edges_list=[5]), "do not agree"),
    (papers, resave("data", num_nodes_list=[10**11], node_year=None, node_feat=None), "there are 100000000000 nodes"),
    (papers, resave("node-label", other=np.arange(6)), "must hold one array"),
    (papers, cut("raw/data.npz"), "not a NumPy archive"),
    (papers, cut("split/time/split_dict.pt"), "not a dictionary of plain arrays"),
    (papers, lambda folder: os.truncate(folder / "raw/data.npz", 2**32 + 1), "data.npz is over 4 GiB"),
    (papers, lambda folder: write_tables(folder, {"raw/edge.csv": [(0, 1)]}), "has both"),
    (papers, resplit(papers, np.arange(6) > 2), "must be whole numbers .* not bool"),
    (papers, resplit(papers, np.array([1.5])), "must hold whole numbers"),
    (papers, resplit(papers, np.array([6])), "outside 0 to 5"),
    (papers, resplit(papers, os.getcwd), "nothing else is unpickled"),
    (papers, resplit(papers, np.array([os.getcwd], object)), "nothing else is unpickled"),
    (papers, resplit(papers, {"edge": np.array([[0, 1]])}), "is a set of links"),
    (mag, resave("num_nodes_dict", venue=[10**11]), "above the limit of 100,000,000"),
    (mag, resave("num_nodes_dict", Author=[1]), "names node 1 of 'Author', which has 1"),
    (mag, resave("num_edges_dict", paper___cites___paper=[2]), "do not agree"),
    (mag, resave("node_year", papers=np.arange(5)), "no type 'papers'"),
    (mag, resave("node-label", Author=np.array([[0], [1]])), "a model learns those of one type"),
    (mag, resave("edge_reltype", paper___cites___paper=None), "does not for 'paper___cites___paper'"),
    (mag, resplit(mag, np.array([2])), "must give the nodes of each type apart"),
    (mag, resplit(mag, {"paper": np.array([5])}), "names node 5 of 'paper', which has 5"),
    (biokg, resplit(biokg, {"head_neg": np.array([[0, 4], [0, 4]])}), "`head_neg` names node 4 of 'drug'"),
    (biokg, resplit(biokg, {"tail_neg": np.array([[0, 1]])}), r"`tail_neg` must be whole numbers of shape \[2, 2\]"),
    (biokg, resplit(biokg, {"head_type": None}), "needs `head_type` and `tail_type`"),
    (biokg, resplit(biokg, {"head_type": ["drug"]}), "must name a type for each"),
    (biokg, resplit(biokg, {"tail_type": np.array(["disease", "gene"], object)}), "no type 'gene'"),
    (biokg, resplit(biokg, {"edge_neg": np.array([[0, 1]])}), "`edge_neg` has no relations or types"),
    (biokg, lambda folder: (folder / "raw/edge_reltype.npz").unlink(), "have no edge_reltype"),
]


@pytest.mark.parametrize(("make", "change", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_what_would_be_misread_is_refused(tmp_path, make, change, message):
    change(folder := save(tmp_path, "ogbl-toy" if make is biokg else "ogbn-toy", *make()))
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, folder, "edge" if make is biokg else "node")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("triplet-type-list", [("paper", "cites", "paper")], "does not list the edges in raw/relations/author___"),
        ("num-node-dict", [("paper", "Author"), (5, "")], "must name the types of node on one line"),
        ("num-node-dict", [("paper", "Paper"), (5, 2)], "names a type twice"),
        ("nodetype-has-label", [("paper", "venue"), (True, True)], "lacks raw/node-label/venue/node-label.csv.gz"),
        ("relations/paper___cites___paper/num-edge-list", [2], "num-edge-list and edge do not agree"),
    ],
)
def test_text_tables_that_disagree_are_refused(tmp_path, name, rows, message):
    folder = write_tables(ogb_sets.save_as_text(tmp_path / "set", *mag()), {f"raw/{name}.csv.gz": rows})
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, folder, "node")


def test_limits_hold_for_what_is_unpacked_or_multiplied_out(tmp_path, monkeypatch):
    monkeypatch.setattr(ogb_links, "MAX_PAIRS", 11)
    folder = save(tmp_path, "ogbl-biokg", *biokg())
    with pytest.raises(UserError, match=r"has 12 pairs to score.*ranked_edges"):
        prepared(tmp_path, folder, "edge")
    assert len(rows_of(prepared(tmp_path, folder, "edge", ranked_edges=1)[0], "test")) == 6
    monkeypatch.setattr(folders, "FILE_LIMIT", 10_000)
    graphs, splits, labels = papers()
    graphs[0]["node_feat"] = np.zeros((6, 1000), "f")
    with pytest.raises(UserError, match=r"data\.npz is over 4 GiB unpacked"):
        prepared(tmp_path, save(tmp_path, "ogbn-wide", graphs, splits, labels), "node")
    graphs, splits, labels = mag()
    graphs[0]["num_nodes_dict"]["venue"] = 2000
    with pytest.raises(UserError, match="with a row for every type, is over"):
        prepared(tmp_path, save(tmp_path, "ogbn-mag", graphs, splits, labels), "node")
