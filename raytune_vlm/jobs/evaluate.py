"""The verbs `evaluate` and `predict`."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.answer import Answerer
from raytune_vlm.jobs.preparation import SPLITS, Preparation
from raytune_vlm.jobs.runtime import Runtime
from raytune_vlm.recipe import Recipe, RecipeLike, absolute, load_recipe
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.settings import suggest
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import finite


def trained_recipe(run: str | os.PathLike[str]) -> tuple[Recipe, str]:
    """A finished run's recipe, changed to start from its weights; and the folder they are in."""
    folder = RunFolder(absolute(run))
    if not folder.record():
        raise UserError(f"{run} is not a run's folder")
    if (result := folder.result() or {}).get("status") != "finished":
        raise UserError(f"{run} has not finished; run its command again to resume it")
    tree = load_recipe(folder.path("best.yaml" if "trials" in result else "recipe.yaml")).to_dict()
    earlier = tree["model"]["init_from"]
    if result["weights"] == "adapter" and earlier and storage.exists(storage.join(earlier, "model")):
        tree["model"]["name"] = storage.join(earlier, "model")  # the adapter belongs on that run's whole model
    tree["model"]["init_from"] = folder.uri
    return load_recipe(tree), folder.path(result["weights"])


def _is_run(run: RecipeLike) -> bool:
    return isinstance(run, str | os.PathLike) and storage.is_folder(absolute(run))


def _recipe_of(run: RecipeLike, overrides: Iterable[str]) -> Recipe:
    return load_recipe(trained_recipe(run)[0] if _is_run(run) else run, overrides)  # type: ignore[arg-type]


def _checkpoint_of(run: RecipeLike, step: int) -> tuple[str, tuple[str, int]]:
    """The file of the recipe that a run started from, and its folder with the step."""
    from raytune_vlm.training.checkpoints import Kept

    if not _is_run(run) or not (folder := RunFolder(absolute(str(run)))).record():
        raise UserError(f"--step needs a run's folder, and {run} is not one")
    if step not in (kept := Kept(folder.uri).whole()):
        others = f"it has {', '.join(map(str, kept))}" if kept else "it has none; of a sweep, name a folder in trials/"
        raise UserError(f"--step: {run} has no checkpoint of step {step}; {others}")
    return folder.path("recipe.yaml"), (folder.uri, step)


def score_split(ready: Preparation, split: str, generate: bool, checkpoint: tuple[str, int] | None = None) -> Any:
    """The tally of a split that has been read."""
    from raytune_vlm.jobs.scoring import score
    from raytune_vlm.training.evaluation import BATCH_SIZE

    ready.encode({split: [0.0] * len(ready.sets[split])})
    limit = ready.recipe.eval.max_samples if split == "validation" else None
    return score(ready, Plan.once(ready.sets[split], BATCH_SIZE, limit), split, generate, checkpoint)


def _read_split(ready: Preparation, split: str, labelled: bool) -> None:
    if split not in SPLITS:
        raise UserError(f"there is no split '{split}'; {suggest(split, SPLITS)}")
    ready.require_shared(output=False)
    ready.read([split], labelled)
    ready.accept()
    if not ready.sets[split]:
        raise UserError(f"the recipe has no {split} data; add data.{split}.0.path=FILE data.{split}.0.format=FORMAT")
    ready.runtime.require_room()


def _warn_of_another_split(ready: Preparation, run: RecipeLike) -> None:
    """`validation_share` is drawn among the usable records, so an override that changes those draws it anew."""
    then, now = _is_run(run) and (RunFolder(absolute(str(run))).result() or {}).get("records"), ready.counts()
    drawn = ready.recipe.data.validation_share and now["validation"]
    if then and drawn and any(then[split] != now[split] for split in ("train", "validation")):
        text = "other samples are held out now than in the run, so the model may have trained on some of them."
        ready.sink({"kind": "warning", "text": text})


def _rehearse_submission(ready: Preparation, split: str) -> None:
    """With blank answers, so that what is wrong with the records is said before any is predicted."""
    tables = (read_rows(shard.uri).take(shard.rows()) for one in ready.sets[split] for shard in one.shards)
    rows = (row for table in tables for row in table.to_pylist())
    ready.task.submission([{"id": row["id"], "prediction": "", **ready.task.reference(row)} for row in rows])


def evaluate(
    run: RecipeLike,
    overrides: Iterable[str] = (),
    split: str = "validation",
    output: str | None = None,
    step: int | None = None,
) -> dict[str, float]:
    """Score a run's weights, or a recipe's untuned model. `output` is a JSONL file for the predictions.

    With `step`, the weights are those of the run's checkpoint at that step, and the run need not have finished.
    """
    start, checkpoint = (run, None) if step is None else _checkpoint_of(run, step)
    recipe = _recipe_of(start, overrides)
    with quiet() as (terminal, _), Runtime(recipe.scale) as runtime:
        ready = Preparation(recipe, runtime, terminal)
        _read_split(ready, split, labelled=True)
        _warn_of_another_split(ready, run)
        tally = score_split(ready, split, recipe.eval.generate or bool(output), checkpoint)
        metrics = finite(tally.metrics(ready.task))
        if output:
            storage.write_lines(absolute(output), tally.in_order())
        terminal.scores({split: metrics})
    return metrics


def predict(
    run: RecipeLike,
    overrides: Iterable[str] = (),
    prompt: str | None = None,
    images: Sequence[str | os.PathLike[str]] = (),
    split: str | None = None,
    output: str | None = None,
    echo: bool = False,
    submission: str | None = None,
) -> list[dict[str, Any]]:
    """Predict for a split, which needs no answers, or for one prompt and its images.

    Each result has `id`, `prediction` and `target`. They go to the JSONL file `output`, or with `echo` are printed.
    `submission` is a JSON file to write in the form that the task's public benchmark takes.
    """
    recipe = _recipe_of(run, overrides)
    if (images and prompt is None) or (split and prompt is not None):
        raise UserError("give --prompt with any --image, or a --split, but not both")
    if submission and recipe.make_task().submission([]) is None:
        raise UserError(f"--submission: the task '{recipe.task}' has no submission format")
    with quiet(to_stderr=True) as (terminal, _), Runtime(recipe.scale) as runtime:
        if prompt is None:
            ready = Preparation(recipe, runtime, terminal)
            split = split or ("test" if recipe.data.test else "validation")
            _read_split(ready, split, labelled=False)
            if submission:
                _rehearse_submission(ready, split)
            predictions = score_split(ready, split, generate=True).in_order()
        else:
            predictions = [Answerer(recipe)(prompt, images)]
        if output:
            storage.write_lines(absolute(output), predictions)
            terminal.say(f"{len(predictions)} prediction(s) are in {output}")
        if submission:
            storage.write_json(absolute(submission), recipe.make_task().submission(predictions))
            terminal.say(f"The submission is in {submission}")
    for one in predictions if echo and not (output or submission) else ():
        print(json.dumps(one, ensure_ascii=False) if prompt is None else one["prediction"], file=sys.stdout)
    return predictions
