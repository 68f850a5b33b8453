"""What `preview`, the report and `check` are told about graphs; and the demo."""

import math

import networkx as nx
import numpy as np
import pytest
from pytest import approx

from raytune_vlm import check
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.graph import scores
from raytune_vlm.tasks.graph.labels import Labels
from raytune_vlm.tasks.graph.pages import drawing
from raytune_vlm.tasks.graph.readers import molecules
from raytune_vlm.tasks.graph.task import GraphTask
from raytune_vlm.tasks.graph.tokenising.vocabulary import INDEX, PAD
from raytune_vlm.tasks.protocol import Sample
from tests import graphs
from tests.harness import fit, join_group, ready_for


def samples_of(ready, split="train"):
    return [Sample(row, (0, 0, 0, at), None) for at, row in enumerate(graphs.rows_of(ready, split))]


def marks_of(view, shape):
    assert all(0 <= value <= 1 for mark in view.figures[0].marks for value in mark.at)
    return [mark for mark in view.figures[0].marks if mark.shape == shape]


def words_of(pieces, *kinds):
    return " ".join(piece.text for piece in pieces if piece.kind in kinds).split()


@pytest.mark.parametrize("tokens", ["stacked", "long", "flat"])
@pytest.mark.parametrize("objective", ["classification", "next_token", "masked"])
def test_a_view_has_the_tokens_and_labels_that_training_gets(tmp_path, objective, tokens):
    ready = ready_for(graphs.coloured_recipe(tmp_path, objective=objective, tokens=tokens))
    names = ready.task.fitted.vocabulary.tokens
    for sample, record in zip(samples_of(ready), graphs.coloured()[:8], strict=False):
        view, arrays = ready.task.view(sample), ready.task.collate([sample], 999, True)[0].arrays
        given, wanted = (
            [names[one] for one in np.ravel(arrays.get(key, [])) if one != PAD] for key in ("tokens", "label_ids")
        )
        closing = ["<eos>"] * (objective == "next_token" and tokens == "flat")
        assert words_of(view.passages["Tokens"], "given", "trained") == given + closing
        title = {"classification": "Label", "next_token": "Tokens", "masked": "To be restored"}[objective]
        assert words_of(view.passages[title], "trained") == (wanted or [record["graph"]["kind"]])


def test_the_arrows_follow_the_tokens_from_node_to_node(tmp_path):
    ready, jumped = ready_for(graphs.coloured_recipe(tmp_path, level="all_nodes", labels="busy")), 0
    for sample, record in zip(samples_of(ready), graphs.coloured(), strict=False):
        view, rows = ready.task.view(sample), ready.task.collate([sample], 999, True)[0].arrays["tokens"][:-1]
        nodes, arrows = marks_of(view, "node"), marks_of(view, "arrow")
        assert view == ready.task.view(sample) and len(marks_of(view, "line")) == len(record["edges"])
        assert [node.hint for node in nodes] == [f"{one['colour']}, {one['mass']:g}" for one in record["nodes"]]
        ends = [min(nodes, key=lambda node: math.dist(node.at, arrow.at[2:])).label for arrow in arrows]
        assert ends == [str(row[0] - INDEX) for row in rows[1:]]
        assert [arrow.label for arrow in arrows] == [str(step) for step in range(1, len(rows))]
        jumps = sum(arrow.role == "prediction" for arrow in arrows)
        assert jumps == nx.number_connected_components(nx.node_link_graph(record)) - 1
        for node, one in zip(nodes, record["nodes"], strict=True):
            assert f"{node.label}: {one['busy']}" in view.passages["Label"][0].text.split("  ")
        jumped += jumps
    assert jumped
    busy = [node["busy"] for node in record["nodes"]]
    shown = ready.task.illustrate(sample, {"target": busy, "prediction": [1 - busy[0], *busy[1:]]})
    assert [node.role for node in marks_of(shown, "node")] == ["prediction"] + ["context"] * (len(busy) - 1)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_the_targets_of_a_large_graph_are_marked(tmp_path, level):
    ready = ready_for(graphs.recipe_on(tmp_path, graphs.write_club(tmp_path / "club"), "edge_list", level=level))
    for sample in samples_of(ready)[:6]:
        view, rows = ready.task.view(sample), ready.task.collate([sample], 999, True)[0].arrays["tokens"]
        marked = {int(node.label) for node in marks_of(view, "node") if node.role == "target"}
        assert marked == set(rows[-len(sample.row["targets"]) :, 0] - INDEX)
        assert view.passages["Label"][0].text == str(ready.task.reference(sample.row)["target"])
        assert sum(node.role == "target" for node in marks_of(ready.task.illustrate(sample, {}), "node")) == len(marked)


def test_a_big_graph_is_cut_and_says_so_and_a_tiny_one_is_whole(tmp_path):
    sizes = [nx.path_graph(300), nx.complete_graph(21), nx.empty_graph(1), nx.DiGraph([(0, 0), (1, 0)])]
    records = [nx.node_link_data(graph) | {"y": at % 2} for at, graph in enumerate(sizes)]
    ready, _ = graphs.read(tmp_path, graphs.write_lines(tmp_path / "sizes.jsonl", records), "node_link", scope=512)
    path, dense, single, _ = map(ready.task.view, samples_of(ready))
    assert len(marks_of(path, "node")) <= drawing.MAX_NODES and "of 300 nodes" in path.figures[0].caption
    assert len(marks_of(dense, "arrow")) == drawing.MAX_STEPS and "120 of 210 edges" in dense.figures[0].caption
    assert [mark.at for mark in single.figures[0].marks] == [[0.5, 0.5]]
    assert len(marks_of(ready.task.illustrate(samples_of(ready)[3], {}), "arrow")) == 1


@pytest.mark.parametrize("graph", [nx.cycle_graph(12), nx.star_graph(14), nx.grid_2d_graph(5, 5), nx.empty_graph(9)])
def test_a_layout_keeps_nodes_apart_and_edges_alike(graph):
    edges = np.array(nx.convert_node_labels_to_integers(graph).edges, int).reshape(-1, 2)
    points = drawing.lay_out(len(graph), edges)
    apart = np.linalg.norm(points[:, None] - points, axis=2)
    assert (apart + np.eye(len(graph))).min() > 0.1
    assert all(apart[a, b] < 1.3 * apart[tuple(edges.T)].min() for a, b in edges)


def test_a_molecule_is_illustrated_with_its_elements(tmp_path):
    (tmp_path / "m.csv").write_text("smiles,label\nClCO,1\nN,0\n")
    ready, _ = graphs.read(tmp_path, tmp_path / "m.csv", "smiles")
    assert [node.label for node in marks_of(ready.task.illustrate(samples_of(ready)[0], {}), "node")] == [
        "Cl",
        "C",
        "O",
    ]
    assert ready.task.illustrate(samples_of(ready)[0], {}).figures[0].caption.endswith("the probability of 1.")
    table = molecules.rdkit().GetPeriodicTable()
    assert all(molecules.element(number - 1) == table.GetElementSymbol(number) for number in range(1, 113))


TWO = Labels(kind="single", columns=1, outputs=2, classes=["no", "yes"])
SIZES = Labels(kind="regression", columns=2, outputs=2, mean=[0, 0], deviation=[1, 100])


@pytest.mark.parametrize(
    ("labels", "level", "prediction", "target", "expected"),
    [
        (TWO, "graph", 0.8, "yes", 0.8),
        (TWO, "edge", 0.8, "no", 0.2),
        (TWO, "node", 0.8, "never seen", 0),
        (TWO, "graph", None, "yes", -math.inf),
        (TWO, "all_nodes", [0.9, 0.5, 0.3], ["yes", None, "no"], 0.8),
        (Labels(kind="single", columns=1, outputs=3, classes=[1, 2, 3]), "graph", 2, 2, 1),
        (Labels(kind="multi", columns=3, outputs=3), "graph", [0.9, 0.5, 0.3], [1, None, 0], 0.8),
        (SIZES, "graph", [1, 300], [2, 0], -2),
        (Labels(kind="clustering", columns=1, outputs=2), "all_nodes", [0, 0, 0], [5, 5, 6], 0.5),
        (None, "graph", 1.5, None, -1.5),
    ],
)
def test_the_merit_of_one_prediction(labels, level, prediction, target, expected):
    assert scores.sort_key({"prediction": prediction, "target": target}, labels, level) == approx(expected)


def shared_rows(recipe):
    return check(recipe)["overlap"]["validation"]


def test_splits_share_a_subject_only_where_they_share_a_graph_or_a_place_in_one(tmp_path):
    records = graphs.coloured()
    records[20] = records[3] | {"id": "again", "split": "validation", "graph": records[4]["graph"]}
    file = graphs.write_lines(tmp_path / "twice.jsonl", records)
    assert shared_rows(graphs.recipe_on(tmp_path, file, "node_link", labels="kind", node_floats="mass")) == 1
    club, other = graphs.write_club(tmp_path / "club"), graphs.write_club(tmp_path / "other")
    graphs.write_tables(other, {"edges.csv": [("source", "target"), ("n0", "n33")]})
    assert shared_rows(graphs.recipe_on(tmp_path, club, "edge_list", level="edge")) == 0
    recipe = graphs.recipe_on(tmp_path, club, "edge_list", level="node")
    assert shared_rows(recipe) == 0
    recipe["data"]["validation"][0]["split"] = None
    assert shared_rows(recipe) == 27
    recipe["data"]["validation"][0]["path"] = str(other)
    assert shared_rows(recipe) == 0


def test_the_demo_learns_what_only_edges_tell_and_its_footprint_is_its_model(home, tmp_path):
    join_group(home)
    (tmp_path / "data").mkdir()
    (tmp_path / "demo.yaml").write_text(GraphTask.write_demo(tmp_path))
    recipe = load_recipe(tmp_path / "demo.yaml", [f"data.cache={tmp_path}/cache"]).to_dict()
    run = fit(recipe, "train.epochs=2")
    assert run.result["before"]["accuracy"] < 0.6 and run.result["after"]["accuracy"] > 0.85
    size = run.loop.task.footprint()
    assert (size.frozen, size.trainable) == (0, sum(weight.numel() for weight in run.weights().values()))
    adapting = ready_for(recipe, f"model.init_from={run.folder}", "lora.rank=2").task.footprint()
    assert adapting.trainable == 2 * 2 * (4 * (64 + 64) + 3 * (64 + 128)) + 2 * 64
    assert adapting.frozen == size.trainable - 2 * 64
    assert np.mean([run.loop.task.sort_key(one) for one in run.predictions()]) > 0.75
