"""Keeps a folder to one process at a time, on storage that has no locks."""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.storage import owners

LEASE_SECONDS = 90
_held: dict[str, str] = {}  # by this process: a folder, and its lease


class LeaseLost(RunError):
    """Whoever meets it writes nothing more into the folder."""


def require_lease(lease: str) -> None:
    """A process that takes a folder over removes the earlier lease first."""
    if lease and not storage.exists(lease):
        raise LeaseLost(f"another process has taken {storage.parent(lease)} over, so this one stops and leaves it")


def lease_over(folder: str) -> str:
    """The lease that this process took on a folder, or on one above it. Empty if it took none."""
    while folder not in _held and folder != (above := storage.parent(folder)):
        folder = above
    return _held.get(folder, "")


@contextmanager
def leased(folder: str) -> Iterator[None]:
    """Each process writes its own claim and then looks for others, so two never go on."""
    mine, released = storage.join(folder, f"lease-{uuid.uuid4().hex}.json"), threading.Event()
    owner = owners.this_process()

    def others() -> list[str]:
        names = (name for name in storage.listing(folder) if name.startswith("lease-"))
        return [uri for name in names if (uri := storage.join(folder, name)) != mine]

    def renew() -> float:
        storage.write_json(mine, {**owner, "expires": (expires := time.time() + LEASE_SECONDS)})
        return expires

    def keep(expires: float) -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                if not storage.exists(mine):
                    return
                renewed = renew()
                if time.time() > expires and others():  # after a pause, the claim is a new one
                    return storage.delete(mine)
                expires = renewed

    keeper = threading.Thread(target=keep, args=(renew(),), daemon=True)
    keeper.start()
    try:
        for other in others():
            _outlast(folder, other)
        _held[folder] = mine
        yield
    finally:
        if _held.get(folder) == mine:
            del _held[folder]
        released.set()
        keeper.join()
        storage.delete(mine)


def _outlast(folder: str, uri: str) -> None:
    """Remove a dead owner's lease, and refuse a live one's. Of another host, only time can tell which it is."""
    first = None
    while lease := _read_lease(uri):
        if not owners.is_alive(lease):
            storage.delete(uri)
        elif owners.is_here(lease) or lease != (first := first or lease):
            paused = ", which seems to be paused; continue it or end it" * (time.time() > lease["expires"])
            raise UserError(f"{folder} is in use by process {lease['pid']} on {lease['host']}{paused}")
        else:
            time.sleep(1)


def _read_lease(uri: str) -> dict[str, Any] | None:
    with suppress(ValueError, FileNotFoundError):
        return json.loads(storage.read(uri))
    return None
