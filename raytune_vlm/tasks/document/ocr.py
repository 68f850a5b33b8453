"""Reads OCR files into a page: Tesseract's TSV, and SROIE's boxes."""

import csv
import re

from raytune_vlm.data.tables import field_name
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.page import Item, Page, clean, corners

_NUMBERS = ("level", "page_num", "block_num", "par_num", "line_num", "left", "top", "width", "height")
_PAGE_LEVEL, _WORD_LEVEL = 1, 5
_SEPARATORS = "\t,;|"
_WHOLE = re.compile(r" *-?\d{1,9}(\.0)? *")
_COORDINATE = r' *"?(-?\d{1,9}(?:\.\d+)?)"? *'
_QUOTED = r'"([^"]|"")*"'
_BOX_ROW = re.compile(rf"{_COORDINATE}([{_SEPARATORS}])" + rf"{_COORDINATE}\2" * 7 + "(.*)")


def _lines(text: str) -> list[tuple[int, str]]:
    """Those that hold something, with their numbers."""
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    return [(number, line) for number, line in numbered if line.strip(f'{_SEPARATORS} "')]


def _cells(line: str, separator: str, quoted: bool) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if quoted else line.split(separator)
    except csv.Error as error:
        raise RecordError(f"a line cannot be split into cells: {error}") from None


def _table(text: str) -> list[tuple[int, dict[str, str]]]:
    if not (lines := _lines(text)):
        return []
    for at, (_, line) in enumerate(lines[:20]):
        for separator in _SEPARATORS:
            header = [field_name(cell) for cell in _cells(line, separator, quoted=True)]
            if {*_NUMBERS, "text"} <= set(header):
                quoted = separator != "\t" or '"' in line  # Tesseract quotes nothing, so there a quote is text
                rows = [(number, _cells(row, separator, quoted)) for number, row in lines[at + 1 :]]
                if long := [number for number, cells in rows if "".join(cells[len(header) :]).strip()]:
                    raise RecordError(f"line {long[0]} has more cells than the header")
                return [(number, dict(zip(header, cells, strict=False))) for number, cells in rows]
    raise RecordError(f"it is not Tesseract's TSV: no header has the columns {', '.join(_NUMBERS)} and text")


def add_tesseract(page: Page, text: str) -> None:
    """Boxes are scaled to the image, since OCR is often run on an enlarged copy."""
    lines: dict[tuple[float, ...], list[int]] = {}
    paragraphs: dict[tuple[float, ...], list[int]] = {}
    found: list[tuple[str, list[float]]] = []
    pages = set()
    across = down = 1.0
    for number, row in _table(text):
        for name in _NUMBERS:
            if not _WHOLE.fullmatch(row.get(name, "")):
                raise RecordError(f"line {number}: `{name}` must be a whole number, not {row.get(name, '')!r:.20}")
        level, sheet, block, paragraph, line, *box = (float(row[name]) for name in _NUMBERS)
        pages.add(sheet)
        if level == _PAGE_LEVEL and min(box[2:]) > 0:
            across, down = page.width / box[2], page.height / box[3]
            if not 0.95 < across / down < 1.05:
                raise RecordError(
                    f"its page is {box[2]:g}x{box[3]:g}, and the upright image {page.width}x{page.height}; "
                    "run the OCR on the image as a viewer shows it"
                )
        elif level == _WORD_LEVEL and (word := clean(row.get("text"))):
            lines.setdefault((block, paragraph, line), []).append(len(found))
            paragraphs.setdefault((block, paragraph), []).append(len(found))
            found.append((word, box))
    if len(pages) > 1:
        raise RecordError(f"it holds {len(pages)} pages; give each page an image and a file of its own")
    page.words = [
        Item(word, corners(x * across, y * down, (x + width) * across, (y + height) * down))
        for word, (x, y, width, height) in found
    ]
    page.lines, page.paragraphs = list(lines.values()), list(paragraphs.values())


def _boxes(text: str) -> list[tuple[list[float], str]]:
    """Each row's coordinates and text. SROIE leaves the commas in a text unquoted, so it may span several cells."""
    rows = _lines(text)
    # A title or a header has few numbers; a damaged first row has many, and must not pass for one.
    top = next((at for at, (_, row) in enumerate(rows[:20]) if len(re.findall(r"\b\d+\b", row)) > 5), 0)
    found = []
    for number, row in rows[top:]:
        if not (match := _BOX_ROW.fullmatch(row)):
            raise RecordError(f"line {number} is not eight coordinates and a text: {row!r:.60}")
        first, separator, *rest, said = match.groups()
        quoted = bool(re.fullmatch(rf"{_QUOTED}(\{separator}{_QUOTED})*", said := clean(said)))
        found.append(([float(n) for n in (first, *rest)], _cells(said, separator, quoted)))
    if len(found) > 3 and all(cells[1:] for _, cells in found) and not all(cells[-1] for _, cells in found):
        raise RecordError("its rows end in empty cells, as a spreadsheet saves them; put each text in the ninth alone")
    return [(box, ",".join(cells).strip()) for box, cells in found]


def add_sroie(page: Page, text: str) -> None:
    """A row is a line of print. Each of its words gets the share of the box that its characters take up."""
    for (x1, y1, x2, y2, x3, y3, x4, y4), said in _boxes(text):
        before = len(page.words)
        for word in re.finditer(r"\S+", said):
            start, stop = word.start() / len(said), word.end() / len(said)
            top = [n for at in (start, stop) for n in (x1 + (x2 - x1) * at, y1 + (y2 - y1) * at)]
            bottom = [n for at in (stop, start) for n in (x4 + (x3 - x4) * at, y4 + (y3 - y4) * at)]
            page.words.append(Item(word[0], [round(n, 2) for n in top + bottom]))
        if said:
            page.lines.append(list(range(before, len(page.words))))
