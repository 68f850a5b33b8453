"""The verb `train`."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from raytune_vlm.jobs.prepare.features import features_for_run, training_visits
from raytune_vlm.jobs.prepare.lower_layers import cache_lower_layers
from raytune_vlm.jobs.prepare.splits import Splits, training_plan
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.lifecycle import recorded, run_in_folder, stop_on_signals, training_spec
from raytune_vlm.jobs.run.saved import as_started, with_its_split
from raytune_vlm.recipe import Recipe, RecipeLike, load_recipe
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.terminal import Terminal
from raytune_vlm.reporting.text import objective_names
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.training.folder import RunFolder


def train(recipe: RecipeLike, overrides: Iterable[str] = (), overwrite: bool = False) -> dict[str, Any]:
    """Prepare what is missing, train and evaluate; or resume, unless told to `overwrite`. Returns result.json."""
    loaded = load_recipe(recipe, overrides)
    loaded = with_its_split(loaded, resuming=False) if overwrite else as_started(loaded)
    runtime = Runtime(loaded.scale)
    return run_in_folder(loaded, runtime, functools.partial(_train, loaded, runtime), overwrite=overwrite)


def _train(recipe: Recipe, runtime: Runtime, task: Task, splits: Splits, terminal: Terminal) -> None:
    from raytune_vlm.jobs.ray.trainer import fit

    counts, layout, plan = splits.counts(), runtime.layout(recipe), training_plan(recipe, task, splits)
    terminal.say(
        f"{counts['train']} training and {counts['validation']} validation samples; {plan.steps} steps"
        f"{objective_names(task.objectives, ' of ')} on {layout.device.upper()} in {layout.precision}."
    )
    scored = Scored(task, splits.sets["validation"], splits.sets["train"])
    with recorded(RunFolder(recipe.output), counts, lambda: scored) as result:
        result |= {"device": layout.device, "precision": layout.precision, "reading_seconds": splits.reading_seconds}
        visits = training_visits(plan, recipe, splits)
        splits, unencoded = features_for_run(recipe, task, splits, visits, runtime, terminal)
        cache_lower_layers(recipe, task, splits, visits, layout, terminal, unencoded)
        result["encoding_seconds"] = splits.encoding_seconds
        with stop_on_signals(terminal) as stop:
            spec = replace(training_spec(recipe, task, splits, layout), unencoded=unencoded)
            result |= fit(spec, runtime.worker_resources(), runtime.local, terminal, stop)
