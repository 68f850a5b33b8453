"""Keeps two processes out of one run's folder, on storage that has no locks."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from raytune_vlm import storage
from raytune_vlm.errors import UserError

LEASE_SECONDS = 90


@contextmanager
def hold(folder: str) -> Iterator[None]:
    """Each process writes its own claim and then looks for others, so two can never both go on."""
    mine = storage.join(folder, f"lease-{uuid.uuid4().hex}.json")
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
        for name in storage.listing(folder):
            if name.startswith("lease-") and storage.join(folder, name) != mine:
                _outlast(folder, storage.join(folder, name))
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
