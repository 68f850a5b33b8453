"""What earlier releases stored still opens. Each folder in stored/ is named for its format or its release."""

import json
import shutil

import mlflow
import pytest
from pytest import approx

import raytune_vlm
from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.chat.task import ChatTask
from raytune_vlm.training.folder import RunFolder
from tests.harness import ROOT, fit, ready_for, said, scores_of


@pytest.mark.usefixtures("recipe_for")
def test_a_version_1_run_is_recognised_and_resumes_to_the_same_losses(tmp_path):
    """It stopped at step 2. Its shards are built anew, so the tokens, split and plan must all be as they were."""
    folder = shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1")
    recipe, stored = load_recipe(folder / "recipe.yaml"), RunFolder(str(folder / "run"))
    ready_for(recipe).require_same_run()
    run = fit(recipe.to_dict(), f"output={stored.uri}")
    assert "Resuming from step 2" in said(run.events)
    assert run.curve() == approx(json.loads((folder / "losses.json").read_text()), abs=1e-4)


@pytest.fixture
def released(recipe_for, tmp_path):
    """Where this folder's files name its own place, they were given `/STORED` for it."""
    root = shutil.copytree(ROOT / "tests/stored", tmp_path / "stored")
    for file in (root / "9fc075d").rglob("*"):
        if file.suffix in (".json", ".yaml"):
            file.write_text(file.read_text().replace("/STORED", str(root)))
    return root / "9fc075d", json.loads((root / "9fc075d/expected.json").read_text())


def test_a_released_run_resumes_from_its_cache_with_other_fast_paths(released, monkeypatch):
    """Its records are read again, to account for their fields. They give the same shards, whose features are there."""
    folder, expected = released
    recipe = load_recipe(folder / "interrupted/recipe.yaml", ["train.checkpoint_every=1", "fast.shared_prefix=false"])
    stored = {file: file.read_bytes() for file in folder.glob("cache/shards-v1/*.parquet")}
    monkeypatch.setattr(ChatTask, "build_encoder", None)
    ready_for(recipe).require_same_run()
    run = fit(recipe.to_dict(), f"output={recipe.output}")
    assert "Resuming from step 1" in said(run.events) and run.curve() == approx(expected["losses"], abs=1e-4)
    assert set(folder.glob("cache/shards-v1/*.parquet")) == stored.keys()
    assert all(one.features for sets in run.loop.splits.values() for one in sets)


def test_a_released_adapter_on_a_released_full_run_scores_exports_and_loads_in_mlflow(released, tmp_path):
    folder, expected = released
    scores = scores_of(trained_recipe(folder / "lora")[0])
    assert {name: scores[name] for name in expected["after"]} == approx(expected["after"], abs=1e-4)
    assert raytune_vlm.export(folder / "lora", tmp_path / "merged", merge=True) < 1e-3
    record = json.loads((folder / "text/validation.jsonl").read_text().splitlines()[0])
    model = mlflow.pyfunc.load_model(str(folder / "mlflow-model"))
    assert model.predict([{"prompt": record["messages"][0]["content"][0]["text"]}]) == expected["predictions"][:1]


def test_a_released_run_whose_samples_have_changed_resumes_when_told_to(released):
    folder, expected = released
    file, recipe = folder / "pictures/train.jsonl", folder / "interrupted/recipe.yaml"
    file.write_text(file.read_text().replace('"assistant", "content": "', '"assistant", "content": "red '))
    with pytest.raises(raytune_vlm.UserError, match=r"samples of data.train.0 are not .* data.resume_if_changed=true"):
        ready_for(recipe).require_same_run()
    events = []
    (ready := ready_for(recipe, "data.resume_if_changed=true", sink=events.append)).require_same_run()
    run = fit(ready.recipe.to_dict(), f"output={ready.recipe.output}")
    assert "goes on from its checkpoint" in said(events) and "Resuming from step 1" in said(run.events)
    assert run.curve()[0] == approx(expected["losses"][0]) and run.curve()[1] != approx(expected["losses"][1])
