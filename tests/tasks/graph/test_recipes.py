"""The ready recipes run on small stand-ins, and what an earlier release stored of a graph run still opens."""

import json
import math
import shutil

import pytest
from pytest import approx

from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.graph.fit.fitting import Fitted
from raytune_vlm.training.folder import RunFolder
from tests import graphs
from tests.harness import ROOT, fit, join_group, ready_for, said


@pytest.fixture(autouse=True)
def group(home):
    join_group(home)


def write_ogb_chains(folder):
    """Chains of 2 to 6 nodes, labelled by the parity of their place."""
    sizes = [2 + at % 5 for at in range(24)]
    raw = {"edge": [(n, n + 1) for size in sizes for n in range(size - 1)], "graph-label": [0, 1] * 12}
    raw |= {"num-node-list": sizes, "num-edge-list": [size - 1 for size in sizes]}
    raw["node-feat"] = [at % 2 for at, size in enumerate(sizes) for _ in range(size)]
    splits = {"train": range(16), "valid": range(16, 20), "test": range(20, 24)}
    graphs.write_tables(folder, {f"split/scaffold/{name}.csv.gz": rows for name, rows in splits.items()})
    return graphs.write_tables(folder, {f"raw/{name}.csv.gz": rows for name, rows in raw.items()})


def write_citations(folder):
    """A ring with chords in Cora's layout."""
    content = [(100 + n, n % 2, n % 3, "ABC"[n % 3]) for n in range(30)]
    cites = [(100 + n, 100 + (n + step) % 30) for n in range(30) for step in (1, 3)]
    return graphs.write_tables(folder, {"a.content": content, "a.cites": cites})


def write_molecules(folder):
    pytest.importorskip("rdkit")
    molecules = [start + "C" * length + end for start in ("C", "c1ccccc1") for length in range(12) for end in "CONFS"]
    return graphs.write_tables(folder, {"molecules.csv": ["smiles", *molecules]}) / "molecules.csv"


def run_recipe(file, folder, *changes):
    """Only its data and its length are changed."""
    data = load_recipe(file).data
    writers = {"ogb": write_ogb_chains, "edge_list": write_citations, "smiles": write_molecules}
    path = writers[data.train[0].format](folder / "data")
    paths = [f"data.{split}.0.path={path}" for split in graphs.SPLITS if getattr(data, split)]
    own = [f"data.cache={folder}/cache", f"output={folder}/run", "train.max_steps=3", "eval.every=3"]
    return fit(load_recipe(file, [*paths, *own, *changes]).to_dict())


@pytest.mark.parametrize("file", sorted(ROOT.glob("pipelines/graph-*.yaml")), ids=lambda file: file.stem)
def test_each_ready_recipe_trains(file, tmp_path):
    result, recipe = run_recipe(file, tmp_path).result, load_recipe(file)
    assert (result["status"], result["steps"]) == ("finished", 3)
    assert result["after"]["loss"] != result["before"]["loss"]
    assert math.isfinite(result["test" if recipe.data.test else "after"][recipe.train.best_metric or "loss"])
    if recipe.graph.pretrains:  # its heading says that another recipe can start from it
        start = f"model.init_from={next(tmp_path.glob('run-*'))}"
        assert run_recipe(file.with_stem("graph-classification"), tmp_path, start).result["status"] == "finished"
    if recipe.graph.descriptors:
        start, data = next(tmp_path.glob("run-*")), tmp_path / "data/molecules.csv"
        graphs.write_tables(data.parent, {data.name: [("smiles", "y"), *(("C" * n, n) for n in range(1, 41))]})
        sources = [f"data.{split}=[{{path: {data}, format: smiles}}]" for split in graphs.SPLITS]
        run = run_recipe(file.with_stem("graph-regression"), tmp_path, f"model.init_from={start}", *sources)
        assert run.loop.task.start.shape["num_hidden_layers"] == recipe.model.layers
        assert run.result["after"]["rmse"] != run.result["before"]["rmse"]


@pytest.mark.parametrize("name", ["graphs", "links"])
def test_a_version_1_run_is_recognised_and_resumes_to_the_same_losses(tmp_path, name):
    """It stopped at step 2. Its shards, split, vocabulary, walks and negatives are made anew, and must be the same."""
    folder = shutil.copytree(ROOT / "tests/stored/graph-v1", tmp_path / "v1")
    recipe, stored = load_recipe(folder / f"{name}.yaml"), RunFolder(str(folder / name))
    ready_for(recipe).require_same_run()
    run, expected = fit(recipe.to_dict(), f"output={stored.uri}"), json.loads((folder / "expected.json").read_text())
    assert "Resuming from step 2" in said(run.events)
    assert run.curve() == approx(expected[name]["losses"], abs=1e-4)
    assert [one["prediction"] for one in run.predictions()] == approx(expected[name]["predictions"], abs=1e-4)
    if name == "graphs":
        saved = Fitted.read(str(folder / "model"), recipe.graph)
        assert saved.files() == trained_recipe(run.folder)[0].make_task().fitted.files()


def test_a_version_1_model_opens_and_predicts_the_same(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/graph-v1", tmp_path / "v1")
    recipe = load_recipe(folder / "graphs.yaml", [f"model.name={folder}/model", "data.split_method=rank"])
    assert recipe.make_task().labels.classes == ["even", "odd"]
    assert recipe.make_task().reference({"labels": []}) == {"target": None}  # it has no names for its labels
    expected = json.loads((folder / "expected.json").read_text())["graphs"]
    assert fit(recipe.to_dict(), "train.max_steps=1").result["before"] == approx(expected["after"], abs=1e-4)
