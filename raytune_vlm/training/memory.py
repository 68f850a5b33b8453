"""Shares a device's memory out. `check` and the workers both count here, so a run fits where `check` says that it does.

Budgets follow from the card's size rather than from what is free, so that a resumed run packs as the first did.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raytune_vlm.data.packing import largest_pack
from raytune_vlm.data.shards import SampleSet
from raytune_vlm.models.footprint import FILL, MOST_TOKENS, PROCESS_BYTES, Footprint
from raytune_vlm.objectives.settings import Grpo, Objective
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

    @property
    def _fill(self) -> float:
        return FILL if self.layout.device == "gpu" else 1

    def to_train(self, tokens: int) -> float:
        how = self.scale.gradient_checkpointing, self.layout.zero == 3
        return self.size.activations.bytes_to_train(tokens, self._width, *how) / self._fill

    def to_score(self, tokens: int, samples: int) -> float:
        return self.size.activations.bytes_to_score(tokens, self._width, samples, self._new_tokens) / self._fill

    def training_budget(self, card: int, longest: int, most: int) -> int:
        """The largest, up to `most`, whose packs fit when samples have up to `longest` tokens."""
        room = card - sum(self.resident().values())
        return _largest(lambda tokens: self.to_train(largest_pack(tokens, longest)) <= room, most)

    def scoring_budget(self, card: int, longest: int) -> Budget:
        """Answers may take half of the room that the longest prompt leaves, and prompts get the rest."""
        room, most = card - sum(self.resident().values()), 2 * (self.scale.micro_batch_tokens or MOST_TOKENS)
        half = (room + self.to_score(longest, 0)) / 2
        samples = _largest(lambda samples: self.to_score(longest, samples) <= half, SCORED_AT_ONCE)
        tokens = _largest(lambda tokens: self.to_score(largest_pack(tokens, longest), samples) <= room, most)
        return Budget(tokens, samples)


def with_rollouts(scoring: EvalSettings, objectives: Sequence[Objective]) -> tuple[EvalSettings, int, int]:
    """Scoring's budget serves for drawing rollouts too. Returns it so, the most of those a prompt, and their length."""
    if not (drawing := [one for one in objectives if isinstance(one, Grpo)]):
        return scoring, 0, 0
    rollouts, tokens = max(one.rollouts for one in drawing), max(one.max_new_tokens for one in drawing)
    most = max(tokens, scoring.max_new_tokens * scoring.generate)
    return scoring.model_copy(update={"generate": True, "max_new_tokens": most}), rollouts, tokens


def longest_in(*sets: Sequence[SampleSet]) -> int:
    return max((shard.longest for some in sets for one in some for shard in one.shards), default=0)


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """From 1, whether that fits or not."""
    return max(bisect.bisect(range(1, most + 1), False, key=lambda count: not fits(count)), 1)
