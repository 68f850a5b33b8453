"""Writes records of any values as JSONL or Parquet, by the file's name, and joins such files into one."""

import base64
import datetime
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_vlm import storage

SUFFIXES = (".jsonl", ".ndjson", ".parquet")
_GROUP_ROWS, _GROUP_BYTES = 8192, 1 << 26
_JSON = pa.json_()


def is_parquet(file: str) -> bool:
    return storage.name(file).lower().endswith(".parquet")


def as_json(value: Any) -> Any:
    """Bytes become base64, dates ISO 8601, and numbers that JSON lacks null."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


def _json_column(values: Iterable[Any]) -> Any:
    texts = (None if one is None else json.dumps(as_json(one), ensure_ascii=False) for one in values)
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string()).cast(_JSON)


def _column(values: Sequence[Any]) -> Any:
    """JSON text where no one type holds them, such as turns whose content is now a text and now a list."""
    with suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
        column = pa.array(values)
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema({"column": column.type})).close()
        if len({type(one) for one in values if one is not None} - {int}) <= 1:  # Arrow would take a text for a list
            return column
    return _json_column(values)


def write(file: str, records: Sequence[Mapping[str, Any]]) -> None:
    if not is_parquet(file):
        return storage.write_lines(file, map(as_json, records))
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name.encode(errors="replace").decode(): _column([one.get(name) for one in records]) for name in names}
    pq.write_table(pa.table(columns), buffer := pa.BufferOutputStream())
    storage.write(file, buffer.getvalue())


def _opened(file: str) -> Any:
    return pq.ParquetFile(pa.BufferReader(storage.read(file)))


def _common_schema(files: Iterable[str]) -> Any:
    types: dict[str, Any] = {}
    for field in (field for file in files for field in _opened(file).schema_arrow):
        both = [pa.schema({"column": kind}) for kind in (types.get(field.name, pa.null()), field.type)]
        try:
            types[field.name] = pa.unify_schemas(both, promote_options="permissive")[0].type
        except pa.ArrowException:
            types[field.name] = _JSON
    return pa.schema(types or {"id": pa.string()})


def _conformed(table: Any, field: Any) -> Any:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    if (column := table[field.name]).type == field.type:
        return column
    return _json_column(column.to_pylist()) if field.type == _JSON else pa.array(column.to_pylist(), field.type)


def _row_groups(files: Iterable[str], schema: Any) -> Iterator[Any]:
    held, rows, size = [], 0, 0
    for table in (_opened(file).read(use_threads=False) for file in files):
        held.append(pa.table([_conformed(table, field) for field in schema], schema))
        if (rows := rows + len(table)) >= _GROUP_ROWS or (size := size + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(held)
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held)


def join(files: Callable[[], Iterable[str]], target: str) -> None:
    """Small files that `write` made, in order, as one. Only a row group is in memory at once."""
    with tempfile.NamedTemporaryFile() as joined:
        if is_parquet(target):
            with pq.ParquetWriter(joined.name, schema := _common_schema(files())) as writer:
                for group in _row_groups(files(), schema):
                    writer.write_table(group)
        else:
            joined.writelines(map(storage.read, files()))
            joined.flush()
        storage.copy(joined.name, target)
