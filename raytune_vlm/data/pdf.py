"""Counts and draws the pages of a PDF."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from raytune_vlm.errors import RecordError, UserError

DPI = 144
LONGEST_SIDE = 4096  # pixels; a larger page is drawn at a lower resolution


def is_pdf(content: bytes) -> bool:
    return content[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    try:
        import pypdfium2
    except ImportError:
        raise UserError("reading a PDF needs the extra: pip install '.[pdf]'") from None
    try:
        with closing(pypdfium2.PdfDocument(content)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise RecordError(f"the PDF cannot be read: {error}") from None


def count(content: bytes) -> int:
    with _opened(content) as document:
        return len(document)


def render(content: bytes, at: int) -> Image.Image:
    """A page, counted from 0, with whatever is filled into its forms."""
    with _opened(content) as document:
        document.init_forms()
        page = document[at]
        return page.render(scale=min(DPI / 72, LONGEST_SIDE / max(page.get_size()))).to_pil().convert("RGB")
