"""Brings steps to the loop ahead of time, and has the ranks agree on each before it runs."""

import queue
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from raytune_vlm.data.batches import Batch, Step
from raytune_vlm.errors import RunError
from raytune_vlm.training.peers import Peers

if TYPE_CHECKING:
    from raytune_vlm.tasks.protocol import Task
    from raytune_vlm.tasks.steps import StepMaker

Stream = Callable[["StepMaker", range], Iterable[Step]]  # makes these steps, in order


def stream_here(maker: "StepMaker", numbers: range) -> Iterable[Step]:
    return map(maker, numbers)


def ahead(steps: Iterable[Step], numbers: range, device: torch.device) -> Generator[Step, None, None]:
    """The steps, fetched and pinned by a thread that stays two ahead."""
    ready: queue.Queue[Step | BaseException] = queue.Queue(2)
    closed = threading.Event()

    def fetch() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            for step in steps:
                for batch in step.batches if device.type != "cpu" else ():
                    batch.pinned = {name: torch.from_numpy(array).pin_memory() for name, array in batch.arrays.items()}
                ready.put(step)
                if closed.is_set():
                    return
            ready.put(RunError("the data ended before the plan did"))
        except BaseException as error:
            ready.put(error)

    def drain() -> Iterator[Step]:
        try:
            yield None  # type: ignore[misc]
            for number in numbers:
                if isinstance(step := ready.get(), BaseException):
                    raise step
                if step.number != number:
                    raise RunError(f"the data of step {step.number} arrived for step {number}")
                yield step
        finally:
            closed.set()
            while not ready.empty():
                ready.get()

    threading.Thread(target=fetch, daemon=True).start()
    next(started := drain())  # so that closing it stops the thread even if no step was taken
    return started  # type: ignore[return-value]


@dataclass(frozen=True)
class Agreement:
    batches: list[Batch]  # this rank's, with fillers: every rank runs as many
    weights: dict[str, float]  # of the whole step
    encodes: bool  # on any rank
    samples: int
    tokens: int


def agree(step: Step, task: "Task", peers: Peers, terms: Collection[str]) -> Agreement:
    own = [sum(batch.weights.get(name, 0) for batch in step.batches) for name in terms]
    encodes = any(batch.encodes for batch in step.batches)
    table = peers.table([len(step.batches), encodes, len(step.samples), sum(b.tokens for b in step.batches), *own])
    _, encoding, samples, tokens, *weights = table.sum(0).tolist()
    fillers = [task.filler() for _ in range(int(table[:, 0].max()) - len(step.batches))]
    by_term = dict(zip(terms, weights, strict=True))
    return Agreement(step.batches + fillers, by_term, bool(encoding), int(samples), int(tokens))
