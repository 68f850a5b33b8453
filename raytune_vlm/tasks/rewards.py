"""Pays a prompt's rollouts: by the task's built-in rewards, and by users' functions."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.batches import Sample
from raytune_vlm.data.shards import SampleSet, read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.lm.sampling import Completion
from raytune_vlm.objectives.settings import Reward
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.custom_rewards import CustomReward, TrainerState, make_calls
from raytune_vlm.tasks.protocol import Task


@dataclass(frozen=True)
class Group:
    """The answers drawn for one prompt."""

    sample: Sample  # the stored row
    chat: Sample  # as it is worded on this visit
    completions: Sequence[Completion]


@dataclass
class Scores:
    """A group's rewards. None stands where one does not apply."""

    totals: list[float | None]  # each completion's weighted sum
    by_name: dict[str, list[float | None]]  # unweighted
    reference: dict[str, Any]  # what was asked and wanted on this visit
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from `log_metric`


class Rewarder:
    def __init__(self, task: Task, rewards: Sequence[Reward]) -> None:
        self.task, self.rewards, offered = task, rewards, task.built_in_rewards()
        for name in (one.name for one in rewards if one.is_built_in and one.name not in offered):
            raise UserError(
                f"objective.rewards: the task `{task.name}` has no reward '{name}'; {suggest(name, offered)} "
                "(or give package.module:name)"
            )
        self._built_in = {one.name: offered[one.name] for one in rewards if one.is_built_in}
        self._custom = {one.name: CustomReward(one.function) for one in rewards if not one.is_built_in}

    def require_use(self, train: Sequence[SampleSet], columns: Sequence[str]) -> None:
        """Raise UserError for a reward that could pay for nothing in this data, whose records have these columns."""
        for name, reward in self._built_in.items():
            if all(reward({**one, "prediction": ""}) is None for one in self._references(train)):
                raise UserError(
                    f"objective.rewards: `{name}` applies to no training record; see docs/reference/rewards.md"
                )
        for function in self._custom.values():
            function.require(columns)

    def _references(self, sets: Sequence[SampleSet]) -> Iterator[dict[str, Any]]:
        for shard in (shard for one in sets for shard in one.shards):
            rows = read_rows(shard.uri).take(shard.rows()).to_batches(64)
            yield from (one for some in rows for row in some.to_pylist() for one in self.task.drawn_references(row))

    def __call__(self, groups: Sequence[Group], step: int = 0, steps: int = 0, epoch: float = 0.0) -> list[Scores]:
        """A user's function gets one group at a time, so that it pays the same however a step is shared out."""
        scores, state = list(map(self._by_task, groups)), TrainerState(step, steps, epoch)
        calls = [
            function.call(group.sample.row["id"], self._columns(group, one), group.chat, group.completions, state)
            for group, one in zip(groups, scores, strict=True)
            for function in self._custom.values()
        ]
        for (one, name), paid in zip(itertools.product(scores, self._custom), make_calls(calls), strict=True):
            one.by_name[name] = paid.rewards
            one.extras |= paid.extras
            for metric, values in paid.metrics.items():
                one.metrics.setdefault(metric, []).extend(values)
        for one in scores:
            one.by_name = {reward.name: one.by_name[reward.name] for reward in self.rewards}
            one.totals = list(map(self._total, zip(*one.by_name.values(), strict=True)))
        return scores

    def _by_task(self, group: Group) -> Scores:
        reference = self.task.reference(group.chat.row)
        lines = [
            {**reference, "prediction": one.text, "cut_off": one.finish_reason == "length"} for one in group.completions
        ]
        return Scores([], {name: list(map(reward, lines)) for name, reward in self._built_in.items()}, reference)

    def _columns(self, group: Group, scores: Scores) -> dict[str, Any]:
        """As in a table, a record has None for those that only others have."""
        known = dict.fromkeys(self.task.record_columns)
        return {"reference": scores.reference, **known, **json.loads(group.sample.row["record"])}

    def _total(self, values: Sequence[float | None]) -> float | None:
        paid = [one.weight * value for one, value in zip(self.rewards, values, strict=True) if value is not None]
        return sum(paid) if paid else None
