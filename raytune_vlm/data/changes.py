"""Notices a file that changes while it is read, so that what it held is never stored under what it held before."""

import functools
import hashlib
import io
import lzma
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import compression
from raytune_vlm.data.images import ImageReader
from raytune_vlm.errors import UserError

Span = tuple[int, int]
_BLOCK = 1 << 20


def changed(file: str) -> UserError:
    return UserError(f"{file} changed while it was being read; run the command again")


@dataclass(frozen=True)
class Extract:
    """Ranges of a file's unpacked bytes, which can be read only while they are what they were."""

    spans: Sequence[Span]
    digest: str

    @classmethod
    def of(cls, stream: Any, spans: Sequence[Span]) -> "Extract":
        """A stream that cannot seek is at the start of the first range, and they follow each other."""
        digest = hashlib.sha256()
        for start, end in spans:
            if stream.seekable():
                stream.seek(start)
            while start < end and (block := stream.read(min(end - start, _BLOCK))):
                digest.update(block)
                start += len(block)
        return cls(spans, digest.hexdigest())

    def read(self, file: str) -> bytes:
        content = b"".join(_read_range(file, *span) for span in _joined(self.spans))
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise changed(file)
        return content


def _read_range(file: str, start: int, end: int) -> bytes:
    try:
        return compression.read_range(file, start, end)
    except (OSError, EOFError, lzma.LZMAError, ValueError) as error:
        if isinstance(error, FileNotFoundError) or storage.is_local(file):
            raise UserError(f"{changed(file)} ({error})") from None
        raise


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
    return joined


@dataclass(frozen=True)
class Blocks:
    """A checksum for each block of a file, for a library that chooses what to read of it."""

    digest: str
    size: int
    sums: Sequence[int] = field(compare=False, repr=False)

    @classmethod
    def of(cls, file: str) -> "Blocks":
        digest, size, sums = hashlib.sha256(), 0, []
        with storage.open_file(file) as stream:
            while content := stream.read(16 * _BLOCK):
                digest.update(content)
                size += len(content)
                sums += _sums(content)
        return cls(digest.hexdigest(), size, sums)

    def read(self, file: str, first: int, stop: int) -> bytes:
        content = _read_range(file, first * _BLOCK, min(stop * _BLOCK, self.size))
        if _sums(content) != self.sums[first:stop]:
            raise changed(file)
        return content


def _sums(content: bytes) -> list[int]:
    return [zlib.crc32(memoryview(content)[at : at + _BLOCK]) for at in range(0, len(content), _BLOCK)]


_read_few = functools.lru_cache(4)(Blocks.read)  # small row groups share a block


class Verified(io.RawIOBase):
    """A file that gives the bytes that it had when its `Blocks` were taken, or an error."""

    def __init__(self, file: str, blocks: Blocks) -> None:
        self._file, self._blocks, self._at = file, blocks, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._blocks.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, end = self._at, self._blocks.size if size < 0 else min(self._at + size, self._blocks.size)
        if not 0 <= start < end:
            return b""
        first, stop, self._at = start // _BLOCK, -(-end // _BLOCK), end
        content = (_read_few if stop - first <= 2 else Blocks.read)(self._blocks, self._file, first, stop)
        return content[start - first * _BLOCK : end - first * _BLOCK]


class WatchedImages(ImageReader):
    """For samples that are kept under the stamps in `seen`."""

    def size(self, uri: str) -> int | None:
        first, size = self.seen.get(uri), super().size(uri)
        if first not in (None, self.seen[uri]):
            raise changed(uri)
        return size

    def require_unchanged(self) -> None:
        """An object store's times cannot be set back, so there the next start sees any change."""
        files = [file for file in self.seen if storage.is_local(file)]
        for file, stamp in zip(files, storage.stamps(files), strict=True):
            if stamp != self.seen[file]:
                raise changed(file)
