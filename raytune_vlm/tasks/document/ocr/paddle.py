"""Reads PaddleOCR's results. They hold lines of print, in pixels, and not the page's size."""

import json
import re
from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr.sheet import Sheet, Sheets, outline

_ILLEGIBLE = "###"
LISTING = re.compile(r"([^\t\n]+)\t(\[.*)")  # a line of Label.txt or system_results.txt


def _result(value: Any) -> dict[str, Any] | None:
    """A page of version 3, by itself or within a pipeline's or the server's result."""
    if not isinstance(value, dict):
        return None
    inner = next(filter(None, (_result(value.get(key)) for key in ("res", "prunedResult", "overall_ocr_res"))), None)
    return value if "rec_texts" in value else inner and inner | {k: v for k, v in value.items() if v is not None}


def _predicted(result: dict[str, Any]) -> Sheet:
    sheet, before = Sheet(), result.get("doc_preprocessor_res") or {}
    if before.get("angle") not in (None, -1, 0):
        raise RecordError("PaddleOCR turned the page, and its boxes with it; turn the image, and run it again")
    if (before.get("model_settings") or {}).get("use_doc_unwarping"):
        sheet.notes.append("have boxes on PaddleOCR's unwarped copy; use_doc_unwarping=False puts them on the image")
    texts = result["rec_texts"]
    boxes = result.get("rec_polys") or result.get("rec_boxes") or result.get("dt_polys") or []
    if len(texts) != len(boxes):
        raise RecordError(f"it has {len(texts)} texts and {len(boxes)} boxes")
    for at, (text, box) in enumerate(zip(texts, boxes, strict=True)):
        sheet.add_line(text, outline(box), at)
    return sheet


def _is_line(value: Any) -> bool:
    """`[box, [text, score]]` of version 2, or a label."""
    if isinstance(value, dict):
        return "transcription" in value and "points" in value
    is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[1], list) and len(value[1]) == 2
    return is_pair and isinstance(value[1][0], str)


def _listed(lines: list[Any] | None) -> Sheet:
    sheet = Sheet()
    for at, line in enumerate(lines or ()):
        text, box = (line["transcription"], line["points"]) if isinstance(line, dict) else (line[1][0], line[0])
        if isinstance(line, dict) and text == _ILLEGIBLE:
            sheet.notes[:] = [f"have a line that is labelled illegible ({_ILLEGIBLE}), and left out"]
        else:
            sheet.add_line(text, outline(box), at)
    return sheet


def read(value: Any) -> Sheets | None:
    pages = value if isinstance(value, list) else [value]
    if pages and len(results := list(filter(None, map(_result, pages)))) == len(pages):
        numbers = [at if one.get("page_index") is None else int(one["page_index"]) for at, one in enumerate(results)]
        if len(set(numbers)) < len(numbers):
            raise RecordError("it holds several results for one page")
        return {number + 1: _predicted(one) for number, one in zip(numbers, results, strict=True)}
    if not isinstance(value, list):
        return None
    pages = [value] if value and _is_line(value[0]) else value
    if all(page is None or (isinstance(page, list) and (not page or _is_line(page[0]))) for page in pages):
        return {at: _listed(page) for at, page in enumerate(pages, 1)}
    return None


def from_listing(text: str, image: str) -> Sheets:
    """The image's line, in a file that has one for each. Of several with its name, the one that shares most folders."""
    own = image.replace("\\", "/").split("/")[::-1]
    found: dict[int, list[str]] = {}
    for name, result in LISTING.findall(text):
        parts = zip(name.strip().replace("\\", "/").split("/")[::-1], own, strict=False)
        shared = [*(a == b for a, b in parts), False].index(False)
        found.setdefault(shared, []).append(result)
    if not (best := max(found)) or len(found[best]) > 1:
        raise RecordError(f"it has {len(found[best]) if best else 'no'} lines for the image '{own[0]}'")
    return {1: _listed(json.loads(found[best][0]))}
