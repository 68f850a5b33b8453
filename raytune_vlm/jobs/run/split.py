"""Reads and scores one split outside training."""

from typing import TYPE_CHECKING

from raytune_vlm.data.plan import Plan
from raytune_vlm.errors import UserError
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.jobs.prepare.features import with_features
from raytune_vlm.jobs.prepare.splits import SPLITS, Splits, read_splits
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.objectives.settings import SFT, Objective
from raytune_vlm.recipe import Recipe
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.protocol import Task

if TYPE_CHECKING:
    from raytune_vlm.training.evaluation import Checkpoint, Tally


def read_split(recipe: Recipe, name: str, labelled: bool, runtime: Runtime, sink: Sink) -> tuple[Task, Splits]:
    if name not in SPLITS:
        raise UserError(f"there is no split '{name}'; {suggest(name, SPLITS)}")
    task = checked_task(recipe, runtime.device(), sink)
    runtime.require_shared(recipe)
    splits = read_splits(task, recipe.data, runtime, sink, [name], labelled)
    splits.accept(sink)
    if not splits.sets[name]:
        raise UserError(f"the recipe has no {name} data; add data.{name}.0.path=FILE data.{name}.0.format=FORMAT")
    runtime.require_room()
    return task, splits


def score_split(
    recipe: Recipe,
    task: Task,
    splits: Splits,
    name: str,
    runtime: Runtime,
    sink: Sink,
    checkpoint: "Checkpoint | None" = None,
    sampling: SamplingParams = GREEDY,
    objective: Objective = SFT,
) -> "Tally":
    from raytune_vlm.jobs.ray.scoring import score
    from raytune_vlm.training.evaluation import BATCH_SIZE

    sets = with_features(recipe, task, splits, {name: [0.0] * len(splits.sets[name])}, runtime, sink).sets[name]
    plan = Plan.once(sets, BATCH_SIZE, recipe.eval.max_samples if name == "validation" else None)
    if (taken := sum(plan.phases[0].quotas)) < (count := splits.counts()[name]):
        sink(NoteEvent(f"Taking {taken:,} of the {count:,} {name} samples, as eval.max_samples asks."))
    return score(runtime, recipe, task, plan, name, sink, checkpoint, sampling, objective)
