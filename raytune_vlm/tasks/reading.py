"""Turns a source into shards, a unit at a time, reusing every unit that has not changed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from raytune_vlm import storage
from raytune_vlm.data import shards
from raytune_vlm.data.changes import WatchedImages
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.settings import Source
from raytune_vlm.data.shards import Row, SampleSet, Shard
from raytune_vlm.data.tables import UNIT_RECORDS, Unit, field_name
from raytune_vlm.data.unread import Unread, accounting, merged
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.settings import fingerprint
from raytune_vlm.storage import checksums
from raytune_vlm.tasks import kept_records
from raytune_vlm.tasks.protocol import TaskReader

_SHARD_IMAGE_BYTES = 1 << 27
_VERSION = 2  # raise it when manifests change, or when any task would read the same record differently

OF_ANY_FORMAT = {"system", "video"}  # a source's settings that shape prompts, whatever its format

Entry = dict[str, Any]  # a unit's manifest


@dataclass(frozen=True)
class Reading:
    """The work of making one unit's shards. Its manifest is written last, and only then does the entry exist."""

    task: TaskReader
    source: Source
    unit: Unit
    labelled: bool
    folder: str
    key: str

    @property
    def manifest(self) -> str:
        return storage.join(self.folder, "manifests", f"{self.key}.json")

    def is_current(self) -> bool:
        return still_true([(self, read_manifest(self.manifest))])[0]

    def stored_files(self, entry: Entry) -> list[str]:
        return [file for shard in self.shards(entry) for file in shards.stored_files(shard)]

    def shards(self, entry: Entry) -> list[Shard]:
        return [Shard(**{**shard, "uri": storage.join(self.folder, shard["uri"])}) for shard in entry["shards"]]

    @storage.looking_ahead()
    def run(self) -> None:
        images = WatchedImages(self.source.images or storage.parent(self.unit.file))
        entry: Entry = {"shards": [], "rejects": [], "used": 0, "notes": Counter(), "files": images.seen}
        rows: list[Row] = []
        held: dict[str, int] = {}
        unread: list[Unread] = []
        keeps = self.task.keeps_records
        schema = pa.unify_schemas([self.task.schema, kept_records.SCHEMA]) if keeps else self.task.schema

        def flush() -> None:
            shard = shards.write_shard(self.folder, rows, schema)
            entry["shards"].append({**asdict(shard), "uri": storage.name(shard.uri)})
            rows.clear()
            held.clear()

        for position, record in self.unit.read():
            try:
                with accounting() as ledger:
                    made = record_rows(self.task, self.source, self.unit.file, position, record, images, self.labelled)
            except RecordError as error:
                entry["rejects"].append([position, str(error), not isinstance(error, EmptyRecord)])
                continue
            rows += made
            left = ledger.unread(record, self.labelled) if made else []
            if keeps:
                left, kept = kept_records.still_unread(left, record), kept_records.as_json(record, self.unit.file)
                for row in made:
                    row.columns["record"] = kept
            unread = merged([*unread, *left])
            entry["used"] += bool(made)
            entry["notes"].update(note for row in made for note in row.notes)
            held |= {image.key: len(image.content) for row in made for image in row.images}
            if len(rows) >= UNIT_RECORDS or sum(held.values()) > _SHARD_IMAGE_BYTES:
                flush()
        if rows:
            flush()
        images.require_unchanged()
        entry |= {"unread": list(map(asdict, unread)), "stored": storage.stamps(self.stored_files(entry))}
        checksums.write_json(self.manifest, entry)


def read_manifest(uri: str) -> Entry | None:
    """One without `stored` is an earlier release's, and has no checksum."""
    return checksums.read_json(uri, unsealed=True)


def accounts_for_fields(task: TaskReader, source: Source) -> bool:
    """Only our own formats are held to it. Where a user's code reads the records, leaving a field out is its choice."""
    return ":" not in source.format and getattr(task.read, "__module__", "").startswith("raytune_vlm.")


def record_rows(
    task: TaskReader, source: Source, file: str, position: int, record: Any, images: ImageReader, labelled: bool
) -> Sequence[Row]:
    """With their ids; none where the record is of another split. Raises RecordError to reject it."""
    if isinstance(record, RecordError):
        raise record
    if source.split is not None and isinstance(record, dict):
        split = next((value for key, value in record.items() if field_name(key) == "split"), None)
        if split is None:
            raise RecordError("it has no 'split' field")
        if field_name(split) != field_name(source.split):
            return []
    try:
        rows = task.read(record, source, images, labelled)
    except RecursionError:
        raise RecordError("its lists or objects are nested too deeply") from None
    for at, row in enumerate(rows, 1):
        name = (row.id or f"{storage.name(file)}:{position}") + (f"#{at}" if len(rows) > 1 else "")
        row.id = name.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair; Parquet cannot
    return rows


@dataclass
class Manifest:
    """What became of every record of a source."""

    samples: SampleSet = field(default_factory=lambda: SampleSet(()))
    used: int = 0
    unusable: int = 0
    rejects: list[dict[str, Any]] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    unread: list[Unread] = field(default_factory=list)


def plan_readings(task: TaskReader, source: Source, cache: str, labelled: bool = True) -> list[Reading]:
    folder = storage.join(cache, f"shards-v{shards.VERSION}")
    kept = [kept_records.VERSION] * task.keeps_records
    key = fingerprint(_VERSION, task.reader_key(source), source.for_shards(), labelled, *kept)
    return [
        Reading(task, source, unit, labelled, folder, fingerprint(key, unit.file, unit.first, unit.digest))
        for unit in task.units(source, labelled)
    ]


def still_true(pairs: Sequence[tuple[Reading, Entry | None]]) -> list[bool]:
    """For each manifest, whether the files that it was made from are unchanged and its shards are all sound."""
    made = [one.stored_files(entry) if entry else [] for one, entry in pairs]
    now: dict[str, list[int | None]] = {}
    for files in ([f for _, entry in pairs if entry for f in entry["files"]], [f for some in made for f in some]):
        now.update(zip(files, storage.stamps(files), strict=True))
    return [
        entry is not None
        and all(now[file] == stamp for file, stamp in entry["files"].items())
        and _is_sound(one, entry, [now[file] for file in files])
        for (one, entry), files in zip(pairs, made, strict=True)
    ]


def _is_sound(reading: Reading, entry: Entry, stamps: list[list[int | None]]) -> bool:
    """Shards are read only if their stamps are not those in `stored`, as after a copy. That is then renewed."""
    if stamps == entry.get("stored"):
        return True
    if not all(map(shards.is_sound, reading.stored_files(entry))):
        return False
    entry["stored"] = stamps
    with suppress(OSError):  # a cache that is only read still serves
        checksums.write_json(reading.manifest, entry)
    return True


def collect(readings: Iterable[Reading], known: Mapping[str, Entry] | None = None) -> Manifest:
    """`known` has the manifests that were read already, by key."""
    manifest, found = Manifest(), []
    for reading in readings:
        if not (entry := (known or {}).get(reading.key) or read_manifest(reading.manifest)):
            raise checksums.discard(reading.manifest)
        found += reading.shards(entry)
        manifest.used += entry["used"]
        manifest.notes.update(entry["notes"])
        manifest.unread = merged([*manifest.unread, *(Unread(**one) for one in entry["unread"])])
        for position, reason, counts in entry["rejects"]:
            manifest.rejects.append({"file": reading.unit.file, "record": position, "reason": reason})
            manifest.unusable += counts
    manifest.samples = SampleSet(tuple(found))
    return manifest


def run_here(readings: Sequence[Reading]) -> None:
    for reading in readings:
        reading.run()
