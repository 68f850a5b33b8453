"""Cuts JSON, JSONL, CSV and Parquet files into units that can be read apart from each other.

A unit's bounds follow from the file alone, so shards are the same on every machine. JSONL and Parquet units hold
only an address, which keeps the driver's memory flat.
"""

import csv
import hashlib
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_vlm import storage
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import fingerprint

UNIT_RECORDS = 1024
WHOLE_FILE_LIMIT = 1 << 30
LINE_LIMIT = 1 << 28
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_WRAPPERS = ("data", "records", "rows", "items", "annotations")


@dataclass(frozen=True)
class Unit:
    """Consecutive records of one file."""

    file: str
    first: int  # position of the first record, from 1: its line in JSONL
    digest: str  # changes whenever the records do
    rows: Sequence[tuple[int, Any]] | None = None  # positions and values, where the file had to be read whole
    byte_range: tuple[int, int] | None = None
    row_group: int | None = None

    def read(self) -> Iterator[tuple[int, Any]]:
        """Each record's position and value; a RecordError stands for one that does not parse."""
        if self.rows is not None:
            yield from self.rows
        elif self.byte_range:
            with storage.open_file(self.file) as file:
                lines = file.read_at(self.byte_range[1] - self.byte_range[0], self.byte_range[0]).split(b"\n")
            for position, line in enumerate(lines, self.first):
                if line.strip(b"\xef\xbb\xbf \t\r"):
                    yield position, _parse_line(line)
        else:
            batches = pq.ParquetFile(storage.open_file(self.file)).iter_batches(64, row_groups=[self.row_group])
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), self.first)


def field_name(name: Any) -> str:
    return str(name).strip().lower()


def worded(names: Sequence[str]) -> list[str]:
    """These names as a spreadsheet's headings have them: `image name` and `image-name` for `image_name`."""
    return [field_name(name).replace("_", gap) for name in names for gap in " -"]


def find_files(path: str) -> list[str]:
    if storage.is_folder(path):
        files = [storage.join(path, name) for name in storage.listing(path, recursive=True)]
    elif storage.exists(path):
        return [path]
    else:
        files = storage.glob(path)
    files = [file for file in files if storage.name(file).lower().endswith(SUFFIXES)]
    if not files:
        raise UserError(f"no data at {path}: expected a {', '.join(SUFFIXES)} file, a folder of them or a glob")
    return files


def units(file: str, columns: Sequence[Sequence[str]]) -> Iterator[Unit]:
    """`columns` are those a table must have, each with its spellings. They tell a CSV's separator and header."""
    suffix = "." + storage.name(file).lower().rpartition(".")[2]
    if suffix in (".jsonl", ".ndjson"):
        return _json_units(file) if _is_one_list(file) else _line_units(file)
    if suffix == ".parquet":
        return _parquet_units(file)
    if suffix in (".csv", ".tsv"):
        return inline_units(file, _csv_rows(file, columns))
    if suffix == ".json":
        return _json_units(file)
    raise UserError(f"{file}: cannot tell the file's type; its name must end in one of {', '.join(SUFFIXES)}")


def inline_units(file: str, rows: Iterator[tuple[int, Any]]) -> Iterator[Unit]:
    while chunk := list(itertools.islice(rows, UNIT_RECORDS)):
        yield Unit(file, chunk[0][0], fingerprint(repr(chunk)), rows=chunk)


def read_text(file: str) -> str:
    if storage.info(file).size > WHOLE_FILE_LIMIT:
        raise UserError(f"{file} is over 1 GiB, the limit for JSON and CSV; save it as JSONL or Parquet")
    try:
        return storage.read(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def _is_one_list(file: str) -> bool:
    """Whether a file that is named JSONL holds one JSON list, as `json.dump` leaves it."""
    with storage.open_file(file) as opened:
        if opened.size() > WHOLE_FILE_LIMIT or not opened.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            return False
    try:
        return all(isinstance(record, dict) for record in json.loads(storage.read(file)))
    except (ValueError, RecursionError):
        return False


def _parse_line(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return RecordError("the line is not UTF-8 text; save the file as UTF-8")
    except (ValueError, RecursionError) as error:
        hint = "; its lines end in a bare CR, so save it with LF or CRLF" if b"}\r{" in line else ""
        return RecordError(f"the line is not valid JSON: {error}{hint}")


def _line_units(file: str) -> Iterator[Unit]:
    with io.BufferedReader(storage.open_file(file), 1 << 20) as reader:
        start, first = 0, 1
        while True:
            digest, size, count = hashlib.sha256(), 0, 0
            while count < UNIT_RECORDS and size < LINE_LIMIT and (line := reader.readline(LINE_LIMIT)):
                if len(line) == LINE_LIMIT:
                    raise UserError(f"{file}: line {first + count} is over 256 MiB; JSONL has one record a line")
                digest.update(line)
                size, count = size + len(line), count + 1
            if not count:
                return
            yield Unit(file, first, digest.hexdigest(), byte_range=(start, start + size))
            start, first = start + size, first + count


def _parquet_units(file: str) -> Iterator[Unit]:
    try:
        metadata = pq.ParquetFile(storage.open_file(file)).metadata
    except pa.ArrowInvalid as error:
        raise UserError(f"{file} is not a readable Parquet file: {error}") from None
    digest, first = storage.digest(file), 1
    for group in range(metadata.num_row_groups):
        yield Unit(file, first, digest, row_group=group)
        first += metadata.row_group(group).num_rows


def _json_units(file: str) -> Iterator[Unit]:
    try:
        value = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno > 1 and error.doc.lstrip().partition("\n")[0].rstrip()[-1] == "}":
            return _line_units(file)  # JSONL under the name .json, as `datasets` and pandas write it
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if isinstance(value, dict):
        value = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), [value])
    if not isinstance(value, list):
        raise UserError(f"{file} holds a single value; expected a list of records")
    return inline_units(file, enumerate(value, 1))


def _csv_rows(file: str, columns: Sequence[Sequence[str]]) -> Iterator[tuple[int, Any]]:
    text = read_text(file)
    csv.field_size_limit(LINE_LIMIT)
    spellings = [{*map(field_name, names), *worded(names)} for names in columns]
    for separator in sorted(",;\t|", key=text.lstrip().partition("\n")[0].count, reverse=True):
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        for cells in itertools.islice(reader, 20):
            header = [field_name(cell) for cell in cells]
            if any(header) and all(names.intersection(header) for names in spellings):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{file}: the column '{twice[0]}' appears twice")
                reader = csv.reader(
                    io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
                )
                return _csv_records(file, reader, header)
    wanted = ", ".join(names[0] for names in columns)
    raise UserError(f"{file}: none of the first 20 rows is a header with the columns {wanted}; `fields` renames them")


def _csv_records(file: str, reader: Any, header: list[str]) -> Iterator[tuple[int, Any]]:
    line, below_header = 1, False
    try:
        for cells in reader:
            if [field_name(cell).strip('"') for cell in cells] == header:
                below_header = True
            elif below_header and any(cell.strip() for cell in cells[len(header) :]):
                yield line, RecordError(f"the row has {len(cells)} cells and the header {len(header)}; quote its text")
            elif below_header and any(cell.strip() for cell in cells):
                yield line, {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}: the quotes in the row at line {line} do not match ({error})") from None
