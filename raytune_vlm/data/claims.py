"""What each job uses of a cache, so that pruning spares the running ones and takes the longest unused first.

A job writes what it holds and then waits for any pruning to end; pruning announces itself and then reads what is held.
Whichever comes second sees the other, so no lock is needed.
"""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raytune_vlm import storage
from raytune_vlm.credentials import without_secrets
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.settings import fingerprint
from raytune_vlm.storage import checksums, owners
from raytune_vlm.storage.uris import split

FOLDER = "claims-v1"
PRUNING = "pruning"
_SECONDS = 300  # for which another host believes a claim that is not renewed
_open: list["Claim"] = []


class Claim:
    """Its names are paths in the cache, of a folder or of files without their suffixes."""

    def __init__(self, cache: str, job: str, sink: Sink, kind: str) -> None:
        self.cache, self._job, self._sink = cache, without_secrets(job), sink
        self.held: set[str] = set()
        self.used: set[str] = set()
        self._file = storage.join(cache, FOLDER, f"{kind}-{uuid.uuid4().hex}.json")
        self._lock, self._ended, self._written = threading.Lock(), threading.Event(), False

    def names(self, uris: Iterable[str]) -> set[str]:
        root = split(storage.join(self.cache, ""))[0]
        return {path.removeprefix(root) for uri in uris if (path := split(uri)[0]).startswith(root)}

    def _record(self) -> dict[str, Any]:
        return {"job": self._job, "time": time.time(), "used": sorted(self.used)}

    def write(self) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            owner = owners.this_process() | {"expires": time.time() + _SECONDS}
            checksums.write_json(self._file, self._record() | {"held": sorted(self.held), "owner": owner})
            if not self._written:
                threading.Thread(target=self._renew, daemon=True).start()
            self._written = True

    def _renew(self) -> None:
        while not self._ended.wait(_SECONDS / 5):
            with suppress(OSError):
                self.write()

    def hold(self, names: set[str]) -> None:
        if names <= self.held:
            return
        self.held = self.held | names
        with suppress(OSError):  # a cache that is only read still serves
            self.write()
        if self._is_pruned():
            self._sink(NoteEvent("Waiting for the cache to be pruned."))
            while self._is_pruned():
                time.sleep(0.5)

    def _is_pruned(self) -> bool:
        return any(map(is_running, read_claims(self.cache, PRUNING).values()))

    def end(self) -> None:
        """Jobs that used the same leave one record between them."""
        with self._lock:
            self._ended.set()
        if self._written and self.used:
            name = f"ended-{fingerprint(sorted(self.used))}.json"
            with suppress(OSError):
                checksums.write_json(storage.join(self.cache, FOLDER, name), self._record())
        if self._written:
            with suppress(OSError):
                storage.delete(self._file)


@contextmanager
def claimed(cache: str, job: str, sink: Sink, kind: str = "running") -> Iterator[Claim]:
    """`hold` and `note` count within the block. Nothing is written until something is held."""
    _open.append(claim := Claim(cache, job, sink, kind))
    try:
        yield claim
    finally:
        _open.remove(claim)
        claim.end()


def note(*uris: str) -> None:
    """The job uses these, and would make them again if they went."""
    for claim in _open:
        claim.used = claim.used | claim.names(uris)


def hold(*uris: str) -> None:
    """The job cannot do without these. Call it before looking whether they are there."""
    note(*uris)
    for claim in _open:
        claim.hold(claim.names(uris))


def hold_folder(folder: str) -> None:
    """All of it stays while the job runs, though only what is noted counts as used."""
    for claim in _open:
        claim.hold(claim.names([folder]))


def release_folder(folder: str) -> None:
    for claim in _open:
        if (names := claim.names([folder])) & claim.held:
            claim.held = claim.held - names
            with suppress(OSError):
                claim.write()


def read_claims(cache: str, kind: str = "") -> dict[str, dict[str, Any]]:
    """By their files."""
    folder = storage.join(cache, FOLDER)
    files = [storage.join(folder, name) for name in storage.listing(folder) if name.startswith(kind)]
    return {file: one for file, one in zip(files, storage.for_each(checksums.read_json, files), strict=True) if one}


def is_running(claim: dict[str, Any]) -> bool:
    return "owner" in claim and owners.is_alive(claim["owner"])
