"""Tells an engine by what a file holds, whatever the file's name."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr import azure, hocr, paddle, tesseract, textract
from raytune_vlm.tasks.document.ocr.sheet import Sheets
from raytune_vlm.tasks.document.records import Unrecognised


@contextmanager
def _damage(engine: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise RecordError(f"it looks like {engine}, but lacks {error!s:.60}") from None
    except (AssertionError, AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise RecordError(f"it looks like {engine}, but is damaged: {error!s:.80}") from None


def from_json(value: Any) -> Sheets:
    for name, read in (("Textract", textract.read), ("Azure", azure.read), ("PaddleOCR", paddle.read)):
        with _damage(f"{name}'s result"):
            if (sheets := read(value)) is not None:
                return sheets
    raise Unrecognised("its JSON is not Textract's Blocks, or a result of Azure or PaddleOCR")


@functools.lru_cache(2)  # a file's questions mostly follow each other
def _parsed(text: str) -> Sheets:
    if text.lstrip().startswith("<"):
        with _damage("hOCR"):
            return hocr.read(text)
    if not text.lstrip().startswith(("{", "[")):
        return tesseract.read(text)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unrecognised(f"it is not valid JSON: {error}") from None
    return from_json(value)


def from_text(text: str, image: str = "") -> Sheets:
    """`image` is the path that picks a line, in a file about many images."""
    if paddle.LISTING.match(text.lstrip()) and not text.lstrip().startswith(("{", "[", "<")):
        with _damage("PaddleOCR's list of images"):
            return paddle.from_listing(text, image)
    return _parsed(text)
