"""The verb `collect`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.events import WarningEvent
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.jobs.ray.episodes import Agent, play
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.answer import recipe_to_predict
from raytune_vlm.lm.sampling import SamplingParams
from raytune_vlm.recipe import RecipeLike, absolute
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.tasks.registry import find_task
from raytune_vlm.training.settings import ScaleSettings

Folder = str | os.PathLike[str]


def collect(
    output: Folder,
    html: Sequence[Folder] = (),
    unseen: Sequence[Folder] = (),
    miniwob: Sequence[str] = (),
    *,
    hold_out: float | None = None,
    zoom: float | None = None,
    viewport: str | None = None,
    pages: int | None = None,
    screens: int | None = None,
    phrases: int | None = None,
    episodes: int | None = None,
    first_seed: int | None = None,
    steps: int | None = None,
    attempts: int | None = None,
    model: RecipeLike | None = None,
    overrides: Iterable[str] = (),
    temperature: float | None = None,
    workers: int = 1,
) -> dict[str, Any]:
    """Make GUI training data in a browser, from folders of HTML or from MiniWoB's tasks. Returns collection.json.

    Each folder is a site, and those in `unseen` become the test split. Episodes are found by a search over the
    page's elements, or with `model` by drawing its answers. docs/reference/commands.md has the defaults.
    """
    folder, overrides = absolute(output), list(overrides)
    if storage.exists(folder) and (not storage.is_folder(folder) or storage.listing(folder)):
        raise UserError(f"{output} is not empty; choose a new folder")
    if workers < 1:
        raise UserError("--workers must be 1 or more")
    if model is None and (overrides or temperature is not None):
        raise UserError("--temperature and a recipe's keys are for --model")
    given: dict[str, Any] = {"html": list(map(absolute, html)), "unseen": list(map(absolute, unseen))}
    given |= {"miniwob": list(miniwob), "hold_out": hold_out, "zoom": zoom, "viewport": viewport, "pages": pages}
    given |= {"screens": screens, "phrases": phrases}
    given |= {"episodes": episodes, "first_seed": first_seed, "steps": steps, "attempts": attempts}
    options = {name: value for name, value in given.items() if value not in (None, [])}
    sampling = SamplingParams(1.0 if temperature is None else temperature)
    recipe = None if model is None else recipe_to_predict(model, [*overrides, f"scale.workers={workers}"])
    scale = recipe.scale if recipe else ScaleSettings(workers=workers, device="cpu")
    with quiet() as (terminal, _), Runtime(scale) as runtime:
        agent = Agent(recipe, checked_task(recipe, runtime.device(), terminal), sampling=sampling) if recipe else None
        collection = find_task("gui").collection(folder, options, agent.task if agent else None)
        summary = collection.finish(play(runtime, collection, agent, "Collecting", terminal))
        terminal.scores(summary["counts"])
        for reason, count in summary["left_out"].items():
            terminal.say(f"Left out: {count:,} {reason}.")
        for text in summary["warnings"]:
            terminal(WarningEvent(text))
        terminal.say(f"Recipe: {storage.join(folder, 'recipe.yaml')}")
    return summary
