"""Picks bits of a screen's text for a model to find.

A site's elements are mostly the same few menu items, which a model learns by heart. Its text is new on every screen.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.gui.live.browser import Word
from raytune_vlm.tasks.gui.live.collected import LONGEST_NAME, rounded

_MOST_WORDS, _FEWEST_LETTERS = 2, 5


def _runs(node: Sequence[Word]) -> Iterator[tuple[str, list[float]]]:
    """Neighbouring whole words on one line, with the box around them. No word is in two."""
    at = 0
    while at < len(node):
        first, boxes = node[at].box, []
        for word in node[at : at + _MOST_WORDS]:
            if not (first and word.box and abs(word.box[1] - first[1]) < (first[3] - first[1]) / 2):
                break
            boxes.append(word.box)
        if boxes:
            left, top, right, bottom = zip(*boxes, strict=True)
            text = " ".join(word.text for word in node[at : at + len(boxes)])
            yield text, [min(left), min(top), max(right), max(bottom)]
        at += len(boxes) or 1


def phrases_of(nodes: Sequence[Sequence[Word]], names: Sequence[str], most: int) -> list[dict[str, Any]]:
    """As elements, spread over the screen. Each occurs only once on it, and is not among the elements' `names`."""
    screen = " ".join(word.text for node in nodes for word in node).casefold()
    taken = {name.casefold() for name in names}
    found = [
        {"instruction": text, "bbox": rounded(box)}
        for node in nodes
        for text, box in _runs(node)
        if sum(map(str.isalnum, text)) >= _FEWEST_LETTERS and len(text) <= LONGEST_NAME
        if screen.count(text.casefold()) == 1 and text.casefold() not in taken
    ]
    return sorted(found, key=fingerprint)[:most]
