"""The verb `predict`."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.shards import read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.answer import predictor_of, recipe_to_predict
from raytune_vlm.jobs.run.split import read_split, score_split
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.recipe import RecipeLike, absolute
from raytune_vlm.reporting.terminal import quiet


def predict(
    run: RecipeLike,
    overrides: Iterable[str] = (),
    prompt: str | None = None,
    images: Sequence[str | os.PathLike[str]] = (),
    split: str | None = None,
    output: str | None = None,
    echo: bool = False,
    submission: str | None = None,
    sampling: SamplingParams = GREEDY,
) -> list[dict[str, Any]]:
    """Predict for all of a split, which needs no answers, or for one prompt and its images.

    Each result has `id`, `prediction` and `target`. They go to the JSONL file `output`, or with `echo` are printed.
    `submission` is a JSON file to write in the form that the task's public benchmark takes. With several answers to
    each prompt, `prediction` is the first, and `samples` lists them all.
    """
    limit = [f"eval.max_new_tokens={sampling.max_new_tokens}"] * bool(sampling.max_new_tokens)  # it sizes the batches
    recipe = recipe_to_predict(run, ["eval.max_samples=", *overrides, *limit, "eval.generate=true"])
    if (images and prompt is None) or (split and prompt is not None):
        raise UserError("give --prompt with any --image, or a --split, but not both")
    if submission and recipe.make_task().submission([]) is None:
        raise UserError(f"--submission: the task '{recipe.task}' has no submission format")
    if submission and recipe.eval.max_samples:
        raise UserError("--submission answers every question; leave out eval.max_samples")
    with quiet(to_stderr=True) as (terminal, _), Runtime(recipe.scale) as runtime:
        if prompt is None:
            split = split or ("test" if recipe.data.test else "validation")
            task, splits = read_split(recipe, split, False, runtime, terminal)
            if submission:  # first with blank answers, so that what is wrong with the records is said at once
                rows = (row for one in splits.shards(split) for row in read_rows(one.uri).take(one.rows()).to_pylist())
                task.submission([{"id": row["id"], "prediction": "", **task.reference(row)} for row in rows])
            predictions = score_split(recipe, task, splits, split, runtime, terminal, sampling=sampling).in_order()
        else:
            from raytune_vlm.inference import Prompt

            predictions = [predictor_of(recipe, terminal.say).predict([Prompt(prompt, images)], sampling)[0].line]
        if output:
            storage.write_lines(absolute(output), predictions)
            terminal.say(f"{len(predictions)} prediction(s) are in {output}")
        if submission:
            storage.write_json(absolute(submission), recipe.make_task().submission(predictions))
            terminal.say(f"The submission is in {submission}")
    for one in predictions if echo and not (output or submission) else ():
        print(json.dumps(one, ensure_ascii=False) if prompt is None or sampling.n > 1 else one["prediction"])
    return predictions
