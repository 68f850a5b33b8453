"""The format whose records are questions in a table."""

import re
from collections.abc import Iterator
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.fields import Fields, printed_texts
from raytune_vlm.data.harmless import declare_class, declare_origin
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.tables import Unit
from raytune_vlm.data.unread import is_blank
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.tasks import feedback
from raytune_vlm.tasks.document.ocr.files import Finder
from raytune_vlm.tasks.document.page import Page, Question, clean, listed, paired, read_page
from raytune_vlm.tasks.document.records import PAGE, Document, load_page, page_number
from raytune_vlm.tasks.document.settings import DocumentSource
from raytune_vlm.tasks.sources import check_fields, header, source_units

_DOCVQA = {
    "question": ("question",),
    "answers": ("answers", "answer", "chosen"),
    "image": ("image", "image_local_name", "image_path", "image_name"),
    "id": ("id", "questionid", "question_id"),
    "rejected": feedback.REJECTED,
    "label": feedback.LABEL,
    "ocr": ("ocr",),
    "page": PAGE,
    "words": ("words", "ocr_words", "ocr_tokens", "tokens"),
    "boxes": ("boxes", "bboxes", "bounding_boxes", "word_boxes", "ocr_boxes", "ocr_bboxes", "bbox"),
}


def table_units(source: DocumentSource, needed: list[str]) -> Iterator[Unit]:
    if source.ocr and not storage.is_folder(source.ocr):
        raise UserError(f"ocr: there is no folder {source.ocr}")
    return source_units(source, header((_DOCVQA[name] for name in needed), source.fields))


def docvqa_units(source: DocumentSource, labelled: bool) -> Iterator[Unit]:
    check_fields(source.fields, _DOCVQA, source.format)
    return table_units(source, ["question", "image", *["answers"] * labelled])


def _texts(value: Any) -> list[Any]:
    """A list of words, however a table's cell spells it."""
    if isinstance(value, str) and re.match(r"\s*\[", value):
        return printed_texts(value) or listed(value)
    return listed(value)


def _may_be_thousandths(page: Page) -> bool:
    reach = max((n for word in page.words for n in word.box), default=0)
    return 500 < reach <= 1000 and max(page.width, page.height) > 1200


def _is_text(value: Any) -> bool:
    """Not a count or a flag."""
    return not is_blank(value) and not re.fullmatch(r"[\d.]+|true|false", str(value).strip().lower())


def _add_words(fields: Fields, finder: Finder) -> list[tuple[str, Any]]:
    """From the first of: an OCR file, a result in `ocr`, and two lists. Returns the fields with words that are left."""
    words, given = fields.get(*_DOCVQA["words"]), fields.get("ocr")
    if all(isinstance(word, dict) and words is fields.get("words") for word in listed(words)):
        words = None  # they were read, and have no text
    left = [words, given]
    if finder.named(given) or (not finder.by_image() and finder.embedded(given)):
        left = [words]
    elif not finder.found and _is_text(words) and fields.has(*_DOCVQA["boxes"]):
        finder.page.words = paired(_texts(words), fields.get(*_DOCVQA["boxes"]))
        left = [given] * (given is not words)
    elif not finder.found and finder.folder:
        if not (wanted := finder.wanted()):
            raise RecordError("its image has no path to find OCR by")
        raise RecordError(f"there is no OCR file {wanted[1]}, nor a .hocr or a .json")
    names = {id(value): name for name, value in fields.values.items()}
    return [(names[id(value)], value) for value in left if _is_text(value)]


def table_document(name: str, fields: Fields, source: DocumentSource, images: ImageReader) -> Document:
    picture = load_page(fields, image := fields.need(*_DOCVQA["image"]), images)
    declare_origin(fields, image)
    declare_class(fields)
    page = read_page(fields, picture, with_words=any(isinstance(word, dict) for word in listed(fields.get("words"))))
    finder = Finder(page, image, lambda: page_number(fields, image), images, source.ocr)
    fields.metadata("ocr")
    left = [] if page.words else _add_words(fields, finder)
    notes = [f"have other OCR, so their `{key}` is left out" for key, _ in left if page.words]
    if not finder.found and _may_be_thousandths(page):
        notes.append("have boxes that reach only 1000 on a larger page, and may be thousandths")
    return Document(name, picture, page, [], finder.notes + notes, [] if page.words else left)


def _answers(value: Any) -> list[Any]:
    found = listed(value, may_be_text=True)
    return (found == [value] and isinstance(value, str) and printed_texts(value)) or found


def _judged(question: Question, fields: Fields, source: DocumentSource) -> Question:
    if source.feedback == "labels":
        desirable = feedback.verdict(fields, "document")
        return question._replace(desirable=desirable if question.answers else None)
    if source.feedback != "pairs":
        return question
    given = fields.get(*feedback.REJECTED)
    if not fields.labelled:
        return question
    if not fields.has(*feedback.REJECTED):
        raise RecordError(feedback.lacking("rejected", fields, "document"))
    if len(rejected := list(filter(None, map(clean, _answers(given))))) != 1:
        raise RecordError(f"it has {len(rejected)} rejected answers; give one in each record")
    if rejected[0] in question.answers:
        raise EmptyRecord("its rejected answer is one of its right ones")
    return question._replace(rejected=rejected[0])


def read_docvqa(record: Any, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    fields = Fields(record, source.fields, labelled)
    text, name = clean(fields.text("question")), clean(fields.get(*_DOCVQA["id"]))
    fields.answer(*_DOCVQA["answers"])
    answers = list(dict.fromkeys(filter(None, map(clean, _answers(fields.get(*_DOCVQA["answers"]))))))
    official = "id" not in source.fields and clean(fields.get(*_DOCVQA["id"][1:]))
    question = _judged(Question(text, answers, official or name or None), fields, source)
    if fields.has("image_local_name") or fields.has("operation/reasoning"):  # InfographicVQA
        fields.metadata("evidence", "image_url")
    return table_document(name, fields, source, images)._replace(questions=[question])
