"""The actor between a driver and its workers or trials. It imports nothing heavy, so it starts at once."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from raytune_vlm.events import Event


@dataclass(frozen=True)
class StartEvent(Event):
    workers: int


@dataclass(frozen=True)
class OutcomeEvent(Event):
    outcome: dict[str, Any] | Exception


class Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._has_outcome = False
        self._held: dict[str, Any] = {}
        self._arrived, self._stopped = asyncio.Event(), asyncio.Event()

    async def put(self, event: Event) -> None:
        self._events.append(event)
        self._has_outcome |= isinstance(event, OutcomeEvent)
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

    async def has_outcome(self) -> bool:
        return self._has_outcome

    async def stop(self) -> None:
        self._stopped.set()

    async def until_stopped(self) -> None:
        await self._stopped.wait()
