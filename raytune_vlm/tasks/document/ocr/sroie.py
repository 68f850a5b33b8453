"""Reads SROIE's box files."""

import re

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr.delimited import QUOTED, SEPARATORS, cells_of, filled_lines
from raytune_vlm.tasks.document.ocr.sheet import Sheet
from raytune_vlm.tasks.document.page import clean

_COORDINATE = r' *"?(-?\d{1,9}(?:\.\d+)?)"? *'
_BOX_ROW = re.compile(rf"{_COORDINATE}([{SEPARATORS}])" + rf"{_COORDINATE}\2" * 7 + "(.*)")


def _boxes(text: str) -> list[tuple[list[float], str]]:
    """Each row's coordinates and text. SROIE leaves the commas in a text unquoted, so it may span several cells."""
    rows = filled_lines(text)
    # A title or a header has few numbers; a damaged first row has many, and must not pass for one.
    top = next((at for at, (_, row) in enumerate(rows[:20]) if len(re.findall(r"\b\d+\b", row)) > 5), 0)
    found = []
    for number, row in rows[top:]:
        if not (match := _BOX_ROW.fullmatch(row)):
            raise RecordError(f"line {number} is not eight coordinates and a text: {row!r:.60}")
        first, separator, *rest, said = match.groups()
        quoted = bool(re.fullmatch(rf"{QUOTED}(\{separator}{QUOTED})*", said := clean(said)))
        found.append(([float(n) for n in (first, *rest)], cells_of(said, separator, quoted)))
    if len(found) > 3 and all(cells[1:] for _, cells in found) and not all(cells[-1] for _, cells in found):
        raise RecordError("its rows end in empty cells, as a spreadsheet saves them; put each text in the ninth alone")
    return [(box, ",".join(cells).strip()) for box, cells in found]


def read(text: str) -> Sheet:
    """A row is a line of print."""
    sheet = Sheet()
    for at, (box, said) in enumerate(_boxes(text)):
        sheet.add_line(said, box, at)
    return sheet
