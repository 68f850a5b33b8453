"""Notices a file that changes while it is read, so that what it held is never stored under what it held before."""

import hashlib
import io
import lzma
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
        try:
            content = b"".join(compression.read_range(file, *span) for span in _joined(self.spans))
        except (OSError, EOFError, lzma.LZMAError, ValueError) as error:
            if isinstance(error, FileNotFoundError) or storage.is_local(file):
                raise UserError(f"{changed(file)} ({error})") from None
            raise
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise changed(file)
        return content


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
    return joined


class Window(io.BytesIO):
    """Some bytes of a file, at the offsets that they have in it."""

    def __init__(self, content: bytes, start: int) -> None:
        super().__init__(content)
        self._start = start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(offset - self._start * (whence == io.SEEK_SET), whence) + self._start

    def tell(self) -> int:
        return super().tell() + self._start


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
