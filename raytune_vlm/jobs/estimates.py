"""Sizes a run up before it starts: its tokens, memory and cache, and the samples that leak into its scores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data.shards import SampleSet, stored_files
from raytune_vlm.jobs.preparation import Preparation, feature_bytes
from raytune_vlm.tasks.protocol import Task

_PROCESS_BYTES = 1.0e9  # a worker's libraries, or on a GPU the CUDA context and its work space
_QUANTISED_BYTES = {"nf4": 0.55, "int8": 1.0}  # a weight, with its share of the scales


def estimate(ready: Preparation) -> dict[str, Any]:
    plan = ready.plan()
    tokens = sum(plan.passes(at) * shard.tokens for at, one in enumerate(plan.sets) for shard in one.shards)
    files = {
        file for sets in ready.sets.values() for one in sets for shard in one.shards for file in stored_files(shard)
    }
    cache = {
        "shards": sum(size or 0 for size, _ in storage.stamps(list(files))),
        "features": feature_bytes(ready.worth_encoding(ready.visits()), ready.likely_layout.precision),
    }
    overlap = {split: _overlap(ready.task, ready.sets["train"], ready.sets[split]) for split in ("validation", "test")}
    return {"tokens": round(tokens), "memory": _memory(ready), "cache_bytes": cache, "overlap": overlap}


def _memory(ready: Preparation) -> dict[str, Any] | None:
    """On the device of one of the fewest workers that the recipe allows."""
    if (size := ready.task.footprint()) is None:
        return None
    recipe, layout, scale = ready.recipe, ready.likely_layout, ready.recipe.scale
    width, gpu = 4 if layout.precision == "fp32" else 2, layout.device == "gpu"

    def share(stage: int, offloaded: bool) -> float:
        return 0 if gpu and offloaded else 1 / scale.fewest if layout.zero >= stage else 1

    weights: float = (size.frozen + size.trainable - size.quantised) * width
    weights += size.quantised * _QUANTISED_BYTES.get(recipe.model.quantization or "", width)
    state = 2 if recipe.train.optimizer == "adamw_8bit" else 8  # Adam's two moments
    state += 4 * bool(width == 2 or layout.zero) + 4 * bool(recipe.train.ema)  # fp32 masters, and their average
    training = state * share(1, scale.offload_optimizer) + width * share(2, scale.offload_optimizer)
    # A GPU's micro-batch is sized to fill it, so what matters there is the least that has to fit.
    longest = max(shard.longest for one in ready.sets["train"] for shard in one.shards)
    step = longest * -(-max(course.batch_size for course in ready.plan().courses) // scale.fewest)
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


def _links(task: Task, sets: Sequence[SampleSet]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each shard, its rows' subjects and the row that each belongs to."""
    for shard in (shard for one in sets for shard in one.shards):
        column = task.subjects(shard)
        yield column.flatten().to_numpy(), column.value_parent_indices().to_numpy()


def _overlap(task: Task, train: Sequence[SampleSet], scored: Sequence[SampleSet]) -> int:
    """How many scored samples have a subject in common with a training sample."""
    if not (held := list(_links(task, scored))):
        return 0
    wanted = np.unique(np.concatenate([links for links, _ in held]))
    seen = np.zeros(len(wanted), bool)
    for links, _ in _links(task, train):
        places = np.searchsorted(wanted, links).clip(max=len(wanted) - 1)
        seen[places[wanted[places] == links]] = True
    return sum(len(np.unique(rows[seen[np.searchsorted(wanted, links)]])) for links, rows in held)
