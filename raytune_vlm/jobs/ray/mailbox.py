"""The actor between a driver and its workers or trials. It imports nothing heavy, so it starts at once."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from raytune_vlm.events import Event

_IDLE_SECONDS = 20  # then waiting workers end, in case their devices are what the next trial's preparation needs


@dataclass(frozen=True)
class StartEvent(Event):
    workers: int


@dataclass(frozen=True)
class OutcomeEvent(Event):
    outcome: dict[str, Any] | Exception


class Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._held: dict[str, Any] = {}
        self._arrived, self._stopped = asyncio.Event(), asyncio.Event()

    async def put(self, event: Event) -> None:
        self._events.append(event)
        self._arrived.set()

    async def take(self, seconds: float) -> list[Event]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), seconds)
        self._arrived.clear()
        events, self._events = self._events, []
        return events

    async def hold(self, name: str, value: Any) -> None:
        self._held[name] = value

    async def fetch(self, name: str) -> Any:
        return self._held[name]

    async def stop(self) -> None:
        self._stopped.set()

    async def until_stopped(self) -> None:
        await self._stopped.wait()


class WorkerMailbox(Mailbox):
    """Hands the same workers one run after another. A run is theirs, even across restarts, until it has an outcome."""

    def __init__(self) -> None:
        super().__init__()
        self._runs, self._last, self._closed = 0, False, False
        self._spec: list[Any] | None = None  # a reference, which Ray leaves alone inside a list
        self._changed = asyncio.Event()

    async def put(self, event: Event) -> None:
        if isinstance(event, OutcomeEvent):
            self._spec = None
            self._closed |= isinstance(event.outcome, Exception)
        await super().put(event)

    async def begin(self, spec: list[Any], last: bool) -> bool:
        """False if the workers have been told to end, or are still busy."""
        if self._closed or self._spec:
            return False
        self._stopped.set()
        self._runs, self._spec, self._stopped = self._runs + 1, spec, asyncio.Event()
        self._last = self._closed = last
        self._changed.set()
        return True

    async def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def next_run(self, done: int) -> tuple[int, list[Any], bool] | None:
        """Its number, its spec, and whether it is the last."""
        while not (self._spec and self._runs > done):
            if self._closed:
                return None
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _IDLE_SECONDS)
                continue
            if self._runs and not self._spec:
                await self.close()
        return self._runs, self._spec, self._last
