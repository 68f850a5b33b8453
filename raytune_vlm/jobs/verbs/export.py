"""The verb `export`."""

import os
import tempfile

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.mlflow_model import register_model
from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.recipe import absolute
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.training.folder import RunFolder


def export(
    run: str | os.PathLike[str], out: str | os.PathLike[str], merge: bool = False, register: str | None = None
) -> float:
    """Write a run's model for plain transformers and PEFT. Returns the largest error found in its logits.

    With `register`, it is also logged to the run's MLflow run and registered under that name.
    """
    recipe, weights = trained_recipe(run)
    target = absolute(out)
    if storage.exists(target) and (not storage.is_folder(target) or storage.listing(target)):
        raise UserError(f"{out} is not empty; export into a new folder")
    with quiet() as (terminal, _), tempfile.TemporaryDirectory() as folder:
        error = recipe.make_task().export(weights, folder, merge)
        storage.copy_folder(folder, target)  # only once it has passed the check
        terminal.say(f"Exported to {target}; its logits match the trained model's within {error:.1e}.")
        if register:
            uri = register_model(RunFolder(absolute(run)), recipe, folder, register)
            terminal.say(f"Registered in MLflow as {uri}")
    return error
