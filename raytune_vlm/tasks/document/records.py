"""What a document format is, what it reads a record into, and the reading of the files that a record names."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytune_vlm import storage
from raytune_vlm.data.fields import Fields
from raytune_vlm.data.images import MAX_BYTES, ImageReader, Picture, split_page
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.page import Page, Question, as_id
from raytune_vlm.tasks.document.settings import DocumentSource

PAGE = ("page", "page_number", "page_num", "page_no")


class Unrecognised(RecordError):
    """A file is of another kind than its reader knows, which is different from being damaged."""


class Document(NamedTuple):
    name: str
    picture: Picture
    page: Page
    questions: list[Question]
    notes: Sequence[str] = ()
    unplaced: Sequence[tuple[str, Any]] = ()  # the fields that hold the page's only words, and no boxes


@dataclass(frozen=True)
class Format:
    units: Callable[[DocumentSource, bool], Iterator[Unit]]
    read: Callable[[Any, DocumentSource, ImageReader, bool], Document]


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def page_number(fields: Fields, image: Any) -> int | None:
    """Asked only where a file has several pages: beside a single one, `page` may mean anything."""
    if (picked := split_page(image)[1]) is not None:
        return picked
    if (text := as_id(fields.get(*PAGE)).strip()) and not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise RecordError(f"its `page` must be a number counted from 1, not {text!r:.40}")
    return int(text) if text else None


def load_page(fields: Fields, image: Any, images: ImageReader) -> Picture:
    if (count := images.count(image)) == 1:
        return images.load(image)
    if (number := page_number(fields, image)) is None:
        raise RecordError(f"its image has {count} pages; give the record a `page`, counted from 1")
    return images.load(image, number)


def file_size(uri: str, images: ImageReader) -> int | None:
    """None where there is no such file. Either way the unit is read again once the file changes."""
    return images.size(uri)


def parse_file(uri: str, images: ImageReader, parser: Callable[[str], Any]) -> Any:
    try:
        if (size := file_size(uri, images)) is None:
            raise RecordError("there is no such file")
        if size > MAX_BYTES:
            raise RecordError("the file is over the limit of 64 MiB")
        return parser(storage.read(uri).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Unrecognised(f"{storage.name(uri)} is not UTF-8 text; save it as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise RecordError(f"{storage.name(uri)} is not valid JSON: {error}") from None
    except RecordError as error:
        raise type(error)(f"{storage.name(uri)}: {error}") from None
