"""The verb `preview`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data.claims import claimed
from raytune_vlm.data.plan import Draw, Plan
from raytune_vlm.data.shards import SampleSet, read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.events import Event, NoteEvent, WarningEvent
from raytune_vlm.jobs.prepare.estimates import summarise
from raytune_vlm.jobs.prepare.splits import read_splits, training_plan
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.saved import with_its_split
from raytune_vlm.jobs.verbs.check import FEW_UNITS
from raytune_vlm.recipe import Recipe, RecipeLike, absolute, load_recipe
from raytune_vlm.reporting.charts import Chart, histogram
from raytune_vlm.reporting.pages import write_page
from raytune_vlm.reporting.summary import sentences
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.tasks.protocol import TaskPresenter
from raytune_vlm.tasks.steps import drawn_sample

MOST_SAMPLES = 200
_REJECTS = 200
_STEPS = 200  # of each phase, that samples are taken from
_SHARDS = 100  # of each split, that lengths are taken from


def _first_draws(plan: Plan, count: int) -> list[tuple[int, Draw]]:
    """From each phase's first steps: its sources in turn, and one sample of every image before a second of any."""
    queues: list[list[tuple[int, Draw]]] = []
    start = 1
    for phase in plan.phases:
        steps = range(start, start + min(phase.steps, phase.epoch_steps, _STEPS))
        drawn = [(step, draw) for step in steps for draw in plan.draws(step)]
        for source in range(len(plan.sets)):
            groups: dict[int, list[tuple[int, Draw]]] = {}
            for step, draw in drawn:
                if draw.source == source:
                    groups.setdefault(draw.group, []).append((step, draw))
            queues.append(list(_in_turn(groups.values())))
        start += phase.steps
    return sorted(itertools.islice(_in_turn(queues), count), key=lambda one: one[0])


def _in_turn(lists: Iterable[Sequence[Any]]) -> Iterator[Any]:
    return (one for turn in itertools.zip_longest(*lists) for one in turn if one is not None)


def _samples(recipe: Recipe, task: TaskPresenter, plan: Plan, count: int) -> Iterator[dict[str, Any]]:
    for step, draw in _first_draws(plan, count):
        sample, source = drawn_sample(plan, draw, step), recipe.data.train[draw.source]
        name = source.name or storage.name(source.path)
        yield {"id": sample.row["id"], "source": name, "step": step, "view": task.view(sample)}


def _lengths(split: str, sets: Sequence[SampleSet]) -> Chart:
    shards = [shard for one in sets for shard in one.shards]
    some = shards[:: -(-len(shards) // _SHARDS)]
    sizes = np.concatenate([read_rows(shard.uri, ["size"])[0].to_numpy()[shard.rows()] for shard in some])
    total = sum(one.count for one in sets)
    return histogram(f"{split}: {f'{len(sizes):,} of ' * (len(sizes) < total)}{total:,} samples", "tokens", sizes)


def preview(
    recipe: RecipeLike, overrides: Iterable[str] = (), samples: int = 12, output: str | os.PathLike[str] | None = None
) -> str:
    """Write a page of samples as training gets them, and return its path. It loads no weights.

    Where training would refuse the data, the page says why and lists the rejects, and then UserError is raised.
    """
    if not 1 <= samples <= MOST_SAMPLES:
        raise UserError(f"--samples: give a number from 1 to {MOST_SAMPLES}")
    if output and not str(output).lower().partition("?")[0].endswith((".html", ".htm")):
        raise UserError(f"--output: {output} must be the name of an .html file")
    loaded = load_recipe(recipe, overrides)
    loaded = with_its_split(loaded) if loaded.data.validation_share else loaded
    page = absolute(output) if output else storage.join(loaded.output, "preview.html")
    events: list[Event] = []
    with (
        quiet() as (terminal, _),
        claimed(loaded.data.cache, loaded.output, terminal),
        Runtime(loaded.scale) as runtime,
    ):

        def sink(event: Event) -> None:
            terminal(event)
            events.append(event)

        task = checked_task(loaded, runtime.device(), sink)
        runtime.require_shared(loaded)
        splits = read_splits(task, loaded.data, runtime, sink, without_ray=FEW_UNITS)
        write_page(
            page,
            "preview",
            loaded.output,
            faults=splits.faults,
            summary=[] if splits.faults else sentences(summarise(loaded, task, splits, runtime.device(), sink)),
            notes=[(one.text, isinstance(one, WarningEvent)) for one in events if isinstance(one, NoteEvent)],
            lengths=[_lengths(split, sets) for split, sets in splits.sets.items() if any(one.count for one in sets)],
            rejected=len(splits.rejects),
            rejects=splits.rejects[:_REJECTS],
            samples=[] if splits.faults else list(_samples(loaded, task, training_plan(loaded, task, splits), samples)),
        )
        try:
            splits.accept(terminal)
        finally:
            terminal.say(f"Preview: {page}")
    return page
