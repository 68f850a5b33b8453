"""Scores a split outside training as a run's evaluations do: by its last objective, and beside its reference."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytune_vlm.events import Sink
from raytune_vlm.jobs.prepare.splits import Splits
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.split import score_split
from raytune_vlm.recipe import Recipe, load_recipe
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.training.folder import RunFolder

if TYPE_CHECKING:
    from raytune_vlm.training.evaluation import Tally

Weights = tuple[Recipe, tuple[str, int, bool] | None]  # a recipe's starting ones, or those of a checkpoint over them


def reference_of(folder: RunFolder, step: int | None, overrides: Sequence[str]) -> Weights:
    """Of a run at a step; by default, of its final weights."""
    if best := (folder.result() or {}).get("best"):
        folder = RunFolder(folder.path("trials", best["id"]))
    start = max((one for one in folder.reference_steps() if step is None or one < step), default=0)
    recipe = load_recipe(folder.path("recipe.yaml"), overrides)
    quick = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"generate": False})})
    return quick, (folder.uri, start, False) if start else None


def judge_split(
    recipe: Recipe,
    task: Task,
    splits: Splits,
    name: str,
    runtime: Runtime,
    sink: Sink,
    checkpoint: tuple[str, int] | None = None,
    reference: Weights | None = None,
) -> "Tally":
    """Without a `reference`, the model is untuned, and so is its own."""
    objective = task.objectives[-1]
    theirs = tally = score_split(recipe, task, splits, name, runtime, sink, checkpoint, objective=objective)
    if reference and objective.needs_reference and any(row["side"] != "answer" for row in tally.rows):
        start, weights = reference
        theirs = score_split(start, start.make_task(), splits, name, runtime, sink, weights, objective=objective)
    known = {row["key"]: row["log_prob"] for row in theirs.rows}
    for row in tally.rows:
        row["reference"] = known[row["key"]]
    return tally
