"""A step of GRPO: draw rollouts, reward them, and update on those that have something to teach."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, cast

import torch

from raytune_vlm import storage
from raytune_vlm.data.plan import Plan
from raytune_vlm.lm.branches import with_answer
from raytune_vlm.lm.drafts import Rollout
from raytune_vlm.lm.sampling import Completion, SamplingParams
from raytune_vlm.objectives import grpo
from raytune_vlm.objectives.settings import Grpo
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Batch, Step
from raytune_vlm.tasks.rewards import Group, Rewarder, Scores
from raytune_vlm.tasks.steps import Prompts
from raytune_vlm.training.feed import Agreement
from raytune_vlm.training.reference import Reference
from raytune_vlm.training.rewarded import kept_group, reward_figures
from raytune_vlm.training.settings import TrainSettings
from raytune_vlm.training.updates.supervised import Supervised, Update

_KEPT_GROUPS = 4


@dataclass
class GroupRelative(Supervised):
    objective: Grpo
    reference: Reference | None
    plan: Plan
    budget: int
    run: str

    def __post_init__(self) -> None:
        self.task = cast(LanguageTask, self.engine.task)
        self.rewarder = Rewarder(self.task, self.objective.rewards)

    def __call__(self, step: Step, lr: float, phase: TrainSettings) -> Update:
        objective, prompts = self.objective, cast(Prompts, step)
        groups = list(map(Group, prompts.drawn, prompts.chats, self._draw(prompts)))
        at, done = self.plan.locate(step.number)
        planned = self.plan.phases[at]
        scores = self.rewarder(groups, step.number - 1, self.plan.steps, done / planned.epoch_steps)
        own = [(one.completions, scored) for one, scored in zip(groups, scores, strict=True)]
        drawn, rewarded = zip(*(group for some in self.peers.gather(own) for group in some), strict=True)
        spread = grpo.spread([total for one in rewarded for total in one.totals])
        advantages = [grpo.advantages(objective, one.totals, spread) for one in scores]
        if step.number % objective.keep_every == 0 or done in (0, planned.steps - 1):
            self._keep(step, groups, scores, advantages)
        rollouts = [one for completions in drawn for one in completions]
        tokens = sum(one.completion_tokens for one in rollouts if self._counts(one))
        weights = {"loss": grpo.divisor(objective, len(rollouts), tokens)}
        weights |= dict.fromkeys(["kl"] * objective.needs_reference + ["clipped"] * (objective.updates > 1), tokens)
        agreed = self.agree(replace(step, batches=self._collate(groups, advantages)), self.task.terms)
        agreed = replace(agreed, batches=agreed.batches or [self.task.filler()], weights=agreed.weights | weights)
        update = self._learn(agreed, lr, phase)
        update.figures |= reward_figures(rewarded) | _rollout_figures(rollouts, rewarded)
        return update

    @torch.no_grad()
    def _draw(self, step: Prompts) -> list[list[Completion]]:
        """Each draw is seeded by its sample's visit, so it is the same on any rank and after a resume."""
        objective, agreed = self.objective, self.agree(step)
        params = SamplingParams(objective.temperature, objective.top_p, max_new_tokens=objective.max_new_tokens)
        drafts = [[Rollout(params, json.dumps(one.seed), at) for at in range(objective.rollouts)] for one in step.drawn]
        request = self.request(agreed, Request(predict=True, scores=False, max_new_tokens=objective.max_new_tokens))
        self.engine.deepspeed.eval()
        for batch in agreed.batches:
            self.engine.deepspeed(batch, replace(request, drafts=[drafts[member] for member in batch.members]))
        return [[cast(Completion, draft.completion) for draft in own] for own in drafts]

    def _counts(self, rollout: Completion) -> bool:
        return not (self.objective.mask_truncated and rollout.finish_reason == "length")

    def _collate(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[Batch]:
        """Without KL, a rollout that is no better or worse than its group has no gradient."""
        taught = [
            (group.chat, rollout.token_ids, advantage)
            for group, own in zip(groups, advantages, strict=True)
            for rollout, advantage in zip(group.completions, own, strict=True)
            if self._counts(rollout) and (advantage or self.objective.beta)
        ]
        rows = [with_answer(chat, ids) for chat, ids, _ in taught]
        batches = self.task.pack(rows, self.budget, training=True) if rows else []
        for batch in batches:
            batch.info["rollouts"] = [len(taught[member][1]) for member in batch.members]
            batch.info["advantages"] = [taught[member][2] for member in batch.members]
        return batches

    def _learn(self, agreed: Agreement, lr: float, phase: TrainSettings) -> Update:
        objective, request = self.objective, Request(temperature=self.objective.temperature)
        old: dict[int, torch.Tensor] = {}
        references: dict[int, torch.Tensor] = {}
        if self.reference and objective.needs_reference:
            with self.reference.in_place():
                results = self.infer(agreed, replace(request, loss=lambda _, log_probs: {"tokens": log_probs}))
            references = {id(batch): sums["tokens"] for batch, sums in results}

        def loss(batch: Batch, log_probs: torch.Tensor) -> dict[str, torch.Tensor]:
            if not batch.weights:
                return dict.fromkeys(("loss", "kl", "clipped"), log_probs.sum())
            earlier = old.setdefault(id(batch), log_probs.detach()), references.get(id(batch))
            return grpo.terms(objective, batch.info["rollouts"], batch.info["advantages"], log_probs, *earlier)

        updates: list[Update] = []
        while len(updates) < objective.updates and all(one.finite for one in updates):
            updates.append(self.update(agreed, self.task.terms, lr, phase, replace(request, loss=loss)))
        figures = {name: fmean(one.figures[name] for one in updates) for name in updates[0].figures}
        means = {name: fmean(getattr(one, name) for one in updates) for name in ("loss", "norm")}
        return replace(updates[-1], loss=means["loss"], norm=means["norm"], figures=figures)

    def _keep(self, step: Step, *each: Any) -> None:
        """A few groups for the report, those with a spread first."""
        own = [{"step": step.number, **kept_group(*one)} for one in zip(step.samples, *each, strict=True)]
        lines = [line for some in self.peers.gather(own) for line in some]
        lines.sort(key=lambda line: (not any(one["advantage"] for one in line["rollouts"]), line["seed"]))
        uri = storage.join(self.run, "rollouts", f"step-{step.number:08d}.jsonl")
        self.peers.on_first(lambda: storage.write_lines(uri, lines[:_KEPT_GROUPS]), "writing rollouts")


def _rollout_figures(rollouts: Sequence[Completion], scores: Sequence[Scores]) -> dict[str, float]:
    spreads = [grpo.spread(one.totals) for one in scores]
    return {
        "reward_std": fmean(spreads),
        "zero_spread": fmean(not one for one in spreads),
        "truncated": fmean(one.finish_reason == "length" for one in rollouts),
        "rollout_tokens": fmean(one.completion_tokens for one in rollouts),
    }
