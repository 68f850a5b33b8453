"""The verbs `check` and `prepare`, which goes on to cache the features."""

from collections.abc import Iterable
from typing import Any

from raytune_vlm.data.claims import claimed
from raytune_vlm.events import WarningEvent
from raytune_vlm.jobs.prepare.estimates import summarise
from raytune_vlm.jobs.prepare.features import training_visits, with_features
from raytune_vlm.jobs.prepare.splits import read_splits, training_plan
from raytune_vlm.jobs.prepare.task import check_trials, checked_task
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.saved import with_its_split
from raytune_vlm.recipe import Recipe, RecipeLike, load_recipe
from raytune_vlm.reporting.summary import sample_lines, sentences
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.tasks.steps import drawn_sample
from raytune_vlm.training.folder import RunFolder

FEW_UNITS = 8  # more than this are worth starting Ray for


def check(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Check a recipe and its data without loading weights. Returns counts, lengths, rejects and estimates."""
    return _prepare(load_recipe(recipe, overrides), features=False)


def prepare(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Build the shards and features that training would. Returns what `check` does."""
    return _prepare(load_recipe(recipe, overrides), features=True)


def _prepare(recipe: Recipe, features: bool) -> dict[str, Any]:
    folder, metric = RunFolder(recipe.output), None
    recipe = with_its_split(recipe) if recipe.data.validation_share else recipe
    with (
        quiet() as (terminal, _),
        claimed(recipe.data.cache, recipe.output, terminal),
        Runtime(recipe.scale) as runtime,
    ):
        if recipe.tune.space and (recipe.data.validation or recipe.data.validation_share):
            recipe.direction(metric := recipe.tune.metric, "tune.metric")
        elif recipe.tune.space:
            terminal(WarningEvent("`train` can run this recipe, but `tune` needs data.validation or validation_share."))
        task = checked_task(recipe, runtime.device(), terminal)
        check_trials(recipe, task, runtime.device())
        runtime.require_shared(recipe)
        splits = read_splits(task, recipe.data, runtime, terminal, without_ray=0 if features else FEW_UNITS)
        splits.accept(terminal, folder.path("rejects.jsonl") if splits.rejects and not folder.record() else None)
        plan = training_plan(recipe, task, splits, metric)
        summary = summarise(recipe, task, splits, runtime.device(), terminal)
        if features:
            with_features(recipe, task, splits, training_visits(plan, recipe, splits), runtime, terminal)
        terminal.say("\n".join(sample_lines(task.view(drawn_sample(plan, plan.draws(1)[0], 1)))))
        header = ["", "samples", "fewest tokens", "mean", "most"]
        terminal.table(header, [[split, *figures.values()] for split, figures in summary["splits"].items()])
        terminal.say("\n".join(sentences(summary) + [f"Shards and features are in {recipe.data.cache}"] * features))
    return summary
