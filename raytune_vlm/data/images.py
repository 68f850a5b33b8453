"""Finds, checks and decodes images."""

import base64
import binascii
import functools
import hashlib
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raytune_vlm import storage
from raytune_vlm.errors import RecordError

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Picture:
    """An image known to decode. Width and height are those after EXIF rotation."""

    key: str
    content: bytes
    width: int
    height: int


def decode(content: bytes) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, on white."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
        if image.width * image.height > MAX_PIXELS:
            raise RecordError(f"it is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels")
        image = ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError:
        raise RecordError("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RecordError(f"it cannot be decoded: {error}") from None
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        white = 65535.0 if image.mode.startswith("I;16") else max(float(values.max()), 1.0)
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_file(image: Image.Image) -> bytes:
    """Uncompressed, since it is decoded again at once."""
    image.save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def checked(content: bytes) -> Picture:
    return Picture(hashlib.sha256(content).hexdigest()[:32], content, *decode(content).size)


class ImageReader:
    """Loads the images that one unit's records name, and remembers which files it looked at."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.seen: dict[str, list[int | None]] = {}
        self._from_file = functools.lru_cache(128)(self._read_file)

    def load(self, reference: Any) -> Picture:
        """`reference` is a path, a URI, a data URL, encoded bytes, or a `{bytes, path}` cell of a Parquet file."""
        if isinstance(reference, dict):
            reference = reference.get("bytes") or reference.get("path") or reference.get("url")
        if not isinstance(reference, str | bytes):
            raise RecordError(f"an image must be a path, not {reference!r:.60}")
        inline = isinstance(reference, bytes) or reference.startswith("data:")
        try:
            if isinstance(reference, bytes):
                return checked(reference)
            return checked(base64.b64decode(reference.partition(",")[2])) if inline else self._from_file(reference)
        except (RecordError, binascii.Error) as error:
            raise RecordError(f"{'embedded image' if inline else f'image {reference!s}'}: {error}") from None

    def _read_file(self, path: str) -> Picture:
        path = path.strip().replace("\\", "/")
        if "\0" in path or path.startswith(("http://", "https://")):
            raise RecordError("web addresses are not fetched; download the image and give its path")
        if "://" in path and not storage.is_local(path) and path.split("/")[:3] != self.folder.split("/")[:3]:
            raise RecordError("a record may name a URI only in the bucket of the source's `images`")
        uri = path if path.startswith("/") or "://" in path else storage.join(self.folder, path.removeprefix("./"))
        try:
            size, _ = self.seen[uri] = storage.stamps([uri])[0]
            if size is None:
                raise RecordError(f"there is no such file in {self.folder}")
            if size > MAX_BYTES:
                raise RecordError("the file is over the limit of 64 MiB")
            return checked(storage.read(uri))
        except OSError as error:
            if not storage.is_local(uri):
                raise  # the store is unreachable: that is no fault of the record
            raise RecordError(f"it cannot be read: {error}") from None
