"""Makes one rank's share of a planned step: reads its rows and has the task collate them."""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.plan import WINDOW_SHARDS, Draw, Plan, balance
from raytune_vlm.data.shards import ShardImages, read_rows
from raytune_vlm.lm.branches import with_answer
from raytune_vlm.objectives.settings import SFT, Grpo, Kto, Objective, Sft
from raytune_vlm.tasks.protocol import Batch, Sample, Step, TaskCollator

if TYPE_CHECKING:
    from raytune_vlm.tasks.language import LanguageTask

# Shards are named by content, so what a loader process has read stays true.
_rows = functools.lru_cache(4 * WINDOW_SHARDS)(read_rows)
_images = functools.lru_cache(4 * WINDOW_SHARDS)(ShardImages)


def load_sample(shard: str, row: int) -> Sample:
    return Sample(_rows(shard).slice(row, 1).to_pylist()[0], (), lambda key: _images(shard).read(key))


def drawn_sample(plan: Plan, draw: Draw, step: int) -> Sample:
    source = plan.sets[draw.source]
    shard = source.shards[draw.shard]
    features = functools.partial(FeatureStore(source.features).get, shard=shard) if source.features else None

    def partner() -> Sample:
        """Files often hold one prompt's answers side by side, or half a file apart."""
        rows = shard.rows()
        return load_sample(shard.uri, int(rows[rows.searchsorted(draw.row) - max(int(0.382 * len(rows)), 1)]))

    return replace(load_sample(shard.uri, draw.row), seed=draw.seed, features=features, step=step, partner=partner)


@dataclass
class Prompts(Step):
    """Its batches are for drawing rollouts. It is made in the worker, which collates again once it has those."""

    drawn: Sequence[Sample]
    chats: Sequence[Sample]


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
    objective: Objective = SFT

    def __call__(self, number: int) -> Step:
        draws = self.plan.draws(number)
        own = [draws[place] for place in balance(draws, self.world)[self.rank]]
        samples = [drawn_sample(self.plan, draw, number) for draw in own]
        if not self.training:
            parts = list(map(self.task.apart, samples))
            own = [draw for draw, some in zip(own, parts, strict=True) for _ in some]
            samples = [part for some in parts for part in some]
        about = list(map(self._about, own, samples))
        if self.training and isinstance(self.objective, Grpo):
            return self._prompts(number, samples, about)
        return Step(number, self._collate(samples, self._batches), about)

    def _about(self, draw: Draw, sample: Sample) -> dict[str, Any]:
        about = {"id": sample.row["id"], "place": draw[:3]}
        if self.training:
            return about
        shard = self.plan.sets[draw.source].shards[draw.shard].uri
        return about | self.task.reference(sample.row) | ({"shard": shard} if isinstance(self.objective, Grpo) else {})

    def _batches(self, samples: Sequence[Sample]) -> list[Batch]:
        if isinstance(self.objective, Sft | Grpo):
            return self.task.collate(samples, self.budget, self.training)
        from raytune_vlm.tasks import preferences

        task = cast("LanguageTask", self.task)
        return preferences.collate(task, samples, self.budget, self.training, isinstance(self.objective, Kto))

    def _prompts(self, number: int, samples: Sequence[Sample], about: list[dict[str, Any]]) -> "Prompts":
        """The chats keep the features that are read here, for the pass that trains."""
        task, kept = cast("LanguageTask", self.task), functools.cache
        chats = task.chats([replace(one, features=one.features and kept(one.features)) for one in samples], True)
        prompts = [with_answer(chat, []) for chat in chats]
        batches = self._collate(prompts, lambda rows: task.pack(rows, self.budget, training=False))
        return Prompts(number, batches, about, samples, chats)

    def _collate(self, samples: Sequence[Sample], collate: Callable[[Sequence[Sample]], list[Batch]]) -> list[Batch]:
        size = self.most_samples or len(samples) or 1
        return [
            replace(batch, members=[start + member for member in batch.members])
            for start in range(0, len(samples), size)
            for batch in collate(samples[start : start + size])
        ]
