"""Splits the lines of an OCR file that is a table."""

import csv
import re

from raytune_vlm.errors import RecordError

SEPARATORS = "\t,;|"
QUOTED = r'"([^"]|"")*"'


def filled_lines(text: str) -> list[tuple[int, str]]:
    """Those that hold something, with their numbers."""
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    return [(number, line) for number, line in numbered if line.strip(f'{SEPARATORS} "')]


def cells_of(line: str, separator: str, quoted: bool) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if quoted else line.split(separator)
    except csv.Error as error:
        raise RecordError(f"a line cannot be split into cells: {error}") from None
