"""Finds a record's OCR, and the right page in it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.images import ImageReader, is_embedded, split_page
from raytune_vlm.data.unread import is_blank
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.document.ocr import engines
from raytune_vlm.tasks.document.ocr.sheet import Sheet, Sheets
from raytune_vlm.tasks.document.page import Page
from raytune_vlm.tasks.document.records import Unrecognised, file_size, parse_file, stem_of

_FILE = re.compile(r"[^\n<{\[][^\n]{0,1000}\.(tsv|csv|hocr|x?html?|xml|jsonl?|txt)", re.IGNORECASE)
_UNCLAIMED = (".json", ".html")  # beside an image, such a file may well be something else


def ocr_files(image: str, page: int | None = None) -> list[str]:
    """The names that an image's OCR may have, in the order in which they are tried. The second is `a.tsv`."""
    stem = stem_of(name := storage.name(image))
    names = [f"{base}.{end}" for end in ("tsv", "TSV", "hocr") for base in (name, stem)]
    names += [f"{name}.ocr.json", f"{stem}_res.json", *([f"{stem}_{page - 1}_res.json"] if page else [])]
    return [
        storage.join(storage.parent(image), one) for one in (*names, f"{name}.json", f"{stem}.json", f"{stem}.html")
    ]


def _inside(folder: str, path: str) -> str:
    path = path.strip().replace("\\", "/").removeprefix("./")
    return path if path.startswith("/") or "://" in path else storage.join(folder, path)


@dataclass
class Finder:
    """Puts one record's OCR on its page. Each method says whether there was any."""

    page: Page
    image: Any  # as the record names it
    number: Callable[[], int | None]  # of the page, if the record gives it
    images: ImageReader
    folder: str | None  # the source's `ocr`
    notes: list[str] = field(default_factory=list)
    found: bool = False

    @property
    def path(self) -> str:
        file = split_page(self.image.get("path") if isinstance(self.image, dict) else self.image)[0]
        return file.removeprefix(f"{self.images.folder}/") if isinstance(file, str) and not is_embedded(file) else ""

    def named(self, value: Any) -> bool:
        if not isinstance(value, str) or not _FILE.fullmatch(value := value.strip()):
            return False
        if "\0" in value or "://" in value:
            raise RecordError("its OCR file must be a path from the source's `ocr` folder")
        whole = [storage.name(uri) for uri in ocr_files(_inside(self.images.folder, self.path))]
        uri = _inside(self.folder or self.images.folder, value)
        self._read(uri, may_be_own=storage.name(uri) not in whole)
        return True

    def embedded(self, value: Any) -> bool:
        """An engine's result in the record itself."""
        with suppress(Unrecognised):
            if isinstance(value, str | list | dict) and not is_blank(value):
                sheets = engines.from_text(value, self.path) if isinstance(value, str) else engines.from_json(value)
                self._put(sheets, may_be_own=True)
                return True
        return False

    def by_image(self) -> bool:
        for uri in self.wanted():
            if (self.images.seen[uri][0] if uri in self.images.seen else file_size(uri, self.images)) is not None:
                try:
                    self._read(uri, may_be_own=False)
                    return True
                except Unrecognised:
                    if self.folder or not uri.endswith(_UNCLAIMED):
                        raise
                    self.notes.append(f"have a .{uri.rpartition('.')[2]} file beside the image that is not known OCR")
        return False

    def wanted(self) -> list[str]:
        if not (path := self.path):
            return []
        if self.folder and path.startswith("documents/") and not storage.is_folder(_inside(self.folder, "documents")):
            path = path.removeprefix("documents/")  # as DocVQA is published
        page = self.number() if self.images.count(self.image) > 1 else 1 if path.lower().endswith(".pdf") else None
        return ocr_files(_inside(self.folder or self.images.folder, path), page)

    def _read(self, uri: str, may_be_own: bool) -> None:
        parse_file(uri, self.images, lambda text: self._put(engines.from_text(text, self.path), may_be_own))

    def _put(self, sheets: Sheets, may_be_own: bool) -> None:
        self.found = True
        if sheets:
            (sheet := self._sheet(sheets, may_be_own)).put_on(self.page)
            self.notes += sheet.notes

    def _sheet(self, sheets: Sheets, may_be_own: bool) -> Sheet:
        """OCR that was run on one page of a file calls it page 1. It `may_be_own` unless it is named as the file's."""
        count = self.images.count(self.image)
        if len(sheets) == 1 and (count == 1 or (may_be_own and 1 in sheets)):
            return next(iter(sheets.values()))
        if (number := self.number()) is None:
            raise RecordError(f"it holds {len(sheets)} pages; give the record a `page`, counted from 1")
        if 1 < count < max(sheets):
            raise RecordError(f"it has a page {max(sheets)}, and the image only {count} pages")
        if number not in sheets:
            raise RecordError(f"it has no page {number}, only {', '.join(map(str, sheets))}"[:200])
        return sheets[number]
