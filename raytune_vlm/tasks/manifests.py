"""Finds which units of the sources must be read again, in a few large requests rather than several for each.

An index is a copy of the manifests of consecutive units. Its entries are checked against the files as a manifest is, so
one that is out of date costs only time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.settings import fingerprint
from raytune_vlm.storage import checksums
from raytune_vlm.tasks.reading import Entry, Manifest, Reading, collect, read_manifest, still_true

INDEX_VERSION = 2
_INDEX_UNITS = 64
_FILES_AT_ONCE = 500_000  # bounds the driver's memory; files that are stamped together share a listing


@dataclass
class _Group:
    readings: Sequence[Reading]
    indexed: bool = False

    @property
    def index(self) -> str:
        key = fingerprint([reading.key for reading in self.readings])
        return storage.join(storage.parent(self.readings[0].manifest), f"index-v{INDEX_VERSION}-{key}.json")

    def load(self) -> list[Entry | None]:
        found = checksums.read_json(self.index) if len(self.readings) > 1 else None
        self.indexed = found is not None
        return found["entries"] if found else self.manifests()

    def manifests(self) -> list[Entry | None]:
        return storage.for_each(read_manifest, [reading.manifest for reading in self.readings])

    def settle(self, entries: Sequence[Entry | None]) -> dict[str, Entry]:
        """Index these entries, which are current. Returns them by key, without the files that made them large."""
        if len(entries) > 1 and not self.indexed and all(entries):
            with suppress(OSError):  # a cache that is only read still serves
                checksums.write_json(self.index, {"entries": entries})
        return {one.key: entry | {"files": {}} for one, entry in zip(self.readings, entries, strict=True) if entry}

    def forget(self) -> None:
        """Before its units are read again, so that a job that is interrupted keeps those that it finished."""
        if self.indexed:
            storage.delete(self.index)
        self.indexed = False


def _stored(entries: Sequence[Entry | None]) -> list[object]:
    return [entry and entry.get("stored") for entry in entries]


def _batches(groups: Sequence[_Group]) -> Iterator[list[tuple[_Group, list[Entry | None]]]]:
    batch, files = [], 0
    for group in groups:
        batch.append((group, entries := group.load()))
        files += sum(len(entry["files"]) for entry in entries if entry)
        if files >= _FILES_AT_ONCE:
            yield batch
            batch, files = [], 0
    yield batch


def current_manifests(planned: Sequence[Sequence[Reading]], build: Callable[[list[Reading]], None]) -> list[Manifest]:
    """One for each source, once `build` has run the readings that are missing or out of date."""
    folders = {reading.folder for readings in planned for reading in readings}
    for folder in folders:  # only the manifests can say which of its shards are needed
        claims.hold_folder(folder)
    manifests = _current(planned, build)
    claims.hold(*(shard.uri for one in manifests for shard in one.samples.shards))
    for folder in folders:
        claims.release_folder(folder)
    return manifests


def _current(planned: Sequence[Sequence[Reading]], build: Callable[[list[Reading]], None]) -> list[Manifest]:
    groups = [_Group(some[at : at + _INDEX_UNITS]) for some in planned for at in range(0, len(some), _INDEX_UNITS)]
    claims.note(*(group.index for group in groups), *(one.manifest for some in planned for one in some))
    known: dict[str, Entry] = {}
    stale: dict[str, Reading] = {}
    waiting = []
    for batch in _batches(groups):
        before = [_stored(entries) for _, entries in batch]
        verdicts = iter(still_true([pair for one, found in batch for pair in zip(one.readings, found, strict=True)]))
        for (group, entries), stored in zip(batch, before, strict=True):
            if changed := {reading.key: reading for reading in group.readings if not next(verdicts)}:
                stale |= changed
                group.forget()
                waiting.append(group)
            else:
                group.indexed &= stored == _stored(entries)
                known |= group.settle(entries)
    build(list(stale.values()))
    for group in waiting:
        known |= group.settle(group.manifests())
    return [collect(readings, known) for readings in planned]
