"""A step of DPO, SimPO, ORPO or KTO."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from raytune_vlm.objectives import preference
from raytune_vlm.objectives.settings import Kto
from raytune_vlm.objectives.sides import ScoredRow, weights_of
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Batch, Step
from raytune_vlm.training.evaluation import by_row, rows_in
from raytune_vlm.training.reference import Reference
from raytune_vlm.training.settings import TrainSettings
from raytune_vlm.training.updates.supervised import Supervised, Update


@dataclass
class Preference(Supervised):
    objective: preference.Offline
    reference: Reference | None

    def __call__(self, step: Step, lr: float, phase: TrainSettings) -> Update:
        objective, kl = self.objective, 0.0
        if objective.needs_reference:
            self.add_references(step, [row for batch in step.batches for row in batch.info["rows"]])
        if unpaired := isinstance(objective, Kto):
            mismatched = [batch for batch in step.batches if not batch.weights["loss"]]
            step = replace(step, batches=[batch for batch in step.batches if batch.weights["loss"]])
            gathered = self.peers.gather(self._scored(step, mismatched))
            kl = preference.estimate_kl([row for rows in gathered for row in rows])
        terms = {**self.engine.task.terms, **preference.coefficients(objective)}
        sums = list(weights_of([], unpaired))

        def loss(batch: Batch, log_probs: torch.Tensor) -> dict[str, torch.Tensor]:
            if not batch.weights:
                return dict.fromkeys(sums, log_probs.sum())
            rows = batch.info["rows"]
            return preference.terms(objective, rows, preference.row_log_probs(rows, log_probs), kl)

        update = self.update(self.agree(step, dict.fromkeys([*terms, *sums])), terms, lr, phase, Request(loss=loss))
        update.figures = preference.with_margin(update.figures) | ({"kl": kl} if unpaired else {})
        if "loss_loss" in update.figures:
            update.figures[f"loss_{objective.name}"] = update.figures.pop("loss_loss")
        return update

    def _scored(self, step: Step, batches: Sequence[Batch]) -> list[ScoredRow]:
        results = self.infer(self.agree(replace(step, batches=list(batches))), Request(loss=by_row))
        return [row for batch, sums in results for row in rows_in(batch, sums)]

    def add_references(self, step: Step, rows: Sequence[ScoredRow], untrained: bool = False) -> None:
        """To these rows of the step. Where the model is `untrained`, they have its reference's values already."""
        assert self.reference
        known = self.reference.log_probs
        if untrained:
            known.add(rows, self.peers)
        lacking = [batch for batch in step.batches if any(row["key"] not in known for row in batch.info["rows"])]
        if self.peers.any(bool(lacking)):
            with self.reference.in_place():
                known.add(self._scored(step, lacking), self.peers)
        for row in rows:  # another run's value differs by rounding, which would count as a preference
            row["reference"] = row["log_prob"] if untrained else known[row["key"]]
