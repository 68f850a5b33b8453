"""The weights that `export` takes: a finished run's, or a checkpoint's saved as if its run had ended there."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.claims import claimed
from raytune_vlm.errors import UserError
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.jobs.prepare.splits import read_splits
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.saved import checkpoint_of, starting_from, trained_recipe
from raytune_vlm.recipe import Recipe, load_recipe
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Task, TaskReader
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import read_metrics


@dataclass(frozen=True)
class Snapshot:
    recipe: Recipe  # which starts from the weights
    weights: str
    step: int
    scores: Mapping[str, Any]  # by stage


def _as_trained(recipe: Recipe, folder: RunFolder, sink: Sink) -> Task:
    """The run's task. A checkpoint holds only what trains, so the rest must be as it was."""
    task, then = recipe.make_task(), (folder.record() or {})["inputs"]
    task.continue_run(then["model"])
    now: dict[str, str] = {}
    learns = type(task).fit is not TaskReader.fit and not isinstance(task, LanguageTask)
    if learns or task.needs_fit():  # its vocabulary or labels come from the data
        with claimed(recipe.data.cache, folder.uri, sink):
            now = read_splits(task, recipe.data, Runtime(recipe.scale), sink, without_ray=sys.maxsize).fingerprints()
    changed = [key for key, value in now.items() if then.get(key) != value and not recipe.data.resume_if_changed]
    if changed or task.model_key() != then["model"]:
        raise UserError(f"{[*changed, 'model'][0]} has changed since {folder.uri} began, and its checkpoints need it")
    return task


def _save(task: Task, folder: RunFolder, step: int, into: str) -> str:
    import torch

    from raytune_vlm.models.exporting import ON_CPU
    from raytune_vlm.training.checkpoints import Kept

    try:
        weights = Kept(folder.uri).weights(step)
    except FileNotFoundError:
        raise UserError(f"the run has gone on, and has dropped its checkpoint of step {step}; export again") from None
    torch.manual_seed(task.seed)  # as the engine does, for frozen weights that start at random
    model = task.build(ON_CPU)
    os.mkdir(saved := os.path.join(into, model.output_name))
    model.save(saved, weights)
    return saved


def _latest(folder: RunFolder) -> int:
    from raytune_vlm.training.checkpoints import Kept

    if not (steps := Kept(folder.uri).whole()):
        raise UserError(f"{folder.uri} has not finished, and has no checkpoint; of a sweep, name a folder in trials/")
    return steps[-1]


@contextmanager
def snapshot(folder: RunFolder, step: int | None, sink: Sink) -> Iterator[Snapshot]:
    """Without a `step`, an unfinished run gives its latest checkpoint. Nothing is written into the run's folder."""
    if not folder.record():
        raise UserError(f"{folder.uri} is not a run's folder")
    if step is None and (result := folder.result() or {}).get("status") == "finished":
        scores = {stage: result[stage] for stage in ("before", "after", "test") if result.get(stage)}
        best = result.get("best") and RunFolder(folder.path("trials", result["best"]["id"])).result()
        yield Snapshot(*trained_recipe(folder.uri), (best or result).get("best_step") or result["steps"], scores)
        return
    if step is None:
        sink(NoteEvent(f"The run has not finished; taking its latest checkpoint, of step {(step := _latest(folder))}."))
    recipe = load_recipe(checkpoint_of(folder.uri, step)[0])
    scored = {line["step"]: line["validation"] for line in read_metrics(folder.uri) if "validation" in line}
    scores = {stage: scored[at] for stage, at in (("before", 0), ("after", step)) if at in scored}
    with tempfile.TemporaryDirectory() as stand_in:
        weights = _save(_as_trained(recipe, folder, sink), folder, step, stand_in)
        storage.copy(folder.path("recipe.yaml"), os.path.join(stand_in, "recipe.yaml"))  # tells which base it had
        yield Snapshot(starting_from(recipe, stand_in), weights, step, scores)
