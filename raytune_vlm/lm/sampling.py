"""What a caller asks of generation, and what it gets back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raytune_vlm.errors import UserError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    """The default is one greedy answer, as in evaluation."""

    temperature: float = 0.0
    top_p: float = 1.0
    n: int = 1  # answers to each prompt
    seed: int = 0  # with the record and the answer's number, it decides every draw
    stop: Sequence[str] = ()  # an answer ends before the first of these
    max_new_tokens: int | None = None  # default: the recipe's
    json_schema: Mapping[str, Any] | None = None  # default: the recipe's

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        faults = {
            "temperature must be 0 or more": not 0 <= self.temperature < math.inf,
            "top_p must be above 0 and at most 1": not 0 < self.top_p <= 1,
            "n must be 1 or more": self.n < 1,
            "max_new_tokens must be 1 or more": self.max_new_tokens is not None and self.max_new_tokens < 1,
            "a stop string cannot be empty": not all(self.stop),
        }
        for fault in (fault for fault, found in faults.items() if found):
            raise UserError(fault)


GREEDY = SamplingParams()


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: FinishReason  # `stop` at an end token or a stop string; `length` at the token limit
    token_ids: tuple[int, ...]  # all that were drawn, with the end token or the stop string's
    prompt_tokens: int

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Delta:
    """A token as it is drawn. Text that may yet be part of a stop string, a mark or a character comes later."""

    sample: int  # which of the prompt's `n` answers
    token_id: int
    text: str
    finish_reason: FinishReason | None
