"""What earlier releases stored still opens. Each folder in stored/ was written by the release that it is named for."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from raytune_vlm.recipe import load_recipe
from raytune_vlm.training.folder import RunFolder
from tests.harness import fit, ready_for


@pytest.mark.usefixtures("recipe_for")
def test_a_version_1_run_is_recognised_and_resumes_to_the_same_losses(tmp_path):
    """It stopped at step 2. Its shards are built anew, so the tokens, split and plan must all be as they were."""
    folder = shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")
    recipe, stored = load_recipe(folder / "recipe.yaml"), RunFolder(str(folder / "run"))
    inputs = ready_for(recipe).inputs()
    stored.refuse_another("settings", recipe.identity(), recipe.identity(changed_only=True))
    stored.refuse_another("inputs", inputs, inputs)
    run = fit(recipe.to_dict(), f"output={stored.uri}")
    assert any("Resuming from step 2" in event.get("text", "") for event in run.events)
    assert run.curve() == approx(json.loads((folder / "losses.json").read_text()), abs=1e-4)
