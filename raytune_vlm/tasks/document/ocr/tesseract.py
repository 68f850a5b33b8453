"""Reads Tesseract's TSV, as it writes it or as pandas or a spreadsheet saves it again."""

import re

from raytune_vlm.data.tables import field_name
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr.delimited import QUOTED, SEPARATORS, cells_of, filled_lines
from raytune_vlm.tasks.document.ocr.sheet import Sheet, Sheets, size_of
from raytune_vlm.tasks.document.page import corners
from raytune_vlm.tasks.document.records import Unrecognised

_NUMBERS = ("level", "page_num", "block_num", "par_num", "line_num", "left", "top", "width", "height")
_PAGE_LEVEL, _WORD_LEVEL = 1, 5
_WHOLE = re.compile(r" *-?\d{1,9}(\.0)? *")


def _is_quoted(rows: list[str]) -> bool:
    """Tesseract quotes nothing. pandas quotes just the cells that hold a quote, and Excel those with a comma too."""
    cells = [cell for row in rows for cell in row.split("\t")]
    marked = [cell for cell in cells if '"' in cell]
    if not all(re.fullmatch(QUOTED, cell) and re.search('[",]', cell[1:-1]) for cell in marked):
        return False
    return any('"' in cell[1:-1] for cell in marked) or not any("," in cell and '"' not in cell for cell in cells)


def _table(text: str) -> list[tuple[int, dict[str, str]]]:
    if not (lines := filled_lines(text)):
        return []
    for at, (_, line) in enumerate(lines[:20]):
        for separator in SEPARATORS:
            header = [field_name(cell) for cell in cells_of(line, separator, quoted=True)]
            if {*_NUMBERS, "text"} <= set(header):
                quoted = separator != "\t" or '"' in line or _is_quoted([row for _, row in lines[at + 1 :]])
                rows = [(number, cells_of(row, separator, quoted)) for number, row in lines[at + 1 :]]
                if long := [number for number, cells in rows if "".join(cells[len(header) :]).strip()]:
                    raise RecordError(f"line {long[0]} has more cells than the header")
                return [(number, dict(zip(header, cells, strict=False))) for number, cells in rows]
    raise Unrecognised(
        f"it is not Tesseract's TSV, hOCR or JSON: no header has the columns {', '.join(_NUMBERS)} and text"
    )


def read(text: str) -> Sheets:
    sheets: Sheets = {}
    for number, row in _table(text):
        for name in _NUMBERS:
            if not _WHOLE.fullmatch(row.get(name, "")):
                raise RecordError(f"line {number}: `{name}` must be a whole number, not {row.get(name, '')!r:.20}")
        level, page, block, paragraph, line, x, y, width, height = (float(row[name]) for name in _NUMBERS)
        sheet = sheets.setdefault(int(page), Sheet())
        if level == _PAGE_LEVEL:
            sheet.size = size_of(width, height)
        elif level == _WORD_LEVEL:
            box = corners(x, y, x + width, y + height)
            sheet.add(row.get("text"), box, (block, paragraph, line), (block, paragraph))
    return sheets
