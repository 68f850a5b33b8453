"""The second stage: the sources as shards in their splits, with the task fitted to them; and the plan over those."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.settings import DataSettings, Source
from raytune_vlm.data.shards import SampleSet, Shard
from raytune_vlm.data.stored_split import stored_hold_out
from raytune_vlm.data.unread import is_ignored
from raytune_vlm.errors import UserError
from raytune_vlm.events import NoteEvent, Sink, WarningEvent
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.feedback import advice
from raytune_vlm.tasks.manifests import current_manifests
from raytune_vlm.tasks.protocol import Task, TaskReader
from raytune_vlm.tasks.reading import Manifest, Reading, accounts_for_fields, plan_readings, run_here
from raytune_vlm.training.schedule import make_plan
from raytune_vlm.training.target_metrics import require_metrics

SPLITS = ("train", "validation", "test")
_SHOWN_REJECTS, _SHOWN_FIELDS = 5, 20


@dataclass(frozen=True)
class Splits:
    sets: Mapping[str, Sequence[SampleSet]]  # for each split, one for each source
    rejects: Sequence[dict[str, Any]]
    faults: Sequence[str]  # what makes the data unusable
    reading_seconds: float
    encoding_seconds: float = 0.0

    def shards(self, *names: str) -> list[Shard]:
        return [shard for name in names for one in self.sets[name] for shard in one.shards]

    def counts(self) -> dict[str, int]:
        return {name: sum(one.count for one in self.sets[name]) for name in SPLITS} | {"rejected": len(self.rejects)}

    def fingerprints(self) -> dict[str, str]:
        return {f"data.{name}.{at}": one.fingerprint() for name in SPLITS for at, one in enumerate(self.sets[name])}

    def accept(self, sink: Sink, listed_in: str | None = None) -> None:
        """Show the rejects, list them all in a file, and raise if there are too many."""
        if listed_in:
            storage.write_lines(listed_in, self.rejects)
        lines = [f"  {one['file']}, record {one['record']}: {one['reason']}" for one in self.rejects[:_SHOWN_REJECTS]]
        if (more := len(self.rejects) - _SHOWN_REJECTS) > 0:
            lines.append(f"  and {more} more" + (f"; all are in {listed_in}" if listed_in else ""))
        if self.faults:
            raise UserError("\n".join([*self.faults, *lines]))
        if self.rejects:
            sink(WarningEvent("\n".join([f"{len(self.rejects)} record(s) rejected:", *lines])))


def read_splits(
    task: TaskReader,
    data: DataSettings,
    runtime: Runtime,
    sink: Sink,
    names: Sequence[str] = SPLITS,
    labelled: bool = True,
    without_ray: int | None = None,
) -> Splits:
    """Build the missing shards.

    Up to `without_ray` units are read in this process, which is quicker to start. Default: one for each split, unless
    this is a cluster's head.
    """
    started, fitting = time.monotonic(), tuple(names) == SPLITS or task.needs_fit()
    splitting = bool(data.validation_share and (fitting or {"train", "validation"} & set(names)))
    wanted = [name for name in SPLITS if name in names or (name == "train" and (fitting or splitting))]
    sources = [(name, source) for name in wanted for source in getattr(data, name)]
    planned = [plan_readings(task, source, data.cache, labelled or name == "train") for name, source in sources]

    def build(stale: list[Reading]) -> None:
        if len(stale) <= (len(SPLITS) * runtime.local if without_ray is None else without_ray):
            return run_here(stale)
        from raytune_vlm.jobs.ray.datasets import build_shards

        build_shards(runtime, stale, sink)

    sets: dict[str, list[SampleSet]] = {name: [] for name in SPLITS}
    rejects, faults = [], []
    for (name, source), manifest in zip(sources, current_manifests(planned, build), strict=True):
        sets[name].append(manifest.samples)
        rejects += manifest.rejects
        faults += [*_faults(source, manifest, data.max_rejected, sink), *_unread(source, manifest, task, sink)]
    if splitting and not faults:
        method = data.split_method or "hash"
        sets["train"], held = stored_hold_out(sets["train"], data.validation_share, data.split_seed, data.cache, method)
        sets["validation"] = [one for one in held if one.count]
    if not faults:
        task.fit(sets["train"] if fitting else [], [one for name in SPLITS[fitting:] for one in sets[name]])
        for text in task.warnings:
            sink(WarningEvent(text))
    return Splits({name: tuple(sets[name]) for name in SPLITS}, (*rejects,), (*faults,), time.monotonic() - started)


def _faults(source: Source, manifest: Manifest, allowed: float, sink: Sink) -> Iterator[str]:
    """What is less than a fault goes to the sink."""
    unusable, total = manifest.unusable, manifest.used + manifest.unusable
    if unusable > allowed * total:
        yield f"{source.path}: {unusable} of {total} records are unusable, above data.max_rejected ({allowed:g})"
    elif not manifest.samples.count:
        yield f"{source.path}: it has no usable records" + f" of '{source.split}'" * bool(source.split)
    elif source.images and not any(shard.images for shard in manifest.samples.shards):
        sink(WarningEvent(f"{source.path} has an `images` folder, but no record names an image; see `fields`."))
    for note, count in manifest.notes.items():
        sink(NoteEvent(f"{storage.name(source.path)}: {count} sample(s) {note}."))


def _unread(source: Source, manifest: Manifest, task: TaskReader, sink: Sink) -> Iterator[str]:
    ours = accounts_for_fields(task, source)
    expected = ["split"] * bool(source.split)
    left = [one for one in manifest.unread if not is_ignored(one.name, [*source.ignore, *expected])]
    for one in (one for one in left if one.matters and ours):
        yield (
            f"{source.path}: `{one.name}` is not read, and may change what {one.records:,} record(s) mean; one has "
            f"{one.example}. Read it by `fields`, `roles` or `prompt` (see docs/reference/data.md#unread-fields), or "
            f"leave it out with `ignore: [{one.name}]`. {advice([one.name], getattr(task, 'name', ''))}"
        ).strip()
    others = [f"`{one.name}` ({one.records:,}, such as {one.example})" for one in left if not (one.matters and ours)]
    if others:
        more = f", and {len(others) - _SHOWN_FIELDS} more" * (len(others) > _SHOWN_FIELDS)
        sink(NoteEvent(f"{storage.name(source.path)}: fields not read: {', '.join(others[:_SHOWN_FIELDS])}{more}."))


def training_plan(recipe: Recipe, task: Task, splits: Splits, sweep_metric: str | None = None) -> Plan:
    """Raises UserError where this data cannot train, or be judged, as the recipe asks."""
    require_metrics(task.directions, recipe.train.best_metric, sweep_metric)
    if task.arena() and not splits.sets["validation"]:
        raise UserError("live episodes are played when validation is scored; add data.validation or validation_share")
    for metric in task.custom_metrics:
        metric.load()
    task.check_data(sum(shard.images for shard in splits.shards("train")))
    return make_plan(recipe.train, recipe.data.train, splits.sets["train"])
