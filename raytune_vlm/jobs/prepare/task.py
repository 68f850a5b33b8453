"""The first stage: a recipe's task, checked before any data is read."""

from raytune_vlm.errors import UserError
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.models.settings import Device
from raytune_vlm.objectives.settings import Grpo
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.protocol import Task, TaskBuilder
from raytune_vlm.training.folder import RunFolder


def checked_task(recipe: Recipe, device: Device, sink: Sink, resuming: bool = False) -> Task:
    """With `resuming`, as the run in the output folder began, if there is one."""
    zero, task = recipe.layout(device).zero, recipe.make_task()
    if resuming and (record := RunFolder(recipe.output).record()):
        task.continue_run(record["inputs"]["model"])
    for note in task.check():
        sink(NoteEvent(note))
    last, scoring = task.objectives[-1], recipe.eval
    if isinstance(last, Grpo) and scoring.generate and last.max_new_tokens > scoring.max_new_tokens:
        sink(NoteEvent(f"eval.max_new_tokens is {scoring.max_new_tokens}, so scored answers end before rollouts do."))
    _require_shardable(task, zero)
    return task


def check_trials(recipe: Recipe, task: Task, device: Device) -> None:
    """Try every value that a sweep lists, before any trial starts."""
    for varied in recipe.variants():
        zero, own = varied.layout(device).zero, task
        if any(
            getattr(varied, key) != getattr(recipe, key) for key in ("model", "lora", "fast", "objective", task.name)
        ):
            (own := varied.make_task()).check()
        _require_shardable(own, zero)


def _require_shardable(task: TaskBuilder, zero: int) -> None:
    if zero == 3 and (reason := task.why_not_sharded()):
        raise UserError(f"scale.zero: {reason}")
