"""An adapter goes on the weights that it was trained on: an earlier run's, or one commit of the hub's."""

import shutil

import huggingface_hub
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

import raytune_vlm
from raytune_vlm import UserError, load_recipe
from raytune_vlm.jobs.run.saved import as_started, checkpoint_of, trained_recipe
from raytune_vlm.models import files
from tests import graphs
from tests.harness import fit, ready_for, said, scores_of, stop_at

SHORT = "train.max_steps=2", "train.lr=0.02"


def change_weights(folder):
    tensors = load_file(file := f"{folder}/model.safetensors")
    save_file({name: one + 0.1 * torch.randn_like(one) for name, one in tensors.items()}, file, {"format": "pt"})


@pytest.fixture(params=["chat", "graph"])
def chain(request, recipe_for, tmp_path):
    """A recipe with LoRA, a run in full, and a run of the recipe from that one."""
    recipe = recipe_for("llama") | {"output": str(tmp_path / "run")}
    if request.param == "graph":  # whose model.name is a folder too, not a preset
        recipe = graphs.coloured_recipe(tmp_path)
        recipe |= {"model": {"name": str(fit(recipe, *SHORT).folder / "model")}, "lora": {"rank": 2}}
    full = fit(recipe, *SHORT, "lora.rank=0")
    return recipe, full, fit(recipe, *SHORT, f"model.init_from={full.folder}")


def test_each_run_of_a_chain_starts_where_the_last_ended(chain, tmp_path):
    recipe, _, last = chain
    raytune_vlm.export(last.folder, tmp_path / "exported")
    exported = scores_of(recipe, f"model.init_from={tmp_path}/exported")
    assert exported["loss"] == approx(last.result["after"]["loss"], abs=1e-5)
    for _ in range(2):
        run = fit(recipe, *SHORT, f"model.init_from={last.folder}")
        assert run.result["before"]["loss"] == approx(last.result["after"]["loss"], abs=1e-5)
        assert scores_of(trained_recipe(run.folder)[0])["loss"] == approx(run.result["after"]["loss"], abs=1e-5)
        last = run


def test_a_base_that_is_changed_or_gone_is_refused_until_its_place_is_given(chain, tmp_path):
    recipe, full, lora = chain
    shutil.copytree(full.folder / "model", tmp_path / "copy")
    change_weights(full.folder / "model")
    with pytest.raises(UserError, match="have changed since"):
        raytune_vlm.export(lora.folder, tmp_path / "out")
    shutil.rmtree(full.folder)
    with pytest.raises(UserError, match="which is gone; give its new place"):
        ready_for(recipe, f"model.init_from={lora.folder}")
    found = scores_of(trained_recipe(lora.folder)[0], f"model.name={tmp_path}/copy")
    assert found["loss"] == approx(lora.result["after"]["loss"], abs=1e-5)


@pytest.fixture
def publish(model, tmp_path, monkeypatch):
    """Moves the branch `main` of org/model in a cache of the hub, which is all that an offline client sees."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--model"

    def commit(name):
        change_weights(shutil.copytree(model("llama"), repository / "snapshots" / name))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(name)
        files._snapshot.cache_clear()

    return commit


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_run_keeps_to_the_commit_that_it_was_trained_on(recipe_for, publish, tmp_path, revision):
    recipe = recipe_for("llama") | {"model": {"name": "org/model", "revision": revision}}
    publish("a" * 40)
    run, stopped = fit(recipe, *SHORT), fit(recipe, *SHORT, signal=stop_at(1))
    publish("b" * 40)
    after = approx(run.result["after"]["loss"], abs=1e-5)
    assert scores_of(trained_recipe(run.folder)[0])["loss"] == after
    started, checkpoint = checkpoint_of(run.folder, 2)
    assert scores_of(started, checkpoint=checkpoint)["loss"] == after
    raytune_vlm.export(run.folder, tmp_path / "merged", merge=True)
    assert scores_of(recipe, f"model={{name: {tmp_path}/merged}}")["loss"] == after
    further = fit(recipe, *SHORT, f"model.init_from={run.folder}")
    if revision:
        assert f"trained over org/model@{'a' * 40}, and now goes on org/model@{'b' * 40}" in said(further.events)
    else:
        assert further.result["before"]["loss"] == after
        ready_for(as_started(load_recipe(recipe, [*SHORT, f"output={stopped.folder}"]))).require_same_run()
