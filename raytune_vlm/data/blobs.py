"""Keeps many keyed arrays in few large files, from which each is read with one ranged request.

A blob is entries end to end, each a safetensors file with its key and checksum. It exists once its index is written.
"""

import time
import uuid
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from safetensors.numpy import load, save

from raytune_vlm import storage
from raytune_vlm.data.batches import Arrays
from raytune_vlm.storage import checksums

BLOB_BYTES = 1 << 27
_BLOB_SECONDS = 60  # the most work that a kill loses
_INDEXES_AT_ONCE = 256


class Place(NamedTuple):
    blob: str
    start: int
    size: int


def entry_of(key: str, arrays: Arrays) -> bytes:
    return checksums.sealed(save(dict(arrays), {"key": key, checksums.KEY: checksums.BLANK}))


def arrays_in(key: str, entry: bytes) -> Arrays | None:
    """None for an entry that is damaged, or another key's."""
    header = entry[: 8 + int.from_bytes(entry[:8], "little")]
    return load(entry) if f'"key":"{key}"'.encode() in header and checksums.is_sound(entry) else None


class Blobs:
    def __init__(self, folder: str) -> None:
        self.folder = storage.join(folder, "blobs")

    def file(self, blob: str) -> str:
        return storage.join(self.folder, f"{blob}.bin")

    def index(self, blob: str) -> str:
        return storage.join(self.folder, f"{blob}.json")

    def write(self, entries: Mapping[str, bytes]) -> dict[str, Place]:
        """As one blob. Their names sort by age."""
        blob, places, start = f"{time.time_ns():016x}{uuid.uuid4().hex[-16:]}", {}, 0
        for key, entry in entries.items():
            places[key], start = Place(blob, start, len(entry)), start + len(entry)
        if entries:
            storage.write(self.file(blob), b"".join(entries.values()))
            checksums.write_json(self.index(blob), {"entries": {key: place[1:] for key, place in places.items()}})
        return places

    def read(self, key: str, place: Place) -> Arrays | None:
        with suppress(FileNotFoundError):
            return arrays_in(key, storage.read_range(self.file(place.blob), place.start, place.size))
        return None

    def places(self, but: Container[str] = ()) -> Iterator[tuple[str, Place]]:
        """Every entry, oldest first, `but` for those of some blobs. It takes a request for each blob."""
        names = set(storage.listing(self.folder))
        stems = sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))
        blobs = [blob for blob in stems if f"{blob}.bin" in names and blob not in but]
        for at in range(0, len(blobs), _INDEXES_AT_ONCE):
            some = blobs[at : at + _INDEXES_AT_ONCE]
            for blob, index in zip(some, storage.for_each(checksums.read_json, [*map(self.index, some)]), strict=True):
                yield from ((key, Place(blob, *span)) for key, span in (index["entries"] if index else {}).items())


class BlobWriter:
    """Gathers entries until they are large or old enough. The caller flushes the last."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs, self.pending = blobs, dict[str, bytes]()
        self._size, self._since = 0, time.monotonic()

    def add(self, entries: Mapping[str, bytes]) -> dict[str, Place]:
        """Returns what was written, if anything."""
        self._since = self._since if self.pending else time.monotonic()
        self.pending.update(entries)
        self._size += sum(map(len, entries.values()))
        return self.flush() if self._size >= BLOB_BYTES or time.monotonic() > self._since + _BLOB_SECONDS else {}

    def flush(self) -> dict[str, Place]:
        entries, self.pending, self._size = self.pending, {}, 0
        return self.blobs.write(entries)
