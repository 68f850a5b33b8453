"""A GUI run that an earlier release stored still opens."""

import json
import shutil

import pytest
from pytest import approx

from raytune_vlm.recipe import load_recipe
from raytune_vlm.training.folder import RunFolder
from tests.harness import ROOT, fit, ready_for, said


@pytest.mark.usefixtures("recipe_for")
def test_a_version_1_run_keeps_its_coordinates_and_resumes_to_the_same_losses(tmp_path):
    """It stopped at step 2. Its tasks, wordings, crops and kept tokens are drawn, and must all be as they were."""
    folder = shutil.copytree(ROOT / "tests/stored/gui-v1", tmp_path / "gui-v1")
    recipe, stored = load_recipe(folder / "recipe.yaml"), RunFolder(str(folder / "run"))
    ready, expected = ready_for(recipe), json.loads((folder / "expected.json").read_text())
    assert ready.task.coordinates == "thousandths"  # from the gui.json of the adapter that it started from
    ready_for(recipe).require_same_run()
    run = fit(recipe.to_dict(), f"output={stored.uri}")
    assert "Resuming from step 2" in said(run.events)
    assert run.curve() == approx(expected["losses"], abs=1e-4)
    assert run.result["after"] == approx(expected["after"], abs=1e-4)
