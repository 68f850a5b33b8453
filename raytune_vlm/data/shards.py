"""The stored form of samples: a Parquet file of rows, and beside it one of the distinct images they use."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytune_vlm import storage
from raytune_vlm.data.batches import number
from raytune_vlm.data.images import Picture
from raytune_vlm.settings import fingerprint

VERSION = 1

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
    _write(_file(uri, "rows"), pa.Table.from_pylist(named, pa.unify_schemas([ENVELOPE, schema])))
    pictures = {image.key: image.content for row in rows for image in row.images}
    if pictures:  # a row group each, so that one image is read without its neighbours
        table = pa.table({"key": list(pictures), "content": pa.array(pictures.values(), pa.large_binary())})
        _write(_file(uri, "images"), table, row_group_size=1, compression="none", write_statistics=["key"])
    encoded = {image.key: size for row in rows for image, size in zip(row.images, row.encoded_bytes, strict=False)}
    sizes = [row.size for row in rows]
    uses = sum(len(row.images) for row in rows)
    return Shard(uri, digest, len(rows), sum(sizes), min(sizes), max(sizes), len(pictures), uses, sum(encoded.values()))


def _file(uri: str, part: str) -> str:
    return storage.join(storage.parent(uri), f"{storage.name(uri)}.{part}.parquet")


def _write(uri: str, table: pa.Table, **options: Any) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, **options)
    storage.write(uri, buffer.getvalue())


def stored_files(shard: Shard) -> list[str]:
    return [_file(shard.uri, part) for part in ("rows", "images")[: 2 if shard.images else 1]]


def read_rows(uri: str, columns: list[str] | None = None) -> pa.Table:
    with storage.open_file(_file(uri, "rows")) as file:
        return pq.ParquetFile(file).read(columns, use_threads=False)


class ShardImages:
    def __init__(self, uri: str) -> None:
        self._file = pq.ParquetFile(storage.open_file(_file(uri, "images")))
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self.keys: list[str] = [group.column(0).statistics.min for group in groups]

    def read(self, key: str) -> bytes:
        return self._file.read_row_group(self.keys.index(key), ["content"], use_threads=False)[0][0].as_py()
