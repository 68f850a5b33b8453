"""Finds, checks and decodes images, and the pages of PDFs and TIFFs."""

import base64
import functools
import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from raytune_vlm import storage
from raytune_vlm.data import pdf
from raytune_vlm.errors import RecordError

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # as in a JPEG; each row of pixels has a cost of its own
MAX_BYTES = 64 << 20
MAX_PAGES = 64  # of a file that is shown whole; one page may be picked from any number
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits
# It begins as one of the file types does, or it is too long for a path.
_BASE64 = re.compile(r"(iVBORw|[/_]9j[/_]|R0lGOD|UklGR|SUkq|TU0A|JVBER|Qk\S{6}AAAA|[\w+/\s-]{1024})[\w+/=\s-]{16,}")


@dataclass(frozen=True)
class Picture:
    """An image known to decode. Width and height are those after EXIF rotation."""

    key: str
    content: bytes
    width: int
    height: int


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
    except Image.UnidentifiedImageError:
        raise RecordError("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RecordError(f"it cannot be decoded: {error}") from None
    except (EOFError, LookupError, TypeError, struct.error) as error:  # Pillow's, on seeking a damaged later frame
        raise RecordError(f"one of its frames cannot be decoded: {error}") from None


def _eight_bits(values: np.ndarray, sixteen: bool) -> np.ndarray:
    """A band at a time, since all of it in doubles would take 24 bytes a pixel."""
    bands = np.array_split(values, -(-len(values) // 256))
    white = 65535.0 if sixteen else max(1.0, *(float(np.nan_to_num(band.astype(float)).max()) for band in bands))
    scaled = (np.nan_to_num(band.astype(float)) / white * 255 for band in bands)
    return np.concatenate([band.round().clip(0, 255).astype(np.uint8) for band in scaled])


def decode(content: bytes, frame: int = 0) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, on white."""
    with _opened(content) as image:
        image.seek(frame)
        if image.width * image.height > MAX_PIXELS:
            raise RecordError(f"it is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels")
        if max(image.size) > MAX_SIDE:
            raise RecordError(f"it is {image.width}x{image.height}, over the limit of {MAX_SIDE:,} pixels a side")
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        image = Image.fromarray(_eight_bits(np.asarray(image), image.mode.startswith("I;16")))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_file(image: Image.Image) -> bytes:
    """Uncompressed, since it is decoded again at once."""
    image.save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def checked(content: bytes) -> Picture:
    return Picture(hashlib.sha256(content).hexdigest()[:32], content, *decode(content).size)


def split_page(reference: Any) -> tuple[Any, int | None]:
    """`a.pdf#page=2` as `a.pdf` and 2. A mapping gives the bytes, the path or the text that it holds."""
    if isinstance(reference, dict):
        if isinstance(text := reference.get("base64"), str) and text and not text.startswith("data:"):
            return f"data:,{text}", None
        reference = next(filter(None, map(reference.get, ("bytes", "base64", "data", "path", "url"))), reference)
    if isinstance(reference, str) and (picked := re.search(r"#page=(\d{1,9})\s*$", reference[-40:])):
        return reference.removesuffix(picked[0]), int(picked[1])
    return reference, None


def is_embedded(file: str | bytes) -> bool:
    return isinstance(file, bytes) or file.startswith("data:") or bool(_BASE64.fullmatch(file.strip()))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2].replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise RecordError("its base64 is damaged or cut short") from None


def _frames(content: bytes) -> tuple[range | list[int], str]:
    """Where a file's pictures are, and what they are called. A photograph's or a scan's previews are not among them."""
    if pdf.is_pdf(content):
        return range(pdf.count(content)), "page"
    with _opened(content) as image:
        if image.format != "TIFF":
            return range(1 if image.format == "MPO" else getattr(image, "n_frames", 1)), "frame"
        kinds = [frame.getexif().get(_SUBFILE_TYPE, 0) for frame in ImageSequence.Iterator(image)]
        return [at for at, kind in enumerate(kinds) if not kind & _THUMBNAIL_OR_MASK] or [0], "page"


@dataclass(frozen=True, eq=False)
class _File:
    content: bytes
    frames: range | list[int]
    unit: str

    def picture(self, page: int) -> Picture:
        if not 1 <= page <= len(self.frames):
            raise RecordError(f"it has no {self.unit} {page}, only {len(self.frames)}, counted from 1")
        at, is_pdf = self.frames[page - 1], pdf.is_pdf(self.content)
        if list(self.frames[:2]) == [0] and not is_pdf:
            return checked(self.content)
        image = pdf.render(self.content, at) if is_pdf else decode(self.content, at)
        image.save(file := io.BytesIO(), "PNG", icc_profile=None)
        return checked(file.getvalue())


class ImageReader:
    """Loads the images that one unit's records name, and remembers which files it looked at.

    A reference is a path, a URI, a data URL, base64, encoded bytes, or a mapping with one of these under `bytes`,
    `base64`, `data`, `path` or `url`. `#page=2` at its end picks a page or a frame.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.seen: dict[str, list[int | None]] = {}
        self._file = functools.lru_cache(2)(self._open)
        self._picture = functools.lru_cache(128)(self._draw)
        self._count = functools.lru_cache(128)(lambda file: len(self._file(file).frames))

    def load(self, reference: Any, page: int | None = None) -> Picture:
        """One picture. `page` picks it from a file of several, unless the reference does."""
        with self._named(reference) as (file, picked):
            if picked is None and (count := self._count(file)) > 1:
                if page is None:
                    unit = self._file(file).unit
                    raise RecordError(f"it has {count} {unit}s; pick one by adding #page=N to its path")
                picked = page
            return self._picture(file, 1 if picked is None else picked)

    def count(self, reference: Any) -> int:
        """The pages or frames in the file, whichever is picked."""
        with self._named(reference) as (file, _):
            return self._count(file)

    def pages(self, reference: Any) -> list[Picture]:
        """Every page of a PDF or a TIFF, unless one is picked; of any other file, what `load` gives."""
        with self._named(reference) as (file, picked):
            if picked is None and (count := self._count(file)) > 1 and self._file(file).unit == "page":
                if count > MAX_PAGES:
                    raise RecordError(f"it has {count} pages, over the limit of {MAX_PAGES}; pick one with #page=N")
                return [self._picture(file, page) for page in range(1, count + 1)]
        return [self.load(reference)]

    @contextmanager
    def _named(self, reference: Any) -> Iterator[tuple[str | bytes, int | None]]:
        file, page = split_page(reference)
        if not isinstance(file, str | bytes):
            raise RecordError(f"an image must be a path, not {file!r:.60}")
        try:
            yield file, page
        except RecordError as error:
            raise RecordError(f"{'embedded image' if is_embedded(file) else f'image {file!s:.300}'}: {error}") from None

    def _draw(self, file: str | bytes, page: int) -> Picture:
        return self._file(file).picture(page)

    def _open(self, file: str | bytes) -> _File:
        content = self.content(file)
        return _File(content, *_frames(content))

    def content(self, reference: Any, limit: int = MAX_BYTES) -> bytes:
        """The bytes of a file of any type."""
        if not isinstance(file := split_page(reference)[0], str | bytes):
            raise RecordError("it is not a path")
        if isinstance(file, bytes):
            return file
        return _from_base64(file) if is_embedded(file) else self._read_file(file, limit)

    def size(self, uri: str) -> int | None:
        """Asked before any file that a record names is read. None where there is no such file."""
        self.seen[uri] = storage.stamps([uri])[0]
        return self.seen[uri][0]

    def _read_file(self, path: str, limit: int) -> bytes:
        path = path.strip().replace("\\", "/")
        if re.search("[\ud800-\udfff]", path):
            raise RecordError("its path is not valid Unicode")
        if "\0" in path or path.startswith(("http://", "https://")):
            raise RecordError("web addresses are not fetched; download the image and give its path")
        if "://" in path and not storage.is_local(path) and path.split("/")[:3] != self.folder.split("/")[:3]:
            raise RecordError("a record may name a URI only in the bucket of the source's `images`")
        uri = path if path.startswith("/") or "://" in path else storage.join(self.folder, path.removeprefix("./"))
        try:
            if (size := self.size(uri)) is None:
                raise RecordError(f"there is no such file in {self.folder}")
            if size > limit:
                raise RecordError(f"the file is over the limit of {limit >> 20} MiB")
            return storage.read(uri)
        except OSError as error:
            if not storage.is_local(uri):
                raise  # the store is unreachable: that is no fault of the record
            raise RecordError(f"it cannot be read: {error}") from None


class EmbeddedOnly(ImageReader):
    """For a stranger's records, which may not learn even whether a file exists."""

    def size(self, uri: str) -> int | None:
        raise RecordError("no file is read for a request; send its content")
