"""What a run records of rewarded answers."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

from raytune_vlm.lm.drafts import Draft
from raytune_vlm.objectives.settings import Grpo
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.tasks.rewards import Group, Rewarder, Scores
from raytune_vlm.tasks.steps import load_sample

if TYPE_CHECKING:
    from raytune_vlm.tasks.language import LanguageTask


def rewarder_of(task: Task) -> Rewarder | None:
    """For evaluation."""
    return Rewarder(task, objective.rewards) if isinstance(objective := task.objectives[-1], Grpo) else None


def add_rewards(
    rewarder: Rewarder, lines: Sequence[dict[str, Any]], drafts: Sequence[Sequence[Draft]]
) -> list[dict[str, float]]:
    """To lines of predictions.jsonl, in place of the `shard` that their steps gave them. Returns what each got."""
    rewarded = [(line, own[0].completion) for line, own in zip(lines, drafts, strict=False) if "shard" in line]
    samples = [load_sample(line.pop("shard"), line["place"][2]) for line, _ in rewarded]
    completions = [[completion] if completion else [] for _, completion in rewarded]
    scores = rewarder(list(map(Group, samples, cast("LanguageTask", rewarder.task).chats(samples, False), completions)))
    figures = [reward_figures([one]) for one in scores]
    for (line, _), own in zip(rewarded, figures, strict=True):
        line |= own
    return figures


def named_rewards(scores: Scores) -> dict[str, list[float | None]]:
    return {"reward": scores.totals, **{f"reward_{name}": values for name, values in scores.by_name.items()}}


def reward_figures(groups: Sequence[Scores]) -> dict[str, float]:
    """Means over the answers that each applies to. What a user's function logged has `logged_` before its name."""
    values: dict[str, list[float]] = {}
    for one in groups:
        logged: dict[str, Any] = {f"logged_{name}": own for name, own in one.metrics.items()}
        for name, own in (named_rewards(one) | logged).items():
            values.setdefault(name, []).extend(value for value in own if value is not None)
    return {name: fmean(own) for name, own in values.items() if own}


def kept_group(about: Mapping[str, Any], group: Group, scores: Scores, advantages: Sequence[float]) -> dict[str, Any]:
    """A line of a file in `rollouts/`."""
    rollouts = [
        {
            "text": one.text,
            "reward": scores.totals[at],
            "rewards": {name: values[at] for name, values in scores.by_name.items()},
            "advantage": advantages[at],
            "cut_off": one.finish_reason == "length",
            "extras": {name: values[at] for name, values in scores.extras.items()},
        }
        for at, one in enumerate(group.completions)
    ]
    return {**about, "seed": group.sample.seed, "reference": scores.reference, "rollouts": rollouts}
