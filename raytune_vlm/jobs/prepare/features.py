"""The last stage: the frozen encoder's features, cached where that saves work."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.features import FeatureStore, Unencoded
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import SampleSet, Shard
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.jobs.prepare.splits import Splits
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.models.settings import Precision
from raytune_vlm.objectives.settings import Grpo
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.protocol import TaskEncoder

Visits = Mapping[str, Sequence[float]]  # how often each sample of each set of a split will be seen


def training_visits(plan: Plan, recipe: Recipe, splits: Splits, runs: int = 1) -> Visits:
    """A reference, or the drawing of rollouts, sees a sample before the pass that trains on it."""
    scoring, passes = recipe.eval, 1 + any(one.needs_reference or isinstance(one, Grpo) for one in recipe.objectives())
    validation, epochs = splits.sets["validation"], sum(phase.steps // phase.epoch_steps for phase in plan.phases)
    rounds = plan.steps // scoring.every if scoring.every else -(-epochs // scoring.every_epochs)
    scored = Plan.once(validation, 1, scoring.max_samples).steps / max(splits.counts()["validation"], 1)
    return {
        "train": [passes * runs * plan.passes(at) for at in range(len(plan.sets))],
        "validation": [passes * scored * (runs * max(rounds, 1) + scoring.before)] * len(validation),
        "test": [passes * runs] * len(splits.sets["test"]),
    }


def worth_encoding(recipe: Recipe, task: TaskEncoder, splits: Splits, visits: Visits) -> list[Shard]:
    wanted = not task.why_not_frozen() and recipe.fast.features
    seen = [pair for name in visits for pair in zip(splits.sets[name], visits[name], strict=True)]
    chosen = [one for one, times in seen if wanted is True or (wanted and _repeats(one, times))]
    return list({shard.digest: shard for one in chosen for shard in one.shards}.values())


def _repeats(one: SampleSet, times: float) -> bool:
    """Whether the encoder would otherwise run more often than there are images."""
    return times * sum(shard.image_uses for shard in one.shards) > 1.05 * sum(shard.images for shard in one.shards)


def with_features(
    recipe: Recipe,
    task: TaskEncoder,
    splits: Splits,
    visits: Visits,
    runtime: Runtime,
    sink: Sink,
    build: Callable[..., float] | None = None,
) -> Splits:
    """Each set whose features are complete points at them. Those missing come from `build`, by default Ray Data."""
    splits, wanted = plan_features(recipe, task, splits, visits, runtime, sink)
    if not wanted:
        return splits
    seconds = (build or _on_ray)(runtime, task, runtime.layout(recipe).precision, wanted.store, wanted.shards, sink)
    wanted.mark_covered()
    return replace(splits, encoding_seconds=seconds)


def features_for_run(
    recipe: Recipe, task: TaskEncoder, splits: Splits, visits: Visits, runtime: Runtime, sink: Sink
) -> tuple[Splits, Unencoded | None]:
    """With what is left for the run's own workers to encode, where a pipeline would have no more cores than they."""
    if runtime.local and runtime.runs == 1 and runtime.device() == "cpu":
        return plan_features(recipe, task, splits, visits, runtime, sink)
    return with_features(recipe, task, splits, visits, runtime, sink), None


def plan_features(
    recipe: Recipe, task: TaskEncoder, splits: Splits, visits: Visits, runtime: Runtime, sink: Sink
) -> tuple[Splits, Unencoded | None]:
    """The splits as they will be, and what must be encoded first."""
    if not recipe.fast.features or not any(shard.images for shard in splits.shards(*visits)):
        return splits, None
    if reason := task.why_not_frozen():
        sink(NoteEvent(f"Image features are not cached: {reason}."))
        return splits, None
    precision, reason = runtime.layout(recipe).precision, "each is seen only once"
    store, sets = FeatureStore.of(recipe.data.cache, task.encoder_key(precision)), dict(splits.sets)
    lacking = store.uncovered(splits.shards(*visits))
    missing = [shard for shard in worth_encoding(recipe, task, splits, visits) if shard.digest in lacking]
    if (needed := feature_bytes(missing, precision)) > 0.9 * free_bytes(store.folder):
        missing, reason = [], f"they need {needed / 1e9:.1f} GB, which the disk of data.cache lacks"
    lacking -= {shard.digest for shard in missing}
    for name in visits:
        sets[name] = [
            one if any(shard.digest in lacking for shard in one.shards) else replace(one, features=store.folder)
            for one in sets[name]
        ]
        if not all(one.features for one in sets[name]):
            sink(NoteEvent(f"The features of {name} images are not cached: {reason}."))
    planned = replace(splits, sets={name: tuple(some) for name, some in sets.items()})
    return planned, Unencoded(store, missing) if missing else None


def _on_ray(*given: Any) -> float:
    from raytune_vlm.jobs.ray.datasets import build_features

    return build_features(*given)


def feature_bytes(shards: Sequence[Shard], precision: Precision) -> int:
    return sum(shard.encoded_bytes for shard in shards) // (1 if precision == "fp32" else 2)


def free_bytes(uri: str) -> float:
    if not storage.is_local(uri):
        return float("inf")
    path = Path(storage.locate(uri)[1])
    return shutil.disk_usage(next(folder for folder in [path, *path.parents] if folder.exists())).free
