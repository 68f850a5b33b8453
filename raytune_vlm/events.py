"""What a job tells its watchers as it goes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    trial: str = field(default="", kw_only=True)  # in a sweep, the one that it comes from


@dataclass(frozen=True)
class NoteEvent(Event):
    text: str


class WarningEvent(NoteEvent):
    """Something that may spoil the result."""


class TrialEndEvent(NoteEvent):
    """Its text is the trial's status."""


@dataclass(frozen=True)
class ProgressEvent(Event):
    name: str
    done: int
    total: int
    loss: float | None = None  # of a training step
    reward: float | None = None  # of its rollouts, where the loss says little


@dataclass(frozen=True)
class EvaluationEvent(Event):
    step: int
    total: int
    validation: Mapping[str, float | None]


Sink = Callable[[Event], None]
