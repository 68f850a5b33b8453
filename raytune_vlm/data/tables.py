"""Cuts files of records into units that can be read apart from each other.

A unit's bounds follow from the file alone, so shards are the same on every machine. Only those of CSV and of small or
wrapped JSON hold their records. The others hold an address, which keeps the driver's memory flat.
"""

import csv
import functools
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import arrow, compression, json_arrays, json_layouts, listing, webdataset
from raytune_vlm.data.changes import Extract
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.settings import fingerprint

UNIT_RECORDS = 1024
WHOLE_FILE_LIMIT = 1 << 30
LINE_LIMIT = 1 << 28
_SMALL_JSON = 1 << 22  # a list of up to this size is parsed once, by the driver
_BLANK = b"\xef\xbb\xbf \t\r\n"


@dataclass(frozen=True)
class Unit:
    """Consecutive records of one file."""

    file: str
    first: int  # position of the first record, from 1: its line in JSONL
    digest: str  # changes whenever the records do
    rows: Sequence[tuple[int, Any]] | None = None  # positions and values, where the file had to be read whole
    byte_range: tuple[int, int] | None = None  # of lines
    reader: Callable[[str], Iterable[Any]] | None = None  # takes the file, and gives this unit's records
    count: int = field(default=0, kw_only=True)  # about how many records it has, for showing progress

    def read(self) -> Iterator[tuple[int, Any]]:
        """Each record's position and value; a RecordError stands for one that does not parse."""
        if self.reader:
            yield from enumerate(self.reader(self.file), self.first)
        elif self.byte_range:
            content = Extract([self.byte_range], self.digest).read(self.file)
            for position, line in enumerate(content.split(b"\n"), self.first):
                if line.strip(_BLANK):
                    yield position, _parse_line(line)
        else:
            yield from self.rows or ()


@dataclass(frozen=True)
class Amended(Unit):
    """Another unit, with a change to each of its records."""

    inner: Unit = field(kw_only=True)
    change: Callable[[dict[str, Any]], dict[str, Any]] = field(kw_only=True)

    def read(self) -> Iterator[tuple[int, Any]]:
        for position, record in self.inner.read():
            try:
                yield position, self.change(record) if isinstance(record, dict) else record
            except RecordError as error:
                yield position, error


def field_name(name: Any) -> str:
    return str(name).strip().lower()


def worded(names: Sequence[str]) -> list[str]:
    """These names as a spreadsheet's headings have them: `image name` and `image-name` for `image_name`."""
    return [field_name(name).replace("_", gap) for name in names for gap in " -"]


def _spellings(columns: Sequence[Sequence[str]]) -> list[set[str]]:
    return [{*map(field_name, names), *worded(names)} for names in columns]


def _among(spellings: Sequence[set[str]], keys: Iterable[str]) -> list[str]:
    found = [[key for key in keys if field_name(key) in names] for names in spellings]
    return [keys[0] for keys in found] if all(found) else []


def find_files(path: str) -> list[str]:
    """The files of records at a path, which may be a file, a folder or a glob."""
    return listing.choose(path, listing.files_at(path))


def units(file: str, columns: Sequence[Sequence[str]], as_stored: bool = True) -> Iterator[Unit]:
    """`columns` are those a table must have, each with its spellings. They tell a CSV's separator and header.

    Unless `as_stored`, Parquet and Arrow lose their added nulls and name their classes, and JSON may be lists of cells.
    """
    if not listing.is_readable(file):
        raise UserError(f"{file}: cannot tell the file's type; its name must end in {listing.ENDINGS}")
    if storage.is_local(file) and not storage.exists(file):
        raise UserError(f"{file} is missing, or is a link to a file that is")
    compression.check(file)
    match compression.suffix(file):
        case ".parquet":
            return _piece_units(file, arrow.parquet_pieces(file, as_stored))
        case ".arrow":
            return _piece_units(file, arrow.arrow_pieces(file, UNIT_RECORDS, as_stored))
        case ".tar":
            return _piece_units(file, webdataset.pieces(file, UNIT_RECORDS))
        case ".csv" | ".tsv":
            return inline_units(file, _csv_rows(file, columns))
        case ".json":
            return _json_units(file, functools.partial(_among, _spellings(columns)), as_stored)
    return _jsonl_units(file, functools.partial(_among, _spellings(columns)))


def inline_units(file: str, rows: Iterator[tuple[int, Any]]) -> Iterator[Unit]:
    while chunk := list(itertools.islice(rows, UNIT_RECORDS)):
        yield Unit(file, chunk[0][0], fingerprint(repr(chunk)), rows=chunk, count=len(chunk))


def notice(file: str, text: str) -> Unit:
    """Something left out that is no record. It is listed with the rejects, at position 0, and does not count."""
    return Unit(file, 0, fingerprint(text), rows=[(0, EmptyRecord(text))])


def amended(whole: Iterable[Unit], change: Callable[[dict[str, Any]], dict[str, Any]], key: str) -> Iterator[Unit]:
    """`key` stands for the change in the units' digests."""
    return (
        Amended(one.file, one.first, fingerprint(one.digest, key), inner=one, change=change, count=one.count)
        for one in whole
    )


def _piece_units(file: str, pieces: Iterable[arrow.Piece]) -> Iterator[Unit]:
    first = 1
    for count, digest, reader in pieces:
        yield Unit(file, first, digest, reader=reader, count=count)
        first += count


def read_text(file: str) -> str:
    if (storage.info(file).size or 0) > WHOLE_FILE_LIMIT:
        raise UserError(f"{file} is over 1 GiB, the limit for CSV and for a JSON object; save it as JSONL or Parquet")
    try:
        with compression.opened(file) as opened:
            return opened.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def _jsonl_units(file: str, columns: json_layouts.Columns) -> Iterator[Unit]:
    """A file that is named JSONL may hold one table, as `json.dump` and pandas leave it."""
    with compression.opened(file) as opened:
        if (start := opened.peek().lstrip(_BLANK)).startswith(b"["):
            with suppress(UserError):
                if (array := json_arrays.cut(file, opened, UNIT_RECORDS)).kinds <= {dict}:
                    return _piece_units(file, array.pieces)
        elif start and storage.info(file).size <= WHOLE_FILE_LIMIT:
            line = opened.readline(LINE_LIMIT)
            value = None if opened.read(64).strip() or opened.read().strip() else _parse_line(line)
            if isinstance(value, dict) and columns(value):
                rows = json_layouts.frame(file, value, columns, by_numbers=False)
                return _line_units(file) if rows is None else inline_units(file, enumerate(rows, 1))
    return _line_units(file)


def _parse_line(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return RecordError("the line is not UTF-8 text; save the file as UTF-8")
    except (ValueError, RecursionError) as error:
        hint = "; its lines end in a bare CR, so save it with LF or CRLF" if b"}\r{" in line else ""
        return RecordError(f"the line is not valid JSON: {error}{hint}")


def _line_units(file: str) -> Iterator[Unit]:
    with compression.opened(file) as reader:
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
            yield Unit(file, first, digest.hexdigest(), byte_range=(start, start + size), count=count)
            start, first = start + size, first + count


def _json_units(file: str, columns: json_layouts.Columns, as_stored: bool) -> Iterator[Unit]:
    nameless = UserError(f"{file} holds rows without the names of their fields; {json_layouts.ADVICE}")
    if storage.info(file).size > (0 if compression.codec(file) else _SMALL_JSON):
        with compression.opened(file) as opened:
            if opened.peek().lstrip(_BLANK).startswith(b"["):
                if (array := json_arrays.cut(file, opened, UNIT_RECORDS)).kinds == {list} and not as_stored:
                    raise nameless
                return _piece_units(file, array.pieces)
    try:
        value = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno > 1 and error.doc.lstrip().partition("\n")[0].rstrip()[-1] == "}":
            return _line_units(file)  # JSONL under the name .json, as `datasets` and pandas write it
        raise UserError(f"{file} is not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not usable JSON: {error}") from None
    left = ""
    if isinstance(value, dict):
        rows = json_layouts.frame(file, value, columns, by_numbers=not as_stored)
        if rows is None and not as_stored:
            rows = json_layouts.from_lists(file, value, columns)
        value, left = json_layouts.unwrapped(value, columns) if rows is None else (rows, "")
    if not isinstance(value, list):
        raise UserError(f"{file} holds a single value; expected a list of records")
    if not as_stored and value and all(isinstance(row, list) for row in value):
        raise nameless
    return itertools.chain(inline_units(file, enumerate(value, 1)), [notice(file, left)] if left else [])


def _csv_rows(file: str, columns: Sequence[Sequence[str]]) -> Iterator[tuple[int, Any]]:
    content = read_text(file).encode()  # as text, one emoji would make each character take four bytes
    csv.field_size_limit(LINE_LIMIT)
    spellings = _spellings(columns)
    first = found[0] if (found := re.search(rb"\S.*", content)) else b""

    def rows(separator: str, strict: bool = False) -> Any:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    for separator in sorted(",;\t|", key=lambda mark: first.count(mark.encode()), reverse=True):
        for cells in itertools.islice(rows(separator), 20):
            header = [field_name(cell) for cell in cells]
            if any(header) and all(names.intersection(header) for names in spellings):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{file}: the column '{twice[0]}' appears twice")
                return _csv_records(file, rows(separator, strict=True), header)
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
