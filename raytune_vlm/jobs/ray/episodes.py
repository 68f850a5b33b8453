"""The Ray Data pipeline that plays live episodes outside training: each actor has a model and its own browsers."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytune_vlm.events import ProgressEvent, Sink
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.episodes import Episodes, Line, Player, in_order
from raytune_vlm.tasks.protocol import Task

if TYPE_CHECKING:
    from raytune_vlm.training.evaluation import Checkpoint

_PART = 32  # most episodes that share the start of their environments


@dataclass(frozen=True)
class Agent:
    """The model that answers."""

    recipe: Recipe
    task: Task
    checkpoint: "Checkpoint | None" = None
    sampling: SamplingParams = GREEDY


class _Actor:
    def __init__(self, agent: Agent | None, precision: Precision, threads: int, episodes: Episodes, parts: int) -> None:
        self.agent, self.precision, self.threads, self.episodes, self.parts = agent, precision, threads, episodes, parts

    @functools.cached_property
    def model(self) -> Any:
        from raytune_vlm.jobs.ray.datasets import placed
        from raytune_vlm.training.evaluation import scoring_model

        assert self.agent
        return scoring_model(self.agent.task, placed(self.precision, self.threads), self.agent.checkpoint)

    def play(self, part: int) -> list[Line]:
        numbers = range(part, self.episodes.count, self.parts)  # neighbours are alike, so each part gets some of all
        if not (agent := self.agent):
            with Player(self.episodes, numbers) as player:
                return player.lines
        from raytune_vlm.training.evaluation import usual_budget
        from raytune_vlm.training.playing import play_alone

        budget = usual_budget(agent.recipe.scale, self.model.placement.device.type != "cpu").tokens
        longest = agent.recipe.eval.max_new_tokens
        return play_alone(self.model, agent.task, self.episodes, numbers, budget, longest, agent.sampling)

    def __call__(self, row: dict[str, int]) -> dict[str, Any]:
        lines = self.play(int(row["number"]))
        return {"lines": json.dumps(lines), "count": len(lines)}


def _here(actor: _Actor, name: str, sink: Sink) -> Iterator[list[Line]]:
    sink(ProgressEvent(name, done := 0, actor.episodes.count))
    for lines in map(actor.play, range(actor.parts)):
        sink(ProgressEvent(name, done := done + len(lines), actor.episodes.count))
        yield lines


def play(runtime: Runtime, episodes: Episodes, agent: Agent | None, name: str, sink: Sink) -> list[Line]:
    """A line for each episode. One local worker without a model needs no Ray."""
    workers = runtime.scale.most
    parts = min(workers * -(-episodes.count // (workers * _PART)), episodes.count)
    if not agent and workers == 1 and runtime.local:
        played = _here(_Actor(None, "fp32", 1, episodes, parts), name, sink)
    else:
        from raytune_vlm.jobs.ray.datasets import follow, numbered, on_pool

        runtime.start()
        precision = runtime.layout(agent.recipe).precision if agent else "fp32"
        dataset = numbered(range(parts)).map(_Actor, **on_pool(runtime, parts, agent, precision, episodes, parts))
        played = (json.loads(row["lines"]) for row in follow(dataset, name, episodes.count, sink))
    return in_order(line for lines in played for line in lines)
