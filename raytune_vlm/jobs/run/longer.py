"""Lets a run go on for longer than it was first asked to."""

import re
from collections.abc import Mapping
from typing import Any

from raytune_vlm.data.plan import Plan
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.recipe import Recipe
from raytune_vlm.reporting.text import number
from raytune_vlm.settings import assign
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import read_metrics
from raytune_vlm.training.schedule import learning_rate, make_plan
from raytune_vlm.training.settings import TrainSettings


def length_keys(identity: Mapping[str, Any]) -> list[str]:
    return [key for key in identity if re.fullmatch(r"train\.(phases\.\d+\.)?(epochs|max_steps)", key)]


def is_longer(recipe: Recipe, plan: Plan, sink: Sink) -> bool:
    """Than the run in its folder. Says what follows for the schedule, and refuses a length that it cannot go on to."""
    folder, now, tree = RunFolder(recipe.output), recipe.identity(), {"train": recipe.train.model_dump()}
    then = (folder.record() or {}).get("settings", {})
    if not (keys := [key for key in length_keys(now) if then.get(key, now[key]) != now[key]]):
        return False
    from raytune_vlm.training.checkpoints import Kept

    for key in keys:
        assign(tree, key, then[key])
    earlier = make_plan(TrainSettings.model_validate(tree["train"]), recipe.data.train, plan.sets)
    if earlier.phases == plan.phases:
        sink(NoteEvent(f"{keys[0]} leaves the run at {plan.steps} steps; max_steps, and a phase's own, come first."))
        return False
    step, result = max(Kept(folder.uri).whole(), default=0), folder.result() or {}
    if reason := _obstacle(earlier, plan, step, result["steps"] if result.get("status") == "finished" else None):
        raise folder.refusal(reason, {key: (then[key], now[key]) for key in keys})
    phase, done = plan.locate(step + 1)
    rate = learning_rate(recipe.train.by_phase()[phase], done + 1, plan.phases[phase].steps, folder.decays_to_zero())
    last = [f", after {number(one['lr'])}" for one in read_metrics(folder.uri) if one["step"] == step and "lr" in one]
    length = f"The run now has {plan.steps} steps instead of {earlier.steps}, and keeps its optimizer."
    schedule = f"the learning rate follows the longer run's schedule: {number(rate)}{''.join(last)}"
    sink(NoteEvent(f"{length} From step {step + 1} {schedule}."))
    return True


def _obstacle(earlier: Plan, plan: Plan, checkpoint: int, finished_at: int | None) -> str | None:
    for at, (then, now) in enumerate(zip(earlier.phases, plan.phases, strict=True)):
        if now.steps < then.steps:
            return "holds a longer run, and a run can only be lengthened"
        if now.steps > then.steps and checkpoint >= earlier.phase_steps(at).stop:
            return f"is past train.phases.{at}, which this would lengthen; raise the last phase's own length instead"
    if finished_at is not None and finished_at < earlier.steps:
        return f"ended at step {finished_at} by train.early_stopping, as a longer run would"
    if finished_at is not None and checkpoint < finished_at:
        return f"no longer has the checkpoint of step {finished_at} to go on from"
    return None
