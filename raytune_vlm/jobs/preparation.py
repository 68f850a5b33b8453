"""The preparation that every job starts with: shards, the split, the plan and features."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import SampleSet, Shard
from raytune_vlm.data.split import hold_out
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.runtime import Runtime
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import Recipe
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.tasks.reading import collect, plan_readings, run_here
from raytune_vlm.training.journal import Sink
from raytune_vlm.training.layout import Layout, settle
from raytune_vlm.training.objectives import require_objectives
from raytune_vlm.training.schedule import make_plan

SPLITS = ("train", "validation", "test")
_SHOWN_REJECTS = 5


@dataclass
class Preparation:
    """A recipe's task and data, readied a stage at a time."""

    recipe: Recipe
    runtime: Runtime
    sink: Sink
    use_ray: bool = True
    sets: dict[str, list[SampleSet]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    rejects: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    reading_seconds: float = 0.0
    encoding_seconds: float = 0.0
    most_without_ray: int = 8  # more units than this are worth starting Ray for, whatever `use_ray` says

    def __post_init__(self) -> None:
        recipe, device = self.recipe, self.runtime.device()
        # What `layout` gives, but for bf16 against fp16, which only a GPU can be asked about.
        self.likely_layout = settle(recipe.train, recipe.scale, recipe.model, recipe.fast, device, has_bf16=True)
        self._plan: Plan | None = None
        self.task: Task = recipe.make_task()
        for note in self.task.check():
            self._note(note)
        _require_shardable(self.task, self.likely_layout)
        for varied in recipe.variants():  # a sweep's every trial is checked before any starts
            layout, task = settle(varied.train, varied.scale, varied.model, varied.fast, device, True), self.task
            if any(getattr(varied, key) != getattr(recipe, key) for key in ("model", "lora", "fast", self.task.name)):
                (task := varied.make_task()).check()
            _require_shardable(task, layout)

    def _note(self, text: str) -> None:
        self.sink({"kind": "note", "text": text})

    def layout(self) -> Layout:
        recipe, device = self.recipe, self.runtime.device()
        has_bf16 = device == "gpu" and recipe.train.precision == "auto" and self.runtime.has_bf16()
        return settle(recipe.train, recipe.scale, recipe.model, recipe.fast, device, has_bf16)

    def require_shared(self, output: bool) -> None:
        paths = {key: path for key, path in self.recipe.paths().items() if output or key != "output"}
        self.runtime.require_shared(paths, written=("output", "data.cache"))

    def read(self, splits: Sequence[str] = SPLITS, labelled: bool = True) -> None:
        """Build the missing shards, and note in `faults` what makes the data unusable."""
        data, started = self.recipe.data, time.monotonic()
        fitting = tuple(splits) == SPLITS or self.task.needs_fit()
        splits = [*splits, "train"] if fitting else splits
        splitting = bool(data.validation_share and {"train", "validation"} & set(splits))
        sources = [
            (s, source) for s in SPLITS if s in splits or (splitting and s == "train") for source in getattr(data, s)
        ]
        planned = [
            plan_readings(self.task, source, data.cache, labelled or split == "train") for split, source in sources
        ]
        stale = {one.key: one for readings in planned for one in readings if not one.is_current()}
        if stale and (self.use_ray or len(stale) > self.most_without_ray):
            from raytune_vlm.jobs.pipelines import build_shards

            build_shards(self.runtime, list(stale.values()), self.sink)
        else:
            run_here(list(stale.values()))
        for (split, source), readings in zip(sources, planned, strict=True):
            manifest = collect(readings)
            self.sets[split].append(manifest.samples)
            self.rejects += manifest.rejects
            total = manifest.used + manifest.unusable
            if manifest.unusable > data.max_rejected * total:
                self.faults.append(
                    f"{source.path}: {manifest.unusable} of {total} records are unusable, "
                    f"above data.max_rejected ({data.max_rejected:g})"
                )
            elif not manifest.samples.count:
                self.faults.append(
                    f"{source.path}: it has no usable records" + f" of '{source.split}'" * bool(source.split)
                )
            elif source.images and not any(shard.images for shard in manifest.samples.shards):
                text = f"{source.path} has an `images` folder, but no record names an image; see `fields`."
                self.sink({"kind": "warning", "text": text})
            for note, count in manifest.notes.items():
                self._note(f"{storage.name(source.path)}: {count} sample(s) {note}.")
        if splitting and not self.faults:
            self.sets["train"], held = hold_out(self.sets["train"], data.validation_share, data.split_seed)
            self.sets["validation"] = [one for one in held if one.count]
        if not self.faults:
            self._fit(fitting)
        self.reading_seconds += time.monotonic() - started

    def _fit(self, learning: bool) -> None:
        others = [one for split in SPLITS[learning:] for one in self.sets[split]]
        self.task.fit(self.sets["train"] if learning else [], others)
        for text in self.task.doubts:
            self.sink({"kind": "warning", "text": text})
        require_objectives(["loss", *self.task.metrics], self.recipe.train.best_metric, self.recipe.tune.metric)

    def accept(self, listed_in: str | None = None) -> None:
        """Show the rejects, list them all in a file, and raise if there are too many."""
        if listed_in:
            storage.write_lines(listed_in, self.rejects)
        lines = [f"  {one['file']}, record {one['record']}: {one['reason']}" for one in self.rejects[:_SHOWN_REJECTS]]
        if len(self.rejects) > _SHOWN_REJECTS:
            more = len(self.rejects) - _SHOWN_REJECTS
            lines.append(f"  and {more} more" + (f"; all are in {listed_in}" if listed_in else ""))
        if self.faults:
            raise UserError("\n".join(self.faults + lines))
        if self.rejects:
            self.sink({"kind": "warning", "text": "\n".join([f"{len(self.rejects)} record(s) rejected:", *lines])})

    def plan(self) -> Plan:
        if self._plan is None or self._plan.sets != self.sets["train"]:  # `encode` gives the sets their features
            self.task.check_data(sum(shard.images for one in self.sets["train"] for shard in one.shards))
            self._plan = make_plan(self.recipe.train, self.recipe.data.train, self.sets["train"])
        return self._plan

    def counts(self) -> dict[str, int]:
        return {split: sum(one.count for one in self.sets[split]) for split in SPLITS} | {"rejected": len(self.rejects)}

    def inputs(self) -> dict[str, str]:
        """Fingerprints of what the run starts from, whatever the paths."""
        data = {f"data.{s}.{at}": one.fingerprint() for s in SPLITS for at, one in enumerate(self.sets[s])}
        return {"model": self.task.model_key(), **data}

    def untuned_scores(self) -> str:
        """The cache file for the scores before training, named by all that they depend on."""
        recipe = self.recipe
        scoring = recipe.eval.model_dump(include={"generate", "max_new_tokens", "max_samples"})
        model = recipe.model.model_dump(exclude={"name", "revision", "init_from", "parts", "freeze_layers"})
        data = [one.fingerprint() for one in self.sets["validation"]]
        key = fingerprint(recipe.task, self.task.model_key(), model, self.layout().precision, scoring, data)
        return storage.join(recipe.data.cache, "scores-v1", f"{key}.json")

    def visits(self, runs: int = 1) -> dict[str, list[float]]:
        """How often training will see each sample of each set."""
        plan, scoring = self.plan(), self.recipe.eval
        epochs = sum(course.steps // course.epoch_steps for course in plan.courses)
        rounds = plan.steps // scoring.every if scoring.every else -(-epochs // scoring.every_epochs)
        scored = Plan.once(self.sets["validation"], 1, scoring.max_samples).steps / max(self.counts()["validation"], 1)
        return {
            "train": [runs * plan.passes(at) for at in range(len(self.sets["train"]))],
            "validation": [scored * (runs * max(rounds, 1) + scoring.before)] * len(self.sets["validation"]),
            "test": [runs] * len(self.sets["test"]),
        }

    def worth_encoding(self, visits: dict[str, list[float]]) -> list[Shard]:
        """The shards for which cached features would save work."""
        wanted = not self.task.why_not_frozen() and self.recipe.fast.features
        seen = [(one, times) for s in visits for one, times in zip(self.sets[s], visits[s], strict=True)]
        chosen = [one for one, times in seen if wanted is True or (wanted and self._repeats(one, times))]
        return list({shard.digest: shard for one in chosen for shard in one.shards}.values())

    def encode(self, visits: dict[str, list[float]]) -> None:
        """Cache the features of the sets where that saves work, and use them wherever they are complete."""
        shards = (shard for split in visits for one in self.sets[split] for shard in one.shards)
        if not self.recipe.fast.features or not any(shard.images for shard in shards):
            return
        if reason := self.task.why_not_frozen():
            return self._note(f"Image features are not cached: {reason}.")
        precision = self.layout().precision
        store = FeatureStore.of(self.recipe.data.cache, self.task.encoder_key(precision))
        missing = [shard for shard in self.worth_encoding(visits) if not store.covers(shard)]
        needed = feature_bytes(missing, precision)
        reason = "each is seen only once"
        if needed > 0.9 * _free_bytes(store.folder):
            reason = f"they need {needed / 1e9:.1f} GB, which the disk of data.cache lacks"
        elif missing:
            from raytune_vlm.jobs.pipelines import build_features

            self.encoding_seconds += build_features(self.runtime, self.task, precision, store, missing, self.sink)
        for split in visits:
            sets = self.sets[split]
            sets[:] = [
                replace(one, features=store.folder) if all(map(store.covers, one.shards)) else one for one in sets
            ]
            if not all(one.features for one in sets):
                self._note(f"The features of {split} images are not cached: {reason}.")

    def _repeats(self, one: SampleSet, times: float) -> bool:
        """Whether the encoder would otherwise run more often than there are images."""
        images, uses = sum(s.images for s in one.shards), sum(s.image_uses for s in one.shards)
        return times * uses > 1.05 * images

    def summary(self) -> dict[str, Any]:
        splits = {}
        for split in SPLITS:
            if shards := [shard for one in self.sets[split] for shard in one.shards]:
                count = sum(shard.count for shard in shards)
                splits[split] = {
                    "samples": count,
                    "shortest": min(shard.shortest for shard in shards),
                    "mean": round(sum(shard.tokens for shard in shards) / count),
                    "longest": max(shard.longest for shard in shards),
                }
        return {"records": self.counts(), "splits": splits, "steps": self.plan().steps, "rejects": self.rejects}


def feature_bytes(shards: Sequence[Shard], precision: Precision) -> int:
    return sum(shard.encoded_bytes for shard in shards) // (1 if precision == "fp32" else 2)


def _require_shardable(task: Task, layout: Layout) -> None:
    if layout.zero == 3 and (reason := task.why_not_sharded()):
        raise UserError(f"scale.zero: {reason}")


def _free_bytes(uri: str) -> float:
    if not storage.is_local(uri):
        return float("inf")
    path = Path(storage.locate(uri)[1])
    return shutil.disk_usage(next(folder for folder in [path, *path.parents] if folder.exists())).free
