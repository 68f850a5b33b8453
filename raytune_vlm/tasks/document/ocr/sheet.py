"""One page as an OCR engine describes it, and its placing on the image."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.page import Box, Item, Page, clean, corners


def outline(value: Any) -> Box:
    """From a polygon's numbers, pairs or `{x, y}` points. One of other than four corners gives its upright box."""
    points = [[one[key] for key in sorted(one)] if isinstance(one, dict) else one for one in value]
    numbers = [float(n) for one in points for n in (one if isinstance(one, list | tuple) else [one])]
    if isinstance(value, str) or len(numbers) < 4 or len(numbers) % 2 or not all(map(math.isfinite, numbers)):
        raise RecordError(f"a box must be its corners, not {value!r:.60}")
    xs, ys = numbers[::2], numbers[1::2]
    return numbers if len(numbers) == 8 else corners(min(xs), min(ys), max(xs), max(ys))


@dataclass
class Sheet:
    size: tuple[float, float] | None = None  # in the units of its boxes; None where they are the image's pixels
    in_shares: bool = False  # of the page's sides, whatever its shape
    words: list[Item] = field(default_factory=list)
    lines: dict[Hashable, list[int]] = field(default_factory=dict)
    paragraphs: dict[Hashable, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, text: Any, box: Box, line: Hashable, paragraph: Hashable = None) -> None:
        """`line` and `paragraph` are any keys that their words share."""
        if word := clean(text):
            for groups, key in ((self.lines, line), (self.paragraphs, paragraph)):
                if key is not None:
                    groups.setdefault(key, []).append(len(self.words))
            self.words.append(Item(word, box))

    def add_line(self, text: Any, box: Box, line: Hashable, paragraph: Hashable = None) -> None:
        """Each word gets the share of the box that its characters take up."""
        (x1, y1, x2, y2, x3, y3, x4, y4), said = box, clean(text)
        for word in re.finditer(r"\S+", said):
            start, stop = word.start() / len(said), word.end() / len(said)
            top = [n for at in (start, stop) for n in (x1 + (x2 - x1) * at, y1 + (y2 - y1) * at)]
            bottom = [n for at in (stop, start) for n in (x4 + (x3 - x4) * at, y4 + (y3 - y4) * at)]
            self.add(word[0], [round(n, 6 if self.in_shares else 2) for n in top + bottom], line, paragraph)

    def put_on(self, page: Page) -> None:
        """Boxes are scaled to the image, since OCR is often run on an enlarged copy."""
        width, height = (1, 1) if self.in_shares else self.size or (page.width, page.height)
        scales = page.width / width, page.height / height
        if not self.in_shares and not 0.95 < scales[0] / scales[1] < 1.05:
            raise RecordError(
                f"its page is {width:g}x{height:g}, and the upright image {page.width}x{page.height}; "
                "run the OCR on the image as a viewer shows it"
            )
        page.words = [Item(text, [n * scales[at % 2] for at, n in enumerate(box)]) for text, box in self.words]
        page.lines, page.paragraphs = list(self.lines.values()), list(self.paragraphs.values())


Sheets = dict[int, Sheet]  # by the page's number, from 1


def size_of(width: Any, height: Any) -> tuple[float, float] | None:
    size = float(width or 0), float(height or 0)
    return size if all(0 < side < math.inf for side in size) else None
