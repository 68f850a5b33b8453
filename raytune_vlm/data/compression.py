"""Reads a file's bytes, unpacked where its name says that it is compressed."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from raytune_vlm import storage
from raytune_vlm.errors import UserError

CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
UNPACKED_LIMIT = 1 << 30
_BLOCK = 1 << 20
_paused: dict[str, tuple[Any, int]] = {}  # the stream that was last read, and how far


def plain_name(file: str) -> str:
    """`a.jsonl` for `a.jsonl.gz`."""
    stem, dot, last = (name := storage.name(file)).rpartition(".")
    return stem if dot + last.lower() in CODECS else name


def suffix(file: str) -> str:
    """In lower case, and without that of the compression."""
    _, dot, last = plain_name(file).lower().rpartition(".")
    return dot and dot + last


def codec(file: str) -> str | None:
    return CODECS.get("." + storage.name(file).lower().rpartition(".")[2])


def _stream(file: str) -> Any:
    stream = storage.open_file(file)
    if kind := codec(file):
        return lzma.open(stream) if kind == "xz" else pa.CompressedInputStream(stream, kind)
    return stream


@contextmanager
def opened(file: str) -> Iterator[io.BufferedReader]:
    with io.BufferedReader(_stream(file), _BLOCK) as stream:
        yield stream


def skip(stream: Any, count: int) -> int:
    left = count
    while left and (block := stream.read(min(left, _BLOCK))):
        left -= len(block)
    return count - left


def check(file: str) -> None:
    """Refuse a compressed file that is damaged or too large, without holding any of it."""
    if not (kind := codec(file)):
        return
    with opened(file) as stream:
        try:
            size = skip(stream, UNPACKED_LIMIT + 1)
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise UserError(f"{file} cannot be unpacked as {kind}: {error}") from None
    if size > UNPACKED_LIMIT:
        raise UserError(f"{file} is over 1 GiB unpacked, the limit for a compressed file; unpack it or split it")


def read_range(file: str, start: int, end: int) -> bytes:
    """A compressed file cannot seek, so its stream stays open for the next range."""
    if not codec(file):
        with storage.open_file(file) as plain:
            return bytes(plain.read_at(end - start, start))
    key = repr((file, storage.stamps([file])))
    stream, at = _paused.pop(key, (None, 0))
    _paused.clear()
    if stream is None or at > start:
        stream, at = _stream(file), 0
    skip(stream, start - at)
    content = bytes(stream.read(end - start))
    _paused[key] = stream, end
    return content
