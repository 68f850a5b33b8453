"""Reads the results of Azure's Read, Image Analysis and Document Intelligence, from the REST API or an SDK."""

import bisect
from collections.abc import Callable
from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr.sheet import Sheet, Sheets, outline, size_of
from raytune_vlm.tasks.document.page import Box


def _keyed(value: dict[str, Any]) -> dict[str, Any]:
    """An SDK writes `page_number` for `pageNumber`."""
    return {key.replace("_", "").lower(): item for key, item in value.items()}


def _text(item: dict[str, Any]) -> Any:
    return item["content"] if "content" in item else item["text"]


def _box(item: dict[str, Any]) -> Box:
    keyed = _keyed(item)
    return outline(keyed.get("polygon") or keyed.get("boundingpolygon") or keyed["boundingbox"])


def _holder(groups: list[dict[str, Any]]) -> Callable[[int], int | None]:
    """Finds which line or paragraph has an offset of the document's text in its spans."""
    spans = sorted((one["offset"], one["length"], at) for at, group in enumerate(groups) for one in group["spans"])

    def find(offset: int) -> int | None:
        at = bisect.bisect_right(spans, offset, key=lambda span: span[0]) - 1
        return spans[at][2] if at >= 0 and offset < sum(spans[at][:2]) else None

    return find


def _sheet(page: dict[str, Any], paragraph_of: Callable[[int], int | None]) -> Sheet:
    if page.get("lines") is None and page.get("words") is None:
        raise RecordError("its Azure result has no lines or words; ask for them with includeTextDetails")
    sheet, lines = Sheet(size_of(page.get("width"), page.get("height"))), page.get("lines") or []
    if words := page.get("words"):
        line_of = _holder(lines)
        for word in words:
            offset = word["span"]["offset"] if "span" in word else -1
            sheet.add(_text(word), _box(word), line_of(offset), paragraph_of(offset))
        return sheet
    for at, line in enumerate(lines):
        for word in line.get("words") or ():
            sheet.add(_text(word), _box(word), at)
        if not line.get("words"):
            sheet.add_line(_text(line), _box(line), at)
    return sheet


def _pages(result: dict[str, Any]) -> list[Any] | None:
    if isinstance(read := result.get("readresult"), dict):  # Image Analysis
        if "blocks" not in read:
            return read["pages"]
        return [(result.get("metadata") or {}) | {"lines": [one for block in read["blocks"] for one in block["lines"]]}]
    if "recognitionresult" in result:
        return [result["recognitionresult"]]
    pages = result.get("pages")
    if isinstance(pages, list) and pages and isinstance(pages[0], dict) and "pagenumber" in _keyed(pages[0]):
        return pages if pages[0].keys() & {"unit", "words"} else None
    return result.get("readresults", result.get("recognitionresults"))


def read(value: Any) -> Sheets | None:
    if not isinstance(value, dict):
        return None
    outer = _keyed(value)
    result = _keyed(outer.get("analyzeresult") or outer)
    if (pages := _pages(result)) is None:
        if "createddatetime" in outer and "status" in outer:
            raise RecordError(f"its Azure job has no result, and its status is {outer['status']!s:.40}")
        return None
    paragraph_of = _holder(result.get("paragraphs") or [])
    numbered = enumerate(map(_keyed, pages), 1)
    return {int(page.get("pagenumber") or page.get("page") or at): _sheet(page, paragraph_of) for at, page in numbered}
