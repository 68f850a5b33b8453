"""A step whose loss is the task's own, and what the other objectives build on."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Batch, Step
from raytune_vlm.training.engine import Engine
from raytune_vlm.training.feed import Agreement, agree
from raytune_vlm.training.peers import Peers
from raytune_vlm.training.settings import TrainSettings


@dataclass
class Update:
    """What a step did, over all ranks."""

    loss: float
    norm: float  # infinite where fp16 overflowed, and the update was skipped
    finite: bool
    samples: int
    tokens: int
    figures: dict[str, float] = field(default_factory=dict)  # more for the step's line


@dataclass
class Supervised:
    engine: Engine
    peers: Peers

    def __call__(self, step: Step, lr: float, phase: TrainSettings) -> Update:
        terms = self.engine.task.terms
        return self.update(self.agree(step, terms), terms, lr, phase, Request())

    def agree(self, step: Step, terms: Collection[str] = ()) -> Agreement:
        return agree(step, self.engine.task, self.peers, terms)

    def request(self, agreed: Agreement, request: Request) -> Request:
        """Ranks must run the same modules when calling one gathers its weights or reduces its gradients."""
        model, sharded = self.engine.model, self.engine.model.placement.sharded
        encode = agreed.encodes and self.peers.world > 1 and (sharded or model.encoder_trains)
        return replace(request, encode=encode, any_rank=self.peers.any if sharded else bool)

    def update(
        self,
        agreed: Agreement,
        terms: Mapping[str, float],
        lr: float,
        phase: TrainSettings,
        request: Request,
    ) -> Update:
        """`terms` have their coefficients. The other sums that the ranks agreed on are only recorded."""
        engine, shares = self.engine, {name: 1 / weight if weight else 0.0 for name, weight in agreed.weights.items()}
        factors = {name: terms.get(name, 0.0) for name in shares}
        totals, norm = engine.step(agreed.batches, shares, self.request(agreed, request), lr, phase, factors)
        means = dict(zip(shares, self.peers.table(totals.tolist()).sum(0).tolist(), strict=True))
        loss, norm = sum(means[name] * factor for name, factor in terms.items()), float(norm)
        finite = math.isfinite(loss) and (engine.skipped or 0 <= norm < math.inf)
        norm = math.inf if engine.skipped else norm
        parts = engine.part_norms.take(norm, self.peers) if engine.part_norms else {}
        figures = {f"grad_norm_{part}": one for part, one in parts.items()}
        figures |= {f"loss_{name}": means[name] for name in terms if len(terms) > 1}
        figures |= {name: mean for name, mean in means.items() if name not in terms and shares[name]}
        return Update(loss, norm, finite, agreed.samples, agreed.tokens, figures)

    @torch.no_grad()
    def infer(self, agreed: Agreement, request: Request) -> list[tuple[Batch, Any]]:
        """This rank's batches, each with its sums, as in evaluation."""
        self.engine.deepspeed.eval()
        request = self.request(agreed, request)
        results = [(batch, self.engine.deepspeed(batch, request)[0]) for batch in agreed.batches]
        return [(batch, sums) for batch, sums in results if batch.tokens]
