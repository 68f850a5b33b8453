"""The format whose records are questions in a table, and the finding of each one's OCR."""

import re
from collections.abc import Iterator
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.fields import Fields, printed_texts
from raytune_vlm.data.images import ImageReader, Picture
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.tasks.document import ocr
from raytune_vlm.tasks.document.page import Page, Question, clean, listed, read_page
from raytune_vlm.tasks.document.records import Document, file_size, parse_file, stem_of
from raytune_vlm.tasks.document.settings import DocumentSource
from raytune_vlm.tasks.sources import check_fields, file_units, header

_DOCVQA = {
    "question": ("question",),
    "answers": ("answers", "answer"),
    "image": ("image", "image_local_name", "image_path", "image_name"),
    "id": ("id", "questionid", "question_id"),
    "ocr": ("ocr",),
}


def table_units(source: DocumentSource, needed: list[str]) -> Iterator[Unit]:
    if source.ocr and not storage.is_folder(source.ocr):
        raise UserError(f"ocr: there is no folder {source.ocr}")
    return file_units(source.path, header((_DOCVQA[name] for name in needed), source.fields))


def docvqa_units(source: DocumentSource, labelled: bool) -> Iterator[Unit]:
    check_fields(source.fields, _DOCVQA, source.format)
    return table_units(source, ["question", "image", *["answers"] * labelled])


def ocr_files(image: str) -> list[str]:
    """The names that the OCR of `a.png` may have: `a.png.tsv` and `a.tsv`, and then the same with `.TSV`."""
    name = storage.name(image)
    return [
        storage.join(storage.parent(image), f"{base}.{end}") for end in ("tsv", "TSV") for base in (name, stem_of(name))
    ]


def _inside(folder: str, path: str) -> str:
    path = path.strip().replace("\\", "/").removeprefix("./")
    return path if path.startswith("/") or "://" in path else storage.join(folder, path)


def _find_ocr(fields: Fields, source: DocumentSource, images: ImageReader) -> str | None:
    """The TSV file that a record names, or else the one at its image's path. Only a source's `ocr` must have one."""
    if (named := clean(fields.get("ocr"))).lower().endswith(".tsv"):
        if "\0" in named or "://" in named:
            raise RecordError("its OCR file must be a path from the source's `ocr` folder")
        return _inside(source.ocr or images.folder, named)
    image = fields.get(*_DOCVQA["image"])
    image = image.get("path") if isinstance(image, dict) else image
    wanted = []
    if isinstance(image, str) and not image.startswith("data:"):
        relative = image.removeprefix(f"{images.folder}/")
        wanted = ocr_files(_inside(source.ocr or images.folder, relative))
    found = next((uri for uri in wanted if file_size(uri, images) is not None), None)
    if source.ocr and not found:
        raise RecordError(f"there is no OCR file {wanted[1]}" if wanted else "its image has no path to find OCR by")
    return found


def table_page(fields: Fields, source: DocumentSource, images: ImageReader) -> tuple[Picture, Page]:
    picture = images.load(fields.need(*_DOCVQA["image"]))
    words = fields.get("words")
    if (isinstance(words, str) and not re.match(r"\s*\[\s*{", words)) or not any(
        isinstance(word, dict) for word in listed(words)
    ):
        fields.values["words"] = None  # some exports have the texts alone under this name
    page = read_page(fields, picture)
    if not page.words and (file := _find_ocr(fields, source, images)):
        parse_file(file, images, lambda text: ocr.add_tesseract(page, text))
    return picture, page


def _answers(value: Any) -> list[Any]:
    found = listed(value, may_be_text=True)
    return (found == [value] and isinstance(value, str) and printed_texts(value)) or found


def read_docvqa(record: Any, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    fields = Fields(record, source.fields, labelled)
    text, name = clean(fields.text("question")), clean(fields.get(*_DOCVQA["id"]))
    fields.answer(*_DOCVQA["answers"])
    answers = list(dict.fromkeys(filter(None, map(clean, _answers(fields.get(*_DOCVQA["answers"]))))))
    official = "id" not in source.fields and clean(fields.get(*_DOCVQA["id"][1:]))
    question = Question(text, answers, official or name or None)
    return Document(name, *table_page(fields, source, images), [question])
