"""What a run's objectives decide: how steps are made, trained on and judged, and which model is the reference."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from raytune_vlm.data.plan import Plan
from raytune_vlm.objectives.settings import Grpo, Objective, Sft
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Step
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.checkpoints import Kept
from raytune_vlm.training.engine import Engine
from raytune_vlm.training.evaluation import Tally, tally_step
from raytune_vlm.training.feed import Stream, ahead, stream_here
from raytune_vlm.training.memory import Budget
from raytune_vlm.training.peers import Peers
from raytune_vlm.training.reference import Reference
from raytune_vlm.training.rewarded import rewarder_of
from raytune_vlm.training.updates.grpo import GroupRelative
from raytune_vlm.training.updates.preference import Preference
from raytune_vlm.training.updates.supervised import Supervised


@dataclass
class Phases:
    """Made before a checkpoint is restored, while the model is still the first phase's reference."""

    engine: Engine
    peers: Peers
    plan: Plan
    run: str
    references: str
    budget: int
    scoring_budget: Budget
    stream: Stream

    def __post_init__(self) -> None:
        self.task, self.objectives = self.engine.task, self.engine.task.objectives
        compares = any(one.needs_reference for one in self.objectives)
        self._reference = Reference(self.engine, self.peers, Kept(self.run), self.references) if compares else None
        starts = [self.plan.phase_steps(phase).start - 1 for phase in range(len(self.objectives))]
        self.reference_steps = starts[1:] if compares else []  # whose checkpoints are kept
        alike = not compares and all(one == self.objectives[0] for one in self.objectives)
        self.unranked_steps = 0 if alike else starts[-1]  # their scores cannot be set beside the last phase's
        self.updaters = list(map(self._updater, self.objectives))
        self._rewarder = rewarder_of(self.task)

    def _updater(self, objective: Objective) -> Supervised:
        if isinstance(objective, Sft):
            return Supervised(self.engine, self.peers)
        if isinstance(objective, Grpo):
            return GroupRelative(self.engine, self.peers, objective, self._reference, self.plan, self.budget, self.run)
        return Preference(self.engine, self.peers, objective, self._reference)

    def arrive(self, step: int) -> None:
        """Take up the reference of this step's phase."""
        if self._reference:
            self._reference.move_to(max((one for one in self.reference_steps if one < step), default=0))

    def flush(self) -> None:
        self.engine.model.flush()
        if self._reference:
            self._reference.flush()

    def _steps(self, plan: Plan, numbers: range, training: bool, objective: Objective) -> Generator[Step, None, None]:
        tokens, samples = self.scoring_budget
        most, stream = None if training else samples, self.stream
        if training and isinstance(objective, Grpo):
            most, stream = max(samples // objective.rollouts, 1), stream_here
        elif training:
            tokens = self.budget
        place = self.peers.rank, self.peers.world
        maker = StepMaker(self.task, plan, *place, tokens, training, most_samples=most, objective=objective)
        return ahead(stream(maker, numbers), numbers, self.engine.model.placement.device)

    def training_steps(self, first: int) -> Generator[Any, None, None]:
        """None once the loaders have begun, and then the steps. Phases of one objective share a stream."""
        begun = False
        for objective, phases in itertools.groupby(range(len(self.objectives)), self.objectives.__getitem__):
            if numbers := range(first, self.plan.phase_steps(max(phases)).stop):
                with closing(self._steps(self.plan, numbers, True, objective)) as steps:
                    yield from itertools.chain([None] * (not begun), steps)
                first, begun = numbers.stop, True
        yield None

    def is_finite(self, step: Step) -> bool:
        """Whether the weights as they now are give a finite loss on a micro-batch of a step that has labels."""
        if isinstance(self.objectives[-1], Grpo):
            return True
        agreed = (last := self.updaters[-1]).agree(replace(step, batches=step.batches[:1]))
        own = [float(one) for _, sums in last.infer(agreed, Request()) for one in sums.values()]
        return not self.peers.any(not all(map(math.isfinite, own)))

    def scoring_steps(self, plan: Plan) -> Iterator[Step]:
        return self._steps(plan, range(1, plan.steps + 1), False, self.objectives[-1])

    def tally(self, step: Step, request: Request, untrained: bool) -> Tally:
        """Of this rank's share of a scoring step, by the last phase's objective."""
        agreed = (last := self.updaters[-1]).agree(step)
        self.engine.deepspeed.eval()
        request = last.request(agreed, request)
        tally = tally_step(self.engine.deepspeed, step, agreed.batches, request, rewarder=self._rewarder)
        if isinstance(last, Preference) and last.objective.needs_reference:
            last.add_references(step, tally.rows, untrained)
        return tally
