"""Shares a device's memory out. `check` and the workers both count here, so what the one says fits the other can run.

Budgets follow from the card's size rather than from what is free, so that a resumed run packs as the first did.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from raytune_vlm.models.footprint import FILL, MOST_TOKENS, PROCESS_BYTES, Footprint
from raytune_vlm.training.layout import Layout
from raytune_vlm.training.settings import EvalSettings, ScaleSettings, TrainSettings

SCORED_AT_ONCE = 64  # samples a worker takes at a time
_QUANTISED_BYTES = {"nf4": 0.55, "int8": 1.0}  # a weight, with its share of the scales
_GATHERED = 10**9  # the parameters that ZeRO-3 holds whole at one time


class Budget(NamedTuple):
    """The most that one forward pass of an evaluation takes."""

    tokens: int
    samples: int = SCORED_AT_ONCE


@dataclass(frozen=True)
class Memory:
    """Of one worker's device, in bytes."""

    size: Footprint
    layout: Layout
    scale: ScaleSettings
    scoring: EvalSettings
    quantization: str | None
    train: TrainSettings | None = None  # None where the model only scores, and so is whole
    workers: int = 1

    @property
    def _width(self) -> int:
        return 4 if self.layout.precision == "fp32" else 2

    @property
    def _new_tokens(self) -> int:
        return self.scoring.max_new_tokens * self.scoring.generate

    def resident(self) -> dict[str, float]:
        """What is there whatever the batch."""
        size, scale, width, gpu = self.size, self.scale, self._width, self.layout.device == "gpu"
        weights: float = (size.frozen + size.trainable - size.quantised) * width
        weights += size.quantised * _QUANTISED_BYTES.get(self.quantization or "", width)
        if not self.train:
            return {"weights": weights, "overhead": PROCESS_BYTES}

        def share(stage: int, offloaded: bool) -> float:
            return 0 if gpu and offloaded else 1 / self.workers if self.layout.zero >= stage else 1

        state = 2 if self.train.optimizer == "adamw_8bit" else 8  # Adam's two moments
        state += 4 * bool(width == 2 or self.layout.zero) + 4 * bool(self.train.ema)  # fp32 masters, and their average
        state += 4 * (width == 2)  # the gradient in fp32, during the update
        training = state * share(1, scale.offload_optimizer) + width * share(2, scale.offload_optimizer)
        return {
            "weights": weights * share(3, scale.offload_parameters),
            **({"gathered weights": min(weights, _GATHERED * width)} if self.layout.zero == 3 else {}),
            "gradients and optimizer": size.trainable * training,
            "overhead": PROCESS_BYTES,
        }

    def _bytes(self, numbers: float) -> float:
        """With what the allocator wastes."""
        return numbers * self._width * (1 / FILL if self.layout.device == "gpu" else self.size.activations.cpu_waste)

    def to_train(self, tokens: int) -> float:
        return self._bytes(self.size.activations.to_train(tokens, self.scale.gradient_checkpointing))

    def to_score(self, budget: Budget) -> float:
        return self._bytes(self.size.activations.to_score(*budget, self._new_tokens))

    def training_budget(self, card: int, most: int) -> int:
        room = card - sum(self.resident().values())
        return _largest(lambda tokens: self.to_train(tokens) <= room, most)

    def scoring_budget(self, card: int) -> Budget:
        """Answers may take half of the room, and the prompts get the rest."""
        room, most = card - sum(self.resident().values()), 2 * (self.scale.micro_batch_tokens or MOST_TOKENS)
        samples = _largest(lambda samples: self.to_score(Budget(0, samples)) <= room / 2, SCORED_AT_ONCE)
        return Budget(_largest(lambda tokens: self.to_score(Budget(tokens, samples)) <= room, most), samples)


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """From 1, whether that fits or not."""
    return max(bisect.bisect(range(1, most + 1), False, key=lambda count: not fits(count)), 1)
