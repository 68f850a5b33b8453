"""Decides whether a run caches the output of its model's frozen lower layers. Its workers fill that cache."""

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.jobs.prepare.features import Visits, free_bytes
from raytune_vlm.jobs.prepare.splits import Splits
from raytune_vlm.lm.spec import FrozenLayers
from raytune_vlm.recipe import Recipe
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.training.layout import Layout


def cache_lower_layers(recipe: Recipe, task: Task, splits: Splits, visits: Visits, layout: Layout, sink: Sink) -> None:
    """Tells the task where, or the user why not."""
    if not (isinstance(task, LanguageTask) and recipe.fast.lower_layers and (count := task.lm.frozen_layers())):
        return
    quantised = recipe.model.quantization, recipe.model.double_quantization
    key = fingerprint(task.model_key(), task.encoder_key(layout.precision), quantised, count)
    folder, what = storage.join(recipe.data.cache, "layers-v1", key), f"The output of {count} frozen layer(s)"
    if reason := task.why_lower_layers_vary() or _why_not(recipe, task, splits, visits, layout, folder):
        return sink(NoteEvent(f"{what} is not cached: {reason}."))
    claims.hold(folder)
    task.lm.cached_layers = FrozenLayers(count, folder)
    sink(NoteEvent(f"{what} is cached."))


def _why_not(recipe: Recipe, task: LanguageTask, splits: Splits, visits: Visits, layout: Layout, folder: str) -> str:
    config, tokens = task.files.config, sum(shard.tokens for shard in splits.shards(*visits))
    needed = tokens * config.get("text_config", config)["hidden_size"] * (4 if layout.precision == "fp32" else 2)
    if layout.zero == 3:
        return "under ZeRO-3 every rank must run every layer"
    if recipe.model.quantization == "int8":
        return "int8 rounds a token by what else is in its batch"
    if needed > 0.9 * free_bytes(folder):
        return f"it needs up to {needed / 1e9:.1f} GB, which the disk of data.cache lacks"
    if recipe.fast.lower_layers is True:
        return ""
    if layout.device != "cpu" or not storage.is_local(folder):
        return "with a GPU or an object store, reading it may cost more than it saves; fast.lower_layers=true does it"
    return "" if max(visits["train"]) > 1.05 else "each sample is seen only once"
