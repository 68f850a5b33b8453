"""The verb `evaluate`."""

from collections.abc import Iterable, Iterator

from raytune_vlm import storage
from raytune_vlm.data.claims import claimed
from raytune_vlm.errors import UserError
from raytune_vlm.events import WarningEvent
from raytune_vlm.jobs.prepare.splits import Splits
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.jobs.ray.episodes import Agent, play
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.judged import judge_split, reference_of
from raytune_vlm.jobs.run.saved import checkpoint_of, recipe_of, run_folder
from raytune_vlm.jobs.run.split import read_split
from raytune_vlm.recipe import Recipe, RecipeLike, absolute, load_recipe
from raytune_vlm.reporting.episodes import write_episodes
from raytune_vlm.reporting.terminal import Terminal, quiet
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import finite


def _differences(
    folder: RunFolder, recipe: Recipe, splits: Splits, model_key: str | None, split: str = "validation"
) -> Iterator[str]:
    """What sets these scores apart from the run's own, by the fingerprints that it began with."""
    best = (folder.result() or {}).get("best")
    began = (RunFolder(folder.path("trials", best["id"])) if best else folder).record() or {"inputs": {}}
    then, now = (
        {value for key, value in inputs.items() if key.startswith(f"data.{split}.")}
        for inputs in (began["inputs"], splits.fingerprints())
    )
    if split == "validation" and recipe.data.validation_share and then != now:
        yield "other samples are held out now than in the run, so the model may have trained on some of them."
    elif then and then != now:
        yield f"the {split} samples are not those that the run began with, so the scores are not comparable to its own."
    if model_key and model_key != (folder.record() or {})["inputs"]["model"]:
        yield "the model under this checkpoint is not the one that the run began with; see model.name and revision."


def _live(
    recipe: Recipe, checkpoint: tuple[str, int] | None, output: str | None, runtime: Runtime, terminal: Terminal
) -> dict[str, float]:
    task = checked_task(recipe, runtime.device(), terminal)
    if not (arena := task.arena()):
        raise UserError("--split live: the recipe has no live episodes; see gui.miniwob.tasks")
    runtime.require_shared(recipe)
    runtime.require_room()
    lines = play(runtime, arena, Agent(recipe, task, checkpoint), "Playing episodes", terminal)
    if output:
        write_episodes(absolute(output), arena, lines)
    terminal.scores({"live": (metrics := arena.score(lines))})
    return metrics


def evaluate(
    run: RecipeLike,
    overrides: Iterable[str] = (),
    split: str = "validation",
    output: str | None = None,
    step: int | None = None,
) -> dict[str, float]:
    """Score a run's weights, or a recipe's untuned model. `output` is a JSONL file for the predictions.

    With `step`, the weights are those of the run's checkpoint at that step, and the run need not have finished.
    The split `live` is only the recipe's live episodes, which an `output` that ends in .html replays.
    """
    start, checkpoint = (recipe_of(run), None) if step is None else checkpoint_of(run, step)
    overrides, reference = [*overrides, *["eval.generate=true"] * bool(output)], None
    recipe = load_recipe(start, overrides)
    with (
        quiet() as (terminal, _),
        claimed(recipe.data.cache, recipe.output, terminal),
        Runtime(recipe.scale) as runtime,
    ):
        runtime.expect_model()
        if split == "live":
            return _live(recipe, checkpoint, output, runtime, terminal)
        task, splits = read_split(recipe, split, True, runtime, terminal)
        arena = task.arena() if split == "validation" else None
        if folder := run_folder(run):
            for text in _differences(folder, recipe, splits, task.model_key() if checkpoint else None, split):
                terminal(WarningEvent(text))
            reference = reference_of(folder, step, overrides) if task.objectives[-1].needs_reference else None
        tally = judge_split(recipe, task, splits, split, runtime, terminal, checkpoint, reference)
        if arena:
            tally.episodes = play(runtime, arena, Agent(recipe, task, checkpoint), "Playing episodes", terminal)
        metrics = finite(tally.metrics(task))
        if output:
            storage.write_lines(absolute(output), tally.in_order())
        terminal.scores({split: metrics})
    return metrics
