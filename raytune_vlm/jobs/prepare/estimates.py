"""Sizes a run up before it starts: its tokens, memory and cache, and the samples that leak into its scores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raytune_vlm import storage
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

_PROCESS_BYTES = 1.0e9  # a worker's libraries, or on a GPU the CUDA context and its work space
_QUANTISED_BYTES = {"nf4": 0.55, "int8": 1.0}  # a weight, with its share of the scales


def summarise(recipe: Recipe, task: Task, splits: Splits, device: Device, sink: Sink) -> dict[str, Any]:
    """What `check` returns, of data that has been accepted. It warns of samples that leak."""
    plan, layout, counts = training_plan(recipe, task, splits), recipe.layout(device), splits.counts()
    tokens = sum(plan.passes(at) * shard.tokens for at, one in enumerate(plan.sets) for shard in one.shards)
    stamps = storage.stamps(list({file for shard in splits.shards(*SPLITS) for file in stored_files(shard)}))
    encoded = worth_encoding(recipe, task, splits, training_visits(plan, recipe.eval, splits))
    summary = {
        "records": counts,
        "splits": {name: _lengths(splits.shards(name), counts[name]) for name in SPLITS if counts[name]},
        "steps": plan.steps,
        "rejects": list(splits.rejects),
        "tokens": round(tokens),
        "memory": (size := task.footprint()) and _memory(recipe, layout, size, plan),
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


def _memory(recipe: Recipe, layout: Layout, size: Footprint, plan: Plan) -> dict[str, Any]:
    """On the device of one of the fewest workers that the recipe allows."""
    scale = recipe.scale
    width, gpu = 4 if layout.precision == "fp32" else 2, layout.device == "gpu"

    def share(stage: int, offloaded: bool) -> float:
        return 0 if gpu and offloaded else 1 / scale.fewest if layout.zero >= stage else 1

    weights: float = (size.frozen + size.trainable - size.quantised) * width
    weights += size.quantised * _QUANTISED_BYTES.get(recipe.model.quantization or "", width)
    state = 2 if recipe.train.optimizer == "adamw_8bit" else 8  # Adam's two moments
    state += 4 * bool(width == 2 or layout.zero) + 4 * bool(recipe.train.ema)  # fp32 masters, and their average
    training = state * share(1, scale.offload_optimizer) + width * share(2, scale.offload_optimizer)
    # A GPU's micro-batch is sized to fill it, so what matters there is the least that has to fit.
    longest = max(shard.longest for one in plan.sets for shard in one.shards)
    step = longest * -(-max(phase.batch_size for phase in plan.phases) // scale.fewest)
    tokens = max(min(scale.micro_batch_tokens or (0 if gpu else size.cpu_tokens), step), longest)
    parts = {
        "weights": weights * share(3, scale.offload_parameters),
        "gradients and optimizer": size.trainable * training,
        "activations": tokens * size.activations.per_token(scale.gradient_checkpointing) * width,
        "overhead": _PROCESS_BYTES,
    }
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
