"""The verb `export`."""

import os
import tempfile
from typing import Any, get_args

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.mlflow_model import register_model
from raytune_vlm.jobs.run.exported import write_recipe
from raytune_vlm.jobs.run.snapshot import snapshot
from raytune_vlm.models import pushing
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import absolute
from raytune_vlm.reporting.card import write_card
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.settings import suggest
from raytune_vlm.training.folder import RunFolder

_LONG_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    merge: bool = False,
    register: str | None = None,
    step: int | None = None,
    dtype: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> float:
    """Write a run's model for plain transformers and PEFT. Returns the largest error in its logits, before rounding.

    `step` names a checkpoint. A whole model is saved in `dtype`, or else in its base's. With `register`, it is also
    logged to the run's MLflow run and registered under that name; with `push`, uploaded to that repository of the hub.
    """
    source, target = RunFolder(absolute(run)), absolute(out)
    precision: Any = _LONG_NAMES.get(dtype or "", dtype)
    if precision not in (None, *get_args(Precision)):
        raise UserError(f"--dtype: there is no '{dtype}'; {suggest(precision, get_args(Precision))}")
    if public and not push:
        raise UserError("--public goes with --push")
    if push:
        pushing.check_name(push)
    if register and source.record() and not source.result():
        raise UserError("--register: a run that is still going writes to its MLflow run; wait for it, or stop it")
    if storage.exists(target) and (not storage.is_folder(target) or storage.listing(target)):
        raise UserError(f"{out} is not empty; export into a new folder")
    with quiet() as (terminal, _), snapshot(source, step, terminal) as saved, tempfile.TemporaryDirectory() as folder:
        task = saved.recipe.make_task()
        error = task.export(saved.weights, folder, merge)
        notes = task.finish_export(folder, precision)
        write_card(folder, saved.recipe.to_dict(), saved.step, saved.scores, notes, task.objectives)
        write_recipe(saved.recipe, folder)
        if push:
            pushing.require_portable(folder)
        storage.copy_folder(folder, target)  # only once it has passed the checks
        terminal.say(f"Exported to {target}; its logits match the trained model's within {error:.1e}.")
        for note in notes:
            terminal.say(note)
        if register:
            terminal.say(f"Registered in MLflow as {register_model(source, saved.recipe, folder, register)}")
        if push:
            terminal.say(f"Pushed to {pushing.push(folder, push, public)}")
    return error
