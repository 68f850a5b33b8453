"""A run's folder: whose it is, who is working in it, and how it ended."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from raytune_vlm import storage
from raytune_vlm.errors import UserError

VERSION = 1
LEASE_SECONDS = 90
_OURS = ("recipe.yaml", "result.json", "metrics.jsonl", "checkpoints", "adapter", "model")


class RunFolder:
    def __init__(self, uri: str) -> None:
        self.uri = uri

    def path(self, *names: str) -> str:
        return storage.join(self.uri, *names)

    def record(self) -> dict[str, Any] | None:
        """run.json: the format's version, the run's id and its identity."""
        if storage.exists(self.uri) and not storage.is_folder(self.uri):
            raise UserError(f"{self.uri} is a file, not a run's folder")
        record = storage.read_json(self.path("run.json"))
        if record and record["version"] > VERSION:
            raise UserError(f"{self.uri} was written by a later release; upgrade raytune_vlm")
        return record

    def reference_steps(self) -> list[int]:
        """Those whose checkpoints are the references of the phases after them."""
        return storage.read_json(self.path("references.json")) or []

    def write_reference_steps(self, steps: list[int]) -> None:
        storage.write_json(self.path("references.json"), steps)

    def result(self) -> dict[str, Any] | None:
        return storage.read_json(self.path("result.json"))

    def write_result(self, result: Mapping[str, Any]) -> None:
        storage.write_json(self.path("result.json"), result)

    def refuse_another(
        self, section: str, values: Mapping[str, Any], chosen: Mapping[str, Any], free: Sequence[str] = ()
    ) -> None:
        """Raise if the folder holds another run. A key it does not know counts only if it is among `chosen`.

        So a setting that a later release adds, left at its default, does not make an old run a stranger. Keys at
        or below those in `free` never count.
        """
        if (record := self.record()) is None:
            if taken := [name for name in _OURS if storage.exists(self.path(name))]:
                raise UserError(f"output: {self.uri} is not a run's folder, yet has {taken[0]}; choose another")
            return
        below = tuple(f"{key}." for key in free)
        stored = {key: value for key, value in record[section].items() if not f"{key}.".startswith(below)}
        if keys := [key for key in {**stored, **chosen} if stored.get(key) != values.get(key)]:
            lines = "".join(f"\n  {key}: was {stored.get(key)!r:.60}, now {values.get(key)!r:.60}" for key in keys)
            raise UserError(f"{self.uri} holds a different run. Choose another output, or undo these changes:{lines}")

    def begin(self, settings: Mapping[str, Any], inputs: Mapping[str, Any], recipe: str) -> None:
        if self.record() is None:
            record = {"version": VERSION, "id": uuid.uuid4().hex, "settings": settings, "inputs": inputs}
            storage.write_json(self.path("run.json"), record)
        storage.write(self.path("recipe.yaml"), recipe.encode())
        storage.delete(self.path("result.json"))

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Storage has no locks, so each process writes its own claim and then looks for others: two never go on."""
        mine = self.path(f"lease-{uuid.uuid4().hex}.json")
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        released = threading.Event()

        def renew() -> None:
            storage.write_json(mine, {**owner, "expires": time.time() + LEASE_SECONDS})

        def keep() -> None:
            while not released.wait(LEASE_SECONDS / 6):
                with suppress(OSError):
                    renew()

        renew()
        keeper = threading.Thread(target=keep, daemon=True)
        keeper.start()
        try:
            for name in storage.listing(self.uri):
                if name.startswith("lease-") and self.path(name) != mine:
                    _outlast(self.uri, self.path(name))
            yield
        finally:
            released.set()
            keeper.join()
            storage.delete(mine)


def _outlast(folder: str, uri: str) -> None:
    """Remove a dead owner's lease, and refuse a live one's. Of another host, only time can tell which it is."""
    first = None
    while lease := _read_lease(uri):
        here = lease["host"] == socket.gethostname()
        if time.time() > lease["expires"] or (here and not _is_alive(lease)):
            storage.delete(uri)
        elif here or lease != (first := first or lease):
            raise UserError(f"{folder} is in use by process {lease['pid']} on {lease['host']}")
        else:
            time.sleep(1)


def _read_lease(uri: str) -> dict[str, Any] | None:
    with suppress(json.JSONDecodeError):
        return storage.read_json(uri)
    return None


def _is_alive(lease: Mapping[str, Any]) -> bool:
    try:
        process = psutil.Process(lease["pid"])
        return abs(process.create_time() - lease["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
