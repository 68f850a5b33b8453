"""Decides who makes a worker's steps where it has every core of the machine, so that a loader has none to add."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from raytune_vlm.jobs.ray.datasets import stream_steps, wake_loaders
from raytune_vlm.tasks.protocol import Step
from raytune_vlm.tasks.steps import StepMaker


@dataclass
class Feeder:
    """A thread of the worker makes them. If that holds Python's lock for much of the time, a loader takes over."""

    least_seconds: float = 10  # about what starting Ray Data costs
    least_share: float = 0.2

    def __post_init__(self) -> None:
        self.handed_over = threading.Event()
        self._began, self._spent, self._waking = time.monotonic(), 0.0, False

    def __call__(self, maker: StepMaker, numbers: range) -> Iterator[Step]:
        while numbers and not self.handed_over.is_set():
            began = time.thread_time()
            step, numbers = maker(numbers[0]), numbers[1:]
            self._spent += time.thread_time() - began
            enough = max(self.least_seconds, self.least_share * (time.monotonic() - self._began))
            if self._spent >= enough and not self._waking:
                self._waking = True
                threading.Thread(target=self._wake, args=(maker,), daemon=True).start()
            yield step
        yield from stream_steps(maker, numbers, 1) if numbers else ()

    def _wake(self, maker: StepMaker) -> None:
        wake_loaders(maker)
        self.handed_over.set()
