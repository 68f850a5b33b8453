"""Decides whether a run caches the output of its model's frozen lower layers. Its workers fill that cache."""

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.features import Unencoded
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.jobs.prepare.features import Visits, feature_bytes, free_bytes
from raytune_vlm.jobs.prepare.splits import Splits
from raytune_vlm.lm.spec import FrozenLayers
from raytune_vlm.models.families.base import text_width
from raytune_vlm.recipe import Recipe
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.training.layout import Layout


def cache_lower_layers(
    recipe: Recipe,
    task: Task,
    splits: Splits,
    visits: Visits,
    layout: Layout,
    sink: Sink,
    unencoded: Unencoded | None = None,
) -> None:
    """Tells the task where, or the user why not. Features that are still `unencoded` have first call on the disk."""
    if not (isinstance(task, LanguageTask) and recipe.fast.lower_layers and (count := task.lm.frozen_layers())):
        return
    quantised = recipe.model.quantization, recipe.model.double_quantization
    key = fingerprint(recipe.task, task.model_key(), task.encoder_key(layout.precision), quantised, count)
    folder, what = storage.join(recipe.data.cache, "layers-v1", key), f"The output of {count} frozen layer(s)"
    tokens = sum(shard.tokens for shard in splits.shards(*visits))
    needed = tokens * text_width(task.files.config) * (4 if layout.precision == "fp32" else 2)
    reason = task.why_lower_layers_vary() or _why_not(recipe, visits, layout)
    if not reason and needed > _room(folder) - feature_bytes(unencoded.shards if unencoded else (), layout.precision):
        reason = f"it needs up to {needed / 1e9:.1f} GB, which the disk of data.cache lacks"
    if reason:
        return sink(NoteEvent(f"{what} is not cached: {reason}."))
    claims.hold(folder)
    task.lm.cached_layers = FrozenLayers(count, folder)
    sink(NoteEvent(f"{what} is cached."))


def _why_not(recipe: Recipe, visits: Visits, layout: Layout) -> str:
    if layout.zero == 3:
        return "under ZeRO-3 every rank must run every layer"
    if recipe.model.quantization == "int8":
        return "int8 rounds a token by what else is in its batch"
    if recipe.fast.lower_layers is True:
        return ""
    if (layout.device, layout.precision) != ("cpu", "fp32") or not storage.is_local(recipe.data.cache):
        return "outside fp32 on a CPU with a local cache, that takes fast.lower_layers=true"
    return "" if max(visits["train"]) > 1.05 else "each sample is seen only once"


def _room(folder: str) -> float:
    """Most of what is free, and what the folder has already."""
    files = [storage.join(folder, name) for name in storage.listing(folder, recursive=True)]
    return 0.9 * free_bytes(folder) + sum(size or 0 for size, _ in storage.stamps(files))
