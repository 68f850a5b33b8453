"""The verb `preview`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data.plan import Draw, Plan
from raytune_vlm.data.shards import SampleSet, read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.preparation import Preparation
from raytune_vlm.jobs.prepare import summarise
from raytune_vlm.jobs.runtime import Runtime
from raytune_vlm.recipe import RecipeLike, absolute, load_recipe
from raytune_vlm.reporting.charts import Chart, histogram
from raytune_vlm.reporting.pages import write_page
from raytune_vlm.reporting.summary import sentences
from raytune_vlm.reporting.terminal import quiet
from raytune_vlm.tasks.steps import drawn_sample
from raytune_vlm.training.journal import Event

MOST_SAMPLES = 200
_REJECTS = 200
_STEPS = 200  # of each phase, that samples are taken from
_SHARDS = 100  # of each split, that lengths are taken from


def _first_draws(plan: Plan, count: int) -> list[tuple[int, Draw]]:
    """From each phase's first steps: its sources in turn, and one sample of every image before a second of any."""
    queues: list[list[tuple[int, Draw]]] = []
    start = 1
    for course in plan.courses:
        steps = range(start, start + min(course.steps, course.epoch_steps, _STEPS))
        drawn = [(step, draw) for step in steps for draw in plan.draws(step)]
        for source in range(len(plan.sets)):
            groups: dict[int, list[tuple[int, Draw]]] = {}
            for step, draw in drawn:
                if draw.source == source:
                    groups.setdefault(draw.group, []).append((step, draw))
            queues.append(list(_in_turn(groups.values())))
        start += course.steps
    return sorted(itertools.islice(_in_turn(queues), count), key=lambda one: one[0])


def _in_turn(lists: Iterable[Sequence[Any]]) -> Iterator[Any]:
    return (one for turn in itertools.zip_longest(*lists) for one in turn if one is not None)


def _samples(ready: Preparation, count: int) -> Iterator[dict[str, Any]]:
    for step, draw in _first_draws(ready.plan(), count):
        sample, source = drawn_sample(ready.plan(), draw, step), ready.recipe.data.train[draw.source]
        name = source.name or storage.name(source.path)
        yield {"id": sample.row["id"], "source": name, "step": step, "view": ready.task.view(sample)}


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
    page = absolute(output) if output else storage.join(loaded.output, "preview.html")
    events: list[Event] = []
    with quiet() as (terminal, _), Runtime(loaded.scale) as runtime:

        def sink(event: Event) -> None:
            terminal(event)
            events.append(event)

        ready = Preparation(loaded, runtime, sink, use_ray=False)
        ready.require_shared(output=False)
        ready.read()
        write_page(
            page,
            "preview",
            loaded.output,
            faults=ready.faults,
            summary=[] if ready.faults else sentences(summarise(ready)),
            events=[event for event in events if "text" in event],
            lengths=[_lengths(split, sets) for split, sets in ready.sets.items() if any(one.count for one in sets)],
            rejected=len(ready.rejects),
            rejects=ready.rejects[:_REJECTS],
            samples=[] if ready.faults else list(_samples(ready, samples)),
        )
        try:
            ready.accept()
        finally:
            terminal.say(f"Preview: {page}")
    return page
