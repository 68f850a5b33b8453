"""What a document format is, what it reads a record into, and the reading of the files that a record names."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytune_vlm import storage
from raytune_vlm.data.images import MAX_BYTES, ImageReader, Picture
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.page import Page, Question
from raytune_vlm.tasks.document.settings import DocumentSource


class Document(NamedTuple):
    name: str
    picture: Picture
    page: Page
    questions: list[Question]


@dataclass(frozen=True)
class Format:
    units: Callable[[DocumentSource, bool], Iterator[Unit]]
    read: Callable[[Any, DocumentSource, ImageReader, bool], Document]


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def file_size(uri: str, images: ImageReader) -> int | None:
    """None where there is no such file. Either way the unit is read again once the file changes."""
    images.seen[uri] = storage.stamps([uri])[0]
    return images.seen[uri][0]


def parse_file(uri: str, images: ImageReader, parser: Callable[[str], Any]) -> Any:
    try:
        if (size := file_size(uri, images)) is None:
            raise RecordError("there is no such file")
        if size > MAX_BYTES:
            raise RecordError("the file is over the limit of 64 MiB")
        return parser(storage.read(uri).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RecordError(f"{storage.name(uri)} is not UTF-8 text; save it as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise RecordError(f"{storage.name(uri)} is not valid JSON: {error}") from None
    except RecordError as error:
        raise RecordError(f"{storage.name(uri)}: {error}") from None
