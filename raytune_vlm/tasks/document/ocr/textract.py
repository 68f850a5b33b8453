"""Reads Amazon Textract's blocks."""

from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr.sheet import Sheet, Sheets, outline
from raytune_vlm.tasks.document.page import Box

_TYPES = ("PAGE", "LINE", "WORD")


def _blocks(value: Any) -> list[dict[str, Any]] | None:
    """Of a response, a job's list of responses, a bare list, or lists by type as InfographicVQA has them."""
    parts = value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    if "BlockType" in parts[0]:
        return parts
    if parts[0].keys() & _TYPES:
        return [block for part in parts for kind in _TYPES for block in part.get(kind, ())]
    if (status := parts[-1].get("JobStatus") or "SUCCEEDED") != "SUCCEEDED":
        raise RecordError(f"its Textract job's status is {status!s:.40}")
    if "Blocks" not in parts[0]:
        return None
    if parts[-1].get("NextToken"):
        raise RecordError("it has a NextToken, so it is part of a Textract result; save all the responses as a list")
    return [block for part in parts for block in part["Blocks"]]


def _box(block: dict[str, Any]) -> Box:
    if polygon := block["Geometry"].get("Polygon"):
        return outline(polygon)
    left, top, width, height = (block["Geometry"]["BoundingBox"][key] for key in ("Left", "Top", "Width", "Height"))
    return outline([left, top, left + width, top + height])


def _children(block: dict[str, Any]) -> list[str]:
    return [one for link in block.get("Relationships") or () if link["Type"] == "CHILD" for one in link["Ids"]]


def read(value: Any) -> Sheets | None:
    if (blocks := _blocks(value)) is None:
        return None
    words = {block["Id"]: block for block in blocks if block["BlockType"] == "WORD" and block.get("Id")}
    in_lines = {one for block in blocks if block["BlockType"] == "LINE" for one in _children(block)}
    layouts = [block for block in blocks if block["BlockType"].startswith("LAYOUT_")]
    paragraphs = {line: at for at, block in enumerate(layouts) for line in _children(block)}
    loose = [block for block in blocks if block["BlockType"] == "WORD" and block.get("Id") not in in_lines]
    sheets: Sheets = {}
    pages = 0
    for at, block in enumerate(blocks):
        if (kind := block["BlockType"]) not in _TYPES:
            continue
        pages += kind == "PAGE"
        sheet = sheets.setdefault(int(block.get("Page") or pages or 1), Sheet(in_shares=True))
        if kind == "WORD" and block.get("Id") not in in_lines:
            sheet.add(block["Text"], _box(block), "loose")
        elif kind == "LINE":
            children, paragraph = _children(block), paragraphs.get(block.get("Id") or "")
            if children and words:
                for word in (words[one] for one in children):
                    sheet.add(word["Text"], _box(word), at, paragraph)
            elif not loose:  # the words were not kept
                sheet.add_line(block["Text"], _box(block), at, paragraph)
    return sheets
