"""Cuts a JSON list into pieces without holding it."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from raytune_vlm.data.arrow import Piece
from raytune_vlm.data.changes import Extract
from raytune_vlm.errors import UserError

RECORD_LIMIT = 1 << 28
_BLOCK = 1 << 20
_OPENING = re.compile(r"[^\[]*\[[ \t\r\n]*")
_SPACE = re.compile(r"[ \t\r\n]*")
_AFTER = re.compile(r"[ \t\r\n]*([,\]])")


class Array(NamedTuple):
    pieces: list[Piece]
    kinds: set[type]  # of its values


def _values(file: str, stream: Any) -> Iterator[tuple[int, bytes, Any]]:
    """Each value's offset, its bytes up to the next comma or the closing bracket, and a likeness of it.

    The bytes are scanned as Latin-1, in which a character is a byte, and JSON's own marks are what they are in UTF-8.
    """
    text, decoder, offset, number = stream.read(_BLOCK).decode("latin-1"), json.JSONDecoder(), 0, 1
    at = found.end() if (found := _OPENING.match(text)) else 0
    mark, at = ("]", at + 1) if text[at : at + 1] == "]" else (",", at)
    while mark == ",":
        try:
            value, end = decoder.raw_decode(text, _SPACE.match(text, at).end())  # type: ignore[union-attr]
            if not (after := _AFTER.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except json.JSONDecodeError as error:
            if len(text) - at > RECORD_LIMIT or not (more := stream.read(max(len(text) - at, _BLOCK))):
                what = f"{error.msg} in record {number}, at byte {offset + error.pos}"
                size = ", unless that record is over the limit of 256 MiB" * (len(text) - at > RECORD_LIMIT)
                raise UserError(f"{file} is not valid JSON: {what}{size}") from None
            text, offset, at = text[at:] + more.decode("latin-1"), offset + at, 0
            continue
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not usable JSON: record {number}: {error}") from None
        yield offset + at, text[at : after.end()].encode("latin-1"), value
        mark, at, number = after[1], after.end(), number + 1
    if text[at:].strip() or any(block.strip() for block in iter(lambda: stream.read(_BLOCK), b"")):
        raise UserError(f"{file} is not valid JSON: Extra data after its list, which ends at byte {offset + at}")


def cut(file: str, stream: Any, records: int) -> Array:
    """`stream` is at the start of a file that begins as a list."""
    array, digest, count, first, end = Array([], set()), hashlib.sha256(), 0, 0, 0

    def piece() -> Piece:
        extract = Extract([(first, end)], digest.hexdigest())
        return count, extract.digest, functools.partial(_records, extract)

    for start, content, value in _values(file, stream):
        try:
            content.decode()
        except UnicodeDecodeError as error:
            raise UserError(f"{file} is not UTF-8 text (at byte {start + error.start}); save it as UTF-8") from None
        if count == records:
            array.pieces.append(piece())
            digest, count = hashlib.sha256(), 0
        first, end, count = first if count else start, start + len(content), count + 1
        digest.update(content)
        array.kinds.add(type(value))
    array.pieces.extend([piece()] * bool(count))
    return array


def _records(extract: Extract, file: str) -> list[Any]:
    try:
        return json.loads(f"[{extract.read(file)[:-1].decode()}]")
    except RecursionError as error:
        raise UserError(f"{file} is not usable JSON: {error}") from None
