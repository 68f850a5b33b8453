"""The formats whose source is a folder: Cream's files, its LMDB databases, and SROIE."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from raytune_vlm import storage
from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields
from raytune_vlm.data.harmless import declare_class
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.tasks.document import databases
from raytune_vlm.tasks.document.ocr import sroie
from raytune_vlm.tasks.document.page import Page, Question, clean, read_page, read_pairs
from raytune_vlm.tasks.document.records import Document, file_size, load_page, parse_file, stem_of
from raytune_vlm.tasks.document.settings import DocumentSource

_SROIE_KEYS = ("company", "date", "address", "total")


class _Files(NamedTuple):
    """One page's files, by the folder they are in."""

    stem: str
    uris: dict[str, str]

    def need(self, folder: str) -> str:
        if folder not in self.uris:
            raise RecordError(f"there is no file for '{self.stem}' in {folder}/")
        return self.uris[folder]


def _root(source: DocumentSource) -> str:
    if source.images or source.ocr or source.fields:
        raise UserError(f"{source.path}: the format '{source.format}' has its own layout: no images, ocr or fields")
    if source.dataset:
        raise UserError(f"{source.path}: the format '{source.format}' reads a folder; download the data set")
    return storage.join(source.path, source.split) if source.split else source.path


def paired_units(source: DocumentSource, *folders: tuple[str, ...]) -> Iterator[Unit]:
    """Pairs the files of sibling folders by stem. Each folder is given with its spellings; the first holds images."""
    root = _root(source)
    present = {name.lower(): name for name in storage.listing(root)} if storage.is_folder(root) else {}
    if not present.keys() & folders[0]:
        wanted = ", ".join(f"{names[0]}/" for names in folders)
        has = f"; it has {', '.join(list(present.values())[:8])}, and `split` chooses a subfolder" if present else ""
        raise UserError(f"{root} is not a '{source.format}' folder, which holds {wanted}{has}")
    pages: dict[str, Any] = {}
    for names in folders:
        for folder in [storage.join(root, present[name]) for name in names if name in present][:1]:
            for file in storage.listing(folder):
                if file.lower() in ("thumbs.db", "desktop.ini"):
                    continue
                page = pages.setdefault(stem := stem_of(file), _Files(stem, {}))
                if isinstance(page, _Files) and names[0] in page.uris:
                    pages[stem] = RecordError(f"two files in {names[0]}/ are named '{stem}'")
                elif isinstance(page, _Files):
                    page.uris[names[0]] = storage.join(folder, file)
    return tables.inline_units(root, enumerate((pages[stem] for stem in sorted(pages)), 1))


def _cream_document(name: str, fields: Fields, image: Any, images: ImageReader) -> Document:
    fields.metadata()
    declare_class(fields)
    picture = load_page(fields, image, images)
    return Document(name, picture, read_page(fields, picture), read_pairs(fields))


def read_cream(files: _Files, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    images.count(image := files.need("image"))  # so that its faults are not told as the other file's
    return parse_file(
        files.need("meta"), images, lambda text: _cream_document(files.stem, Fields(json.loads(text)), image, images)
    )


def lmdb_units(source: DocumentSource, labelled: bool) -> Iterator[Unit]:
    root = _root(source)
    return tables.inline_units(root, enumerate(range(databases.count(storage.join(root, "meta"))), 1))


def read_lmdb(number: int, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    meta, pictures = (storage.join(_root(source), name) for name in ("meta", "image"))
    for database in (meta, pictures):
        file_size(databases.data_file(database), images)
    fields = Fields(databases.unpickle(databases.fetch(meta, str(number))))
    return _cream_document(str(number), fields, databases.fetch(pictures, clean(fields.need("image_index"))), images)


def read_sroie(files: _Files, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    picture = images.load(files.need("img"))
    page = Page(picture.width, picture.height)
    if "box" in files.uris:
        parse_file(files.uris["box"], images, sroie.read).put_on(page)
    values = dict.fromkeys(_SROIE_KEYS)
    if "key" in files.uris or (labelled and source.tasks.keys() <= {"qa", "question"}):
        values = parse_file(files.need("key"), images, lambda text: Fields(json.loads(text)).all())
    questions = [
        Question(f"What is the {clean(key)}?", list(filter(None, [clean(values[key])])), f"{files.stem}/{key}")
        for key in sorted(values)
    ]
    return Document(files.stem, picture, page, questions)
