"""Reads hOCR. The HTML parser knows no DTD, so it expands no entity that a file declares."""

import itertools
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr.sheet import Sheet, Sheets, outline, size_of
from raytune_vlm.tasks.document.page import Box
from raytune_vlm.tasks.document.records import Unrecognised

_KINDS = {
    "ocr_page": "page",
    "ocr_par": "paragraph",
    **dict.fromkeys(["ocr_line", "ocrx_line", "ocr_header", "ocr_footer", "ocr_caption", "ocr_textfloat"], "line"),
    **dict.fromkeys(["ocrx_word", "ocr_word"], "word"),
}
_VOID = ("br", "hr", "img", "meta", "link", "input", "wbr")
_UNCHOSEN = ("lstm_choices", "choice_", "timestep", "symbol_")  # the ids of Tesseract's other readings
_DEEPEST = 200


@dataclass
class _Open:
    tag: str
    kind: str | None
    box: Box | None
    number: int
    is_hidden: bool
    text: list[str] = field(default_factory=list)


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pages: list[tuple[int, Sheet]] = []
        self.open: list[_Open] = []
        self._numbers = itertools.count()

    def inside(self, *kinds: str) -> _Open | None:
        return next((one for one in reversed(self.open) if one.kind in kinds), None)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _VOID:
            return self.handle_data(" ")
        given = {name: value or "" for name, value in attrs}
        kind = next(filter(None, map(_KINDS.get, given.get("class", "").split())), None)
        if kind != "page" and not self.inside("page"):
            return None
        if len(self.open) > _DEEPEST:
            raise RecordError(f"its elements are nested over {_DEEPEST} deep")
        title = re.sub(r'"[^"]*"', "", given.get("title", ""))  # a file's name may hold anything
        found = re.search(r"\bbbox((?:\s+-?\d+(?:\.\d+)?){4})", title)
        box = outline(found[1].split()) if found else None
        if kind == "page":
            number = re.search(r"\bppageno\s+(\d{1,9})", title)
            self.pages.append((int(number[1]) + 1 if number else 1, Sheet(size_of(*box[4:6]) if box else None)))
        elif kind:
            self._flush()
        is_hidden = tag in ("del", "script", "style") or given.get("id", "").startswith(_UNCHOSEN)
        self.open.append(_Open(tag, kind, box, next(self._numbers), is_hidden))
        return None

    def handle_endtag(self, tag: str) -> None:
        while any(one.tag == tag for one in self.open):
            if self.open[-1].kind:
                self._flush()
            if self.open.pop().tag == tag:
                break

    def handle_data(self, data: str) -> None:
        if (holder := self.inside(*_KINDS.values())) and not any(one.is_hidden for one in self.open):
            holder.text.append(data.strip() if holder.kind == "word" else data)

    def _flush(self) -> None:
        """Adds the text that the innermost page, paragraph, line or word holds itself."""
        if not (holder := self.inside(*_KINDS.values())):
            return
        text, holder.text = " ".join("".join(holder.text).split()), []
        if text and (not holder.box or holder.kind == "page"):
            raise RecordError(f"the text {text!r:.40} is in no word or line with a bbox")
        if text and holder.box:
            line, paragraph, sheet = self.inside("line") or holder, self.inside("paragraph"), self.pages[-1][1]
            key = paragraph.number if paragraph and line.kind == "word" else -1 if line.kind == "word" else line.number
            add = sheet.add_line if " " in text else sheet.add
            add(text, holder.box, key, paragraph.number if paragraph else None)


def read(text: str) -> Sheets:
    (parser := _Parser()).feed(text)
    parser.close()
    if not parser.pages:
        raise Unrecognised("it is not hOCR: no element has the class ocr_page")
    if parser.open:
        raise RecordError("it ends inside a page, so it was cut short")
    numbered = dict(parser.pages)  # files that were joined number every page 0
    return numbered if len(numbered) == len(parser.pages) else {at: one for at, (_, one) in enumerate(parser.pages, 1)}
