"""Makes one rank's share of a planned step: reads its rows and has the task collate them."""

import functools
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.plan import WINDOW_SHARDS, Draw, Plan, balance
from raytune_vlm.data.shards import ShardImages, read_rows
from raytune_vlm.tasks.protocol import Batch, Sample, Step, TaskCollator

# Shards are named by content, so what a loader process has read stays true.
_rows = functools.lru_cache(4 * WINDOW_SHARDS)(read_rows)
_images = functools.lru_cache(4 * WINDOW_SHARDS)(ShardImages)


def load_sample(shard: str, row: int) -> Sample:
    return Sample(_rows(shard).slice(row, 1).to_pylist()[0], (), lambda key: _images(shard).read(key))


def drawn_sample(plan: Plan, draw: Draw, step: int) -> Sample:
    source = plan.sets[draw.source]
    features = FeatureStore(source.features).get if source.features else None
    return replace(load_sample(source.shards[draw.shard].uri, draw.row), seed=draw.seed, features=features, step=step)


@dataclass(frozen=True)
class StepMaker:
    task: TaskCollator
    plan: Plan
    rank: int
    world: int
    budget: int
    training: bool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # lets a loader process keep its copy between calls
    most_samples: int | None = None  # in a batch

    def __call__(self, number: int) -> Step:
        draws = self.plan.draws(number)
        own = [draws[place] for place in balance(draws, self.world)[self.rank]]
        samples = [drawn_sample(self.plan, draw, number) for draw in own]
        about: list[dict[str, Any]] = [
            {"id": sample.row["id"], "place": draw[:3], **({} if self.training else self.task.reference(sample.row))}
            for draw, sample in zip(own, samples, strict=True)
        ]
        return Step(number, self._collate(samples), about)

    def _collate(self, samples: list[Sample]) -> list[Batch]:
        size = self.most_samples or len(samples) or 1
        return [
            replace(batch, members=[start + member for member in batch.members])
            for start in range(0, len(samples), size)
            for batch in self.task.collate(samples[start : start + size], self.budget, self.training)
        ]
