"""The metrics equal those of OGB's evaluators."""

import math

import numpy as np
import pytest
from pytest import approx

from raytune_vlm.tasks.graph.labels import Labels
from raytune_vlm.tasks.graph.scores import score
from tests.ogb_sets import evaluate as ogb
from tests.ogb_sets import imported

BINARY = Labels(kind="single", columns=1, outputs=2, classes=[0, 1])


@pytest.fixture
def rng():
    return np.random.RandomState(0)


def ours(labels, truth, guess, level="graph", queries=None):
    guesses = (guess[:, 0] if labels.columns == 1 else guess).tolist()
    rows = zip(labels.targets(truth.astype(float), {}), guesses, queries or [None] * len(truth), strict=True)
    return score([{"target": t, "prediction": g, "query": q} for t, g, q in rows], labels, level)


@pytest.mark.parametrize(
    ("name", "columns", "theirs", "metric"),
    [
        ("ogbg-molhiv", 1, "rocauc", "roc_auc"),
        ("ogbg-moltox21", 12, "rocauc", "roc_auc"),
        ("ogbg-molpcba", 128, "ap", "average_precision"),
        ("ogbn-proteins", 112, "rocauc", "roc_auc"),
    ],
)
def test_labels_with_gaps_ties_and_a_column_of_one_class(rng, name, columns, theirs, metric):
    truth, guess = rng.randint(2, size=(60, columns)).astype(float), rng.rand(60, columns).round(1)
    truth[:, 1:2] = 0
    truth[rng.rand(*truth.shape) < 0.2] = np.nan
    labels = BINARY if columns == 1 else Labels(kind="multi", columns=columns, outputs=columns)
    assert ours(labels, truth, guess)[metric] == approx(ogb(name, y_true=truth, y_pred=guess)[theirs], abs=1e-12)


def test_regression_and_accuracy(rng):
    truth, guess = rng.randn(2, 50, 1)
    found = ours(Labels(kind="regression", columns=1, outputs=1), truth, guess)
    assert found["rmse"] == approx(ogb("ogbg-molesol", y_true=truth, y_pred=guess)["rmse"], abs=1e-12)
    mae = imported("lsc").PCQM4Mv2Evaluator().eval({"y_true": truth[:, 0], "y_pred": guess[:, 0]})
    assert (found["mae"], found["mse"]) == approx((mae["mae"], found["rmse"] ** 2), abs=1e-12)
    truth, guess = rng.randint(3, size=(2, 50, 1))
    found = ours(Labels(kind="single", columns=1, outputs=3, classes=[0, 1, 2]), truth, guess, "node")
    assert found == approx({"accuracy": ogb("ogbn-products", y_true=truth, y_pred=guess)["acc"]})


@pytest.mark.parametrize(("name", "k"), [("ogbl-ppa", 100), ("ogbl-collab", 50), ("ogbl-ddi", 20)])
@pytest.mark.parametrize("negatives", [10, 400])
def test_hits_among_shared_negatives(rng, name, k, negatives):
    edges, others = np.sqrt(rng.rand(80)).round(2), rng.rand(negatives).round(2)
    found = ours(BINARY, np.arange(80 + negatives)[:, None] < 80, np.append(edges, others)[:, None], "edge")
    assert found[f"hits_at_{k}"] == approx(ogb(name, y_pred_pos=edges, y_pred_neg=others)[f"hits@{k}"])


@pytest.mark.parametrize("dataset", ["ogbl-citation2", "ogbl-biokg"])
@pytest.mark.parametrize("highest", [1, 0], ids=["some ties", "all tied"])
def test_ranks_among_each_querys_own_negatives(rng, dataset, highest):
    import torch

    guess = rng.rand(40, 21).round(1) * highest
    theirs = ogb(dataset, y_pred_pos=torch.tensor(guess[:, 0]), y_pred_neg=torch.tensor(guess[:, 1:]))
    queries, places = np.divmod(np.arange(guess.size), 21)
    found = ours(BINARY, places[:, None] == 0, guess.reshape(-1, 1), "edge", queries.tolist())
    for mine, name in (("mrr", "mrr"), ("hits_at_1", "hits@1"), ("hits_at_3", "hits@3"), ("hits_at_10", "hits@10")):
        assert found[mine] == approx(float(theirs[f"{name}_list"].mean()), abs=1e-6)


def test_missing_labels_count_in_neither_rmse_nor_accuracy(rng):
    truth, guess = rng.randn(2, 50, 12)
    truth[rng.rand(*truth.shape) < 0.3] = np.nan
    evaluator = imported("graphproppred").Evaluator("ogbg-molesol")
    evaluator.num_tasks = 12  # none of its sets has several numbers
    found = ours(Labels(kind="regression", columns=12, outputs=12), truth, guess)
    assert found["rmse"] == approx(evaluator.eval({"y_true": truth, "y_pred": guess})["rmse"], abs=1e-12)
    truth, guess = np.where(np.isnan(truth[:, :1]), np.nan, rng.randint(3, size=(50, 1))), rng.randint(3, size=(50, 1))
    found = ours(Labels(kind="single", columns=1, outputs=3, classes=[0, 1, 2]), truth, guess, "node")
    assert found == approx({"accuracy": ogb("ogbn-papers100M", y_true=truth, y_pred=guess)["acc"]})


def test_the_auc_of_links_with_ties(rng):
    edges, others = np.sqrt(rng.rand(30)).round(1), rng.rand(50).round(1)
    found = ours(BINARY, np.arange(80)[:, None] < 30, np.append(edges, others)[:, None], "edge")
    assert found["roc_auc"] == approx(ogb("ogbl-vessel", y_pred_pos=edges, y_pred_neg=others)["rocauc"])


def test_clusters_that_are_unsplit_and_pure():
    graph = {"target": ["a", "a", "b", "b", "c", None], "prediction": [0, 0, 0, 1, 2, 2]}
    found = score([graph], Labels(kind="clustering", columns=1, outputs=3), "all_nodes")
    assert found == approx({"cluster_recall": 2 / 3, "cluster_precision": 2 / 3})


def test_one_class_alone_gives_no_auc_and_an_unseen_class_is_wrong():
    found = score([{"target": 1, "prediction": 0.9}, {"target": 1, "prediction": 0.2}], BINARY, "graph")
    assert found["accuracy"] == 0.5 and math.isnan(found["roc_auc"])
    assert score([{"target": 7, "prediction": 0.1}], BINARY, "graph")["accuracy"] == 0
