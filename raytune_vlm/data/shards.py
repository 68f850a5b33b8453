"""The stored form of samples: a Parquet file of rows, and beside it one of the distinct images they use."""

import functools
import hashlib
import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytune_vlm import storage
from raytune_vlm.data.batches import number
from raytune_vlm.data.images import Picture
from raytune_vlm.settings import fingerprint
from raytune_vlm.storage import checksums

VERSION = 1
_OF_IMAGES = "image_checksums"  # in the footer, since images are read one by one
_UNREADABLE = (pa.ArrowException, OSError, ValueError, LookupError, AttributeError, TypeError)

# What the plan and the split need of any task's row. The task's own columns follow.
ENVELOPE = pa.schema(
    [
        ("id", pa.string()),
        ("group", pa.int64()),
        ("links", pa.list_(pa.int64())),
        ("size", pa.int32()),
        ("shared", pa.int32()),
        ("images", pa.list_(pa.string())),
    ]
)


@dataclass
class Row:
    """One sample, as a task's reader returns it."""

    columns: dict[str, Any]  # in the task's schema
    size: int  # tokens, or whatever measures its cost
    group: str  # rows of a group begin alike, and the plan keeps them together
    shared: int = 0  # how much of `size` the group has in common
    images: Sequence[Picture] = ()
    encoded_bytes: Sequence[int] = ()  # size of each image's features at 4 bytes a number
    links: Sequence[str] = ()  # rows with a link in common stay on one side of a split; default: images, or group
    id: str | None = None
    notes: Sequence[str] = ()  # counted in the summary, such as "shortened"


@dataclass(frozen=True)
class Shard:
    """A shard's entry in a manifest."""

    uri: str
    digest: str  # of the content alone, without ids or paths
    count: int
    tokens: int
    shortest: int
    longest: int
    images: int
    image_uses: int
    encoded_bytes: int
    keep: bytes | None = field(default=None, repr=False)  # a bit per row, where a split took some away

    def rows(self) -> np.ndarray:
        if self.keep is None:
            return np.arange(self.count)
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.keep, np.uint8)))


@dataclass(frozen=True)
class SampleSet:
    """The usable samples of a source, or of one side of its split."""

    shards: tuple[Shard, ...]
    features: str | None = None  # the folder of its images' features, once they all exist

    @functools.cached_property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)

    def fingerprint(self) -> str:
        return fingerprint([(shard.digest, shard.keep and shard.keep.hex()) for shard in self.shards])


def write_shard(folder: str, rows: Sequence[Row], schema: pa.Schema) -> Shard:
    """Files are named by content, so two jobs that build the same shard write the same thing."""
    values = [
        {
            "group": number(row.group),
            "links": [number(link) for link in row.links or [image.key for image in row.images] or [row.group]],
            "size": row.size,
            "shared": row.shared,
            "images": [image.key for image in row.images],
            **row.columns,
        }
        for row in rows
    ]
    digest = fingerprint([{k: v.hex() if isinstance(v, bytes) else v for k, v in one.items()} for one in values])
    uri = storage.join(folder, fingerprint(digest, [row.id for row in rows]))
    named = [{"id": row.id, **value} for row, value in zip(rows, values, strict=True)]
    _write(_file(uri, "rows"), pa.Table.from_pylist(named, pa.unify_schemas([ENVELOPE, schema])), {})
    pictures = {image.key: image.content for row in rows for image in row.images}
    if pictures:  # a row group each, so that one image is read without its neighbours
        table = pa.table({"key": list(pictures), "content": pa.array(pictures.values(), pa.large_binary())})
        listed = {key: _checksum(key, content) for key, content in pictures.items()}
        about = {_OF_IMAGES: json.dumps([listed, fingerprint(list(listed))])}
        _write(_file(uri, "images"), table, about, row_group_size=1, compression="none", write_statistics=["key"])
    encoded = {image.key: size for row in rows for image, size in zip(row.images, row.encoded_bytes, strict=False)}
    sizes = [row.size for row in rows]
    uses = sum(len(row.images) for row in rows)
    return Shard(uri, digest, len(rows), sum(sizes), min(sizes), max(sizes), len(pictures), uses, sum(encoded.values()))


def _file(uri: str, part: str) -> str:
    return storage.join(storage.parent(uri), f"{storage.name(uri)}.{part}.parquet")


def _write(uri: str, table: pa.Table, about: dict[str, str], row_group_size: int | None = None, **options: Any) -> None:
    with pq.ParquetWriter(buffer := pa.BufferOutputStream(), table.schema, **options) as writer:
        writer.write_table(table, row_group_size)
        writer.add_key_value_metadata(about | {checksums.KEY: checksums.BLANK})
    storage.write(uri, checksums.sealed(buffer.getvalue().to_pybytes()))


def _checksum(key: str, content: bytes) -> str:
    return hashlib.sha256(key.encode() + content).hexdigest()[:16]


def stored_files(shard: Shard) -> list[str]:
    return [_file(shard.uri, part) for part in ("rows", "images")[: 2 if shard.images else 1]]


def _whole(file: str) -> Any:
    """The Parquet file, in memory; None if it is damaged or gone."""
    try:
        content = storage.read(file)
    except FileNotFoundError:
        return None
    with suppress(*_UNREADABLE):
        return pq.ParquetFile(pa.BufferReader(content)) if checksums.is_sound(content, unsealed=True) else None
    return None


def is_sound(file: str) -> bool:
    """Of one of the `stored_files`."""
    return _whole(file) is not None


def read_rows(uri: str, columns: list[str] | None = None) -> pa.Table:
    if whole := _whole(file := _file(uri, "rows")):
        with suppress(*_UNREADABLE):
            return whole.read(columns, use_threads=False)
    raise checksums.discard(file)


class ShardImages:
    """A failure may be the store's, or the file may have been rebuilt since, so it is then read whole and anew."""

    def __init__(self, uri: str) -> None:
        self._uri, self._lock = _file(uri, "images"), threading.Lock()  # a worker makes steps in two threads
        try:
            self._open(pq.ParquetFile(storage.open_file(self._uri)))
        except _UNREADABLE:
            self._reopen()

    def _open(self, file: Any) -> None:
        self._file, self._checksums = file, {}
        if listed := (file.metadata.metadata or {}).get(_OF_IMAGES.encode()):
            self._checksums, of_keys = json.loads(listed)
            self.keys: list[str] = list(self._checksums)
            if fingerprint(self.keys) != of_keys:
                raise ValueError("the list of images is damaged")
        else:  # an earlier release's
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self.keys = [group.column(0).statistics.min_raw.decode() for group in groups]

    def _reopen(self) -> None:
        if whole := _whole(self._uri):
            with suppress(*_UNREADABLE):
                return self._open(whole)
        raise checksums.discard(self._uri)

    def _read(self, key: str) -> bytes | None:
        with suppress(*_UNREADABLE):
            content = self._file.read_row_group(self.keys.index(key), ["content"], use_threads=False)[0][0].as_py()
            return content if not self._checksums or self._checksums[key] == _checksum(key, content) else None
        return None

    def read(self, key: str) -> bytes:
        with self._lock:
            if (content := self._read(key)) is None:
                self._reopen()
                if (content := self._read(key)) is None:
                    raise checksums.discard(self._uri)
        return content
