"""The verb `predict`."""

import fnmatch
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import outputs
from raytune_vlm.data.claims import claimed
from raytune_vlm.data.shards import read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.predict import inputs
from raytune_vlm.jobs.predict.folder import JobFolder
from raytune_vlm.jobs.predict.job import Job
from raytune_vlm.jobs.prepare.splits import read_splits
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.answer import predictor_of, recipe_to_predict
from raytune_vlm.jobs.run.split import read_split, score_split
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.objectives.settings import SFT
from raytune_vlm.recipe import Recipe, RecipeLike, absolute
from raytune_vlm.reporting.terminal import quiet


def _recipe(run: RecipeLike, overrides: Iterable[str], sampling: SamplingParams) -> Recipe:
    limit = [f"eval.max_new_tokens={sampling.max_new_tokens}"] * bool(sampling.max_new_tokens)  # it sizes the batches
    return recipe_to_predict(run, ["eval.max_samples=", *overrides, *limit, "eval.generate=true"])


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
    *,
    input: str | os.PathLike[str] | None = None,
    format: str | None = None,
    each_page: bool = False,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Predict for all of a split, which needs no answers, for one prompt and its images, or for an `input`.

    Each result has `id`, `prediction` and `target`. They go to the file `output`, or with `echo` are printed.
    `submission` is a JSON file to write in the form that the task's public benchmark takes. With several answers to
    each prompt, `prediction` is the first, and `samples` lists them all.

    An `input` may be of any size, so its predictions go only to `output`, and none is returned. See `predict_input`.
    """
    if input is not None:
        if images or split or submission or not output:
            raise UserError("--input goes with an --output, and with no --image, --split or --submission")
        predict_input(run, input, output, overrides, prompt, format, sampling, each_page, overwrite)
        return []
    if format or each_page or overwrite:
        raise UserError("--format, --each-page and --overwrite are for an --input")
    recipe = _recipe(run, overrides, sampling)
    if (images and prompt is None) or (split and prompt is not None):
        raise UserError("give --prompt with any --image, or a --split, but not both")
    if submission and recipe.make_task().submission([]) is None:
        raise UserError(f"--submission: the task '{recipe.task}' has no submission format")
    if submission and recipe.eval.max_samples:
        raise UserError("--submission answers every question; leave out eval.max_samples")
    with (
        quiet(to_stderr=True) as (terminal, _),
        claimed(recipe.data.cache, recipe.output, terminal),
        Runtime(recipe.scale) as runtime,
    ):
        if prompt is None:
            runtime.expect_model()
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
            outputs.write(absolute(output), predictions)
            terminal.say(f"{len(predictions)} prediction(s) are in {output}")
        if submission:
            storage.write_json(absolute(submission), recipe.make_task().submission(predictions))
            terminal.say(f"The submission is in {submission}")
    for one in predictions if echo and not (output or submission) else ():
        print(json.dumps(one, ensure_ascii=False) if prompt is None or sampling.n > 1 else one["prediction"])
    return predictions


def predict_input(
    run: RecipeLike,
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    prompt: str | None = None,
    format: str | None = None,
    sampling: SamplingParams = GREEDY,
    each_page: bool = False,
    overwrite: bool = False,
) -> dict[str, int]:
    """Predict for the records at `input` or, with a `prompt`, for each image and PDF there. Run again, it resumes.

    `output` is a JSONL or a Parquet file. Overrides such as `input.images=scans` change how the records are read.
    Returns the counts of `records`, `rejected`, `predictions` and those `cut_off`.
    """
    overrides, path, folder = list(overrides), absolute(input), JobFolder(absolute(output))
    reading = [one for one in overrides if one.startswith("input.")]
    recipe = _recipe(run, [one for one in overrides if one not in reading], sampling)
    if prompt is not None and (format or reading):
        raise UserError("--prompt is asked of images and PDFs; --format and input.KEY are for a file of records")
    if each_page and prompt is None:
        raise UserError("--each-page goes with a --prompt")
    if recipe.eval.max_samples:
        raise UserError("every record of an --input is answered; leave out eval.max_samples")
    _check_paths(path, folder.output, prompt)
    with (
        quiet(to_stderr=True) as (terminal, _),
        claimed(recipe.data.cache, recipe.output, terminal),
        Runtime(recipe.scale) as runtime,
    ):
        runtime.expect_model()
        task, like = recipe.make_task(), next(iter(recipe.data.train), None)
        task.objectives = [SFT]  # nothing is rewarded, so a user's reward need not be importable
        for note in task.check():
            terminal.say(note)
        if task.needs_fit():
            read_splits(task, recipe.data, runtime, terminal, ["train"]).accept(terminal)
        task.cache = folder.cache
        if prompt is None:
            given = inputs.records(task, like, path, format, reading)
        else:
            given = inputs.pictures(task, like, path, prompt, each_page, (folder.output, folder.uri))
        model = {key: one for key, one in recipe.paths().items() if key.startswith("model.")}
        runtime.require_shared_paths({**model, "input": path, "output": folder.uri})
        with folder.held():
            result = Job(recipe, given, sampling, folder, runtime, terminal).run(overwrite)
        terminal.say(f"{result['predictions']:,} prediction(s) are in {output}")
    return result


def _check_paths(path: str, output: str, prompt: str | None) -> None:
    if not storage.name(output).lower().endswith(outputs.SUFFIXES) or storage.is_folder(output):
        raise UserError(f"--output: {output} must be a file whose name ends in .jsonl or .parquet")
    if prompt is not None:
        return
    if inputs.below(output, path) or fnmatch.fnmatchcase(output, path) or output == path:
        raise UserError(f"--output: {output} would be read as a part of --input; put it elsewhere")
    names = storage.listing(path) if storage.is_folder(path) else [path]  # folders of images may be classes
    if names and all(map(inputs.is_picture, names)):
        raise UserError(f"{path} holds images or PDFs; say what to ask of each with --prompt")
