"""Sizes a run up before it starts: its tokens, memory and cache, and the samples that leak into its scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data.packing import largest_pack
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import Shard, stored_files
from raytune_vlm.events import Sink, WarningEvent
from raytune_vlm.jobs.prepare.features import feature_bytes, training_visits, worth_encoding
from raytune_vlm.jobs.prepare.splits import SPLITS, Splits, training_plan
from raytune_vlm.models.footprint import Footprint
from raytune_vlm.models.settings import Device
from raytune_vlm.recipe import Recipe
from raytune_vlm.reporting.summary import leaks
from raytune_vlm.tasks.protocol import Task, TaskReader
from raytune_vlm.training.layout import Layout
from raytune_vlm.training.memory import SCORED_AT_ONCE, Memory, longest_in, with_rollouts


def summarise(recipe: Recipe, task: Task, splits: Splits, device: Device, sink: Sink) -> dict[str, Any]:
    """What `check` returns, of data that has been accepted. It warns of samples that leak."""
    plan, layout, counts = training_plan(recipe, task, splits), recipe.layout(device), splits.counts()
    tokens = sum(plan.passes(at) * shard.tokens for at, one in enumerate(plan.sets) for shard in one.shards)
    stamps = storage.stamps(list({file for shard in splits.shards(*SPLITS) for file in stored_files(shard)}))
    encoded = worth_encoding(recipe, task, splits, training_visits(plan, recipe, splits))
    size = task.footprint()
    if size and encoded and device == "cpu":  # a GPU's budgets leave room for the tower whether it runs or not
        size = replace(size, activations=replace(size.activations, tower=None))
    summary = {
        "records": counts,
        "splits": {name: _lengths(splits.shards(name), counts[name]) for name in SPLITS if counts[name]},
        "steps": plan.steps,
        "rejects": list(splits.rejects),
        "tokens": round(tokens),
        "memory": size and _memory(recipe, layout, size, plan, splits),
        "cache_bytes": {"shards": sum(n or 0 for n, _ in stamps), "features": feature_bytes(encoded, layout.precision)},
        "overlap": {name: _overlap(task, splits.shards("train"), splits.shards(name)) for name in SPLITS[1:]},
    }
    for text in leaks(summary):
        sink(WarningEvent(text))
    return summary


def _lengths(shards: Sequence[Shard], count: int) -> dict[str, int]:
    shortest, longest = min(shard.shortest for shard in shards), max(shard.longest for shard in shards)
    mean = round(sum(shard.tokens for shard in shards) / count)
    return {"samples": count, "shortest": shortest, "mean": mean, "longest": longest}


def _memory(recipe: Recipe, layout: Layout, size: Footprint, plan: Plan, splits: Splits) -> dict[str, Any]:
    """On the device of one of the fewest workers that the recipe allows.

    A GPU's batches are sized to fill it, so what matters there is the least that has to fit: the longest sample.
    """
    scale, gpu = recipe.scale, layout.device == "gpu"
    generating, rollouts, drawn = with_rollouts(recipe.eval, recipe.objectives())
    memory = Memory(size, layout, scale, generating, recipe.model.quantization, recipe.train, scale.fewest)
    budget = scale.micro_batch_tokens or (0 if gpu else size.cpu_tokens)
    longest = longest_in(plan.sets)
    step = (longest + rollouts * drawn) * -(-max(phase.batch_size for phase in plan.phases) // scale.fewest)
    tokens = min(largest_pack(budget, longest + drawn), step)
    parts = memory.resident() | {"activations": memory.to_train(tokens)}
    if names := [name for name in SPLITS[not (recipe.eval.train_samples or rollouts) :] if splits.shards(name)]:
        longest = max(shard.longest for shard in splits.shards(*names))
        most = max(splits.counts()[name] for name in names) * (rollouts or 1)
        samples = max(1 if gpu else min(SCORED_AT_ONCE, most), rollouts)
        scoring = memory.to_score(min(largest_pack(2 * budget, longest), samples * longest), samples)
        if (more := scoring - parts["activations"]) > 0:  # the two never run at once
            parts["more for scoring"] = more
    if not gpu:
        from raytune_vlm.training.checkpoints import PIECE_BYTES

        parts["saving"] = max(3 * min(PIECE_BYTES, 12 * size.trainable), 4 * size.trainable)  # or the final weights
    return {
        "device": layout.device,
        "parameters": size.frozen + size.trainable,
        "trainable": size.trainable,
        "micro_batch_tokens": tokens,
        "bytes": {name: round(value) for name, value in parts.items()},
    }


def _links(task: TaskReader, shards: Sequence[Shard]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shard, its rows' subjects and the row that each belongs to."""
    for column in map(task.subjects, shards):
        yield column.flatten().to_numpy(), column.value_parent_indices().to_numpy()


def _overlap(task: TaskReader, train: Sequence[Shard], scored: Sequence[Shard]) -> int:
    """How many scored samples have a subject in common with a training sample."""
    if not (held := list(_links(task, scored))):
        return 0
    wanted = np.unique(np.concatenate([links for links, _ in held]))
    seen = np.zeros(len(wanted), bool)
    for links, _ in _links(task, train):
        places = np.searchsorted(wanted, links).clip(max=len(wanted) - 1)
        seen[places[wanted[places] == links]] = True
    return sum(len(np.unique(rows[seen[np.searchsorted(wanted, links)]])) for links, rows in held)
