"""Cuts Parquet and Arrow files into pieces, and gives their rows as the records that were saved."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_vlm import storage
from raytune_vlm.data import compression
from raytune_vlm.data.changes import Blocks, Extract, Span, Verified
from raytune_vlm.errors import RecordError, UserError

Piece = tuple[int, str, Callable[[str], Iterable[Any]]]  # its count of records, its digest, and what reads it of a file
_PIECE_BYTES = 1 << 27


@contextmanager
def _readable(file: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{file} is not a readable {kind} file: {error}") from None


@functools.lru_cache(1)
def _footer(file: str, blocks: Blocks) -> Any:
    """Parsed once, not for each row group."""
    return pq.ParquetFile(Verified(file, blocks), pre_buffer=False).metadata


def parquet_pieces(file: str, as_stored: bool) -> Iterator[Piece]:
    with _readable(file, "Parquet"):
        footer = _footer(file, blocks := Blocks.of(file))
    for group in range(footer.num_row_groups):
        yield footer.row_group(group).num_rows, blocks.digest, functools.partial(_row_group, blocks, group, as_stored)


def _row_group(blocks: Blocks, group: int, as_stored: bool, file: str) -> Iterator[Any]:
    with _readable(file, "Parquet"):
        source, metadata = Verified(file, blocks), _footer(file, blocks)
        opened = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
        batches = opened.iter_batches(64, row_groups=[group], use_threads=False)
        yield from _records(batches, opened.schema_arrow, as_stored)


def arrow_pieces(file: str, records: int, as_stored: bool) -> Iterator[Piece]:
    """Whole batches, of about this many records. Arrow's file format is its stream format after eight bytes."""

    def piece() -> Piece:
        extract = Extract.of(hashed, body)
        return count, extract.digest, functools.partial(_batches, extract, as_stored)

    with (
        _readable(file, "Arrow"),
        storage.open_file(file) as raw,
        storage.open_file(file) as parsed,
        compression.opened(file) as hashed,
    ):
        at = 8 * (raw.read(6) == b"ARROW1")
        raw.seek(at)
        parsed.seek(at)
        batches, count = pa.ipc.open_stream(parsed), 0
        head: list[Span] = []
        body: list[Span] = []
        for message in pa.ipc.MessageReader.open_stream(raw):
            body.append(span := (at, at := raw.tell()))
            if message.type != "record batch":  # the schema or a dictionary, which every later batch needs
                head.append(span)
                continue
            count += batches.read_next_batch().num_rows
            if count >= records or sum(end - start for start, end in body) >= _PIECE_BYTES:
                yield piece()
                body, count = list(head), 0
        if count:
            yield piece()


def _batches(extract: Extract, as_stored: bool, file: str) -> Iterator[Any]:
    with _readable(file, "Arrow"):
        stream = pa.ipc.open_stream(extract.read(file))
        slices = (batch.slice(at, 64) for batch in stream for at in range(0, len(batch), 64))
        yield from _records(slices, stream.schema, as_stored)


def _records(batches: Iterable[Any], schema: Any, as_stored: bool) -> Iterator[Any]:
    rows = (row for batch in batches for row in batch.to_pylist())
    if as_stored:
        yield from rows
        return
    features, kinds = _features(schema), dict(zip(schema.names, schema.types, strict=True))
    for row in rows:
        try:
            yield with_class_names({name: _column(value, kinds[name]) for name, value in row.items()}, features)
        except RecordError as error:
            yield error


def _features(schema: Any) -> Any:
    """As the `datasets` library describes the columns."""
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        return {}


def _column(value: Any, kind: Any) -> Any:
    """A whole cell of JSON stays text where it holds an object, since that may be an answer."""
    restored = _restored(value, kind)
    return value if isinstance(value, str) and isinstance(restored, dict) else restored


def _restored(value: Any, kind: Any) -> Any:
    """A struct has the fields of every object in its column, and null in those that this one lacked."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise RecordError(f"a column of JSON holds {value!r:.60}") from None
    if pa.types.is_struct(kind):
        return {one.name: _restored(value[one.name], one.type) for one in kind if value[one.name] is not None}
    if pa.types.is_map(kind):
        return {str(key): _restored(item, kind.item_type) for key, item in value}
    if pa.types.is_nested(kind) and isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type) for item in value]
    return value


def with_class_names(value: Any, feature: Any) -> Any:
    """With each ClassLabel's name in place of its number. -1 is no label."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict) or value is None:
        return value
    if "_type" in feature and "feature" in feature:  # a list
        return with_class_names(value, feature["feature"])
    if isinstance(value, list):
        return [with_class_names(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: with_class_names(item, feature.get(name)) for name, item in value.items()}
    names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
    if not names or value in names or not str(value).removeprefix("-").isdecimal():
        return value
    if not -1 <= (number := int(value)) < len(names):
        raise RecordError(f"it has the class {number}, but only {len(names)} classes have names")
    return None if number == -1 else names[number]
