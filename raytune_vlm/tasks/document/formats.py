"""The document formats. Each cuts a source into units, and reads a record into a page and its questions."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytune_vlm import storage
from raytune_vlm.data import tables
from raytune_vlm.data.images import MAX_BYTES, ImageReader, Picture
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import plug_in, suggest
from raytune_vlm.tasks.chat.conversation import Fields
from raytune_vlm.tasks.document import databases, ocr
from raytune_vlm.tasks.document.page import Page, Question, clean, listed, read_page, read_pairs
from raytune_vlm.tasks.document.settings import DocumentSource

_SROIE_KEYS = ("company", "date", "address", "total")
_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_DOCVQA = {
    "question": ("question",),
    "answers": ("answers", "answer"),
    "image": ("image", "image_local_name", "image_path", "image_name"),
    "id": ("id", "questionid", "question_id"),
    "ocr": ("ocr",),
}


class Document(NamedTuple):
    name: str
    picture: Picture
    page: Page
    questions: list[Question]


@dataclass(frozen=True)
class Format:
    units: Callable[[DocumentSource, bool], Iterator[Unit]]
    read: Callable[[Any, DocumentSource, ImageReader, bool], Document]


class _Files(NamedTuple):
    """One page's files, by the folder they are in."""

    stem: str
    uris: dict[str, str]

    def need(self, folder: str) -> str:
        if folder not in self.uris:
            raise RecordError(f"there is no file for '{self.stem}' in {folder}/")
        return self.uris[folder]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _root(source: DocumentSource) -> str:
    if source.images or source.ocr or source.fields:
        raise UserError(f"{source.path}: the format '{source.format}' has its own layout: no images, ocr or fields")
    return storage.join(source.path, source.split) if source.split else source.path


def _paired(source: DocumentSource, *folders: tuple[str, ...]) -> Iterator[Unit]:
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
                page = pages.setdefault(stem := _stem(file), _Files(stem, {}))
                if isinstance(page, _Files) and names[0] in page.uris:
                    pages[stem] = RecordError(f"two files in {names[0]}/ are named '{stem}'")
                elif isinstance(page, _Files):
                    page.uris[names[0]] = storage.join(folder, file)
    return tables.inline_units(root, enumerate((pages[stem] for stem in sorted(pages)), 1))


def _size(uri: str, images: ImageReader) -> int | None:
    """None where there is no such file. Either way the unit is read again once the file changes."""
    images.seen[uri] = storage.stamps([uri])[0]
    return images.seen[uri][0]


def _parse(uri: str, images: ImageReader, parser: Callable[[str], Any]) -> Any:
    try:
        if (size := _size(uri, images)) is None:
            raise RecordError("there is no such file")
        if size > MAX_BYTES:
            raise RecordError("the file is over the limit of 64 MiB")
        return parser(storage.read(uri).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RecordError(f"{storage.name(uri)} is not UTF-8 text; save it as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise RecordError(f"{storage.name(uri)} is not valid JSON: {error}") from None
    except RecordError as error:
        raise RecordError(f"{storage.name(uri)}: {error}") from None


def _cream_document(name: str, fields: Fields, picture: Picture) -> Document:
    return Document(name, picture, read_page(fields, picture), read_pairs(fields))


def _read_cream(files: _Files, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    picture = images.load(files.need("image"))
    return _parse(
        files.need("meta"), images, lambda text: _cream_document(files.stem, Fields(json.loads(text)), picture)
    )


def _lmdb_units(source: DocumentSource, labelled: bool) -> Iterator[Unit]:
    root = _root(source)
    return tables.inline_units(root, enumerate(range(databases.count(storage.join(root, "meta"))), 1))


def _read_lmdb(number: int, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    meta, pictures = (storage.join(_root(source), name) for name in ("meta", "image"))
    for database in (meta, pictures):
        _size(databases.data_file(database), images)
    fields = Fields(databases.unpickle(databases.fetch(meta, str(number))))
    return _cream_document(
        str(number), fields, images.load(databases.fetch(pictures, clean(fields.need("image_index"))))
    )


def _read_sroie(files: _Files, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    picture = images.load(files.need("img"))
    page = Page(picture.width, picture.height)
    if "box" in files.uris:
        _parse(files.uris["box"], images, lambda text: ocr.add_sroie(page, text))
    values = dict.fromkeys(_SROIE_KEYS)
    if "key" in files.uris or (labelled and source.tasks.keys() <= {"qa", "question"}):
        values = _parse(files.need("key"), images, lambda text: Fields(json.loads(text)).values)
    questions = [
        Question(f"What is the {clean(key)}?", list(filter(None, [clean(values[key])])), f"{files.stem}/{key}")
        for key in sorted(values)
    ]
    return Document(files.stem, picture, page, questions)


def _table_units(source: DocumentSource, needed: list[str]) -> Iterator[Unit]:
    if source.ocr and not storage.is_folder(source.ocr):
        raise UserError(f"ocr: there is no folder {source.ocr}")
    columns = [[source.fields[name]] if name in source.fields else _DOCVQA[name] for name in needed]
    return (unit for file in tables.find_files(source.path) for unit in tables.units(file, columns))


def _docvqa_units(source: DocumentSource, labelled: bool) -> Iterator[Unit]:
    for name in source.fields.keys() - _DOCVQA.keys():
        raise UserError(f"fields: the format 'docvqa' has no '{name}'; {suggest(name, _DOCVQA)}")
    return _table_units(source, ["question", "image", *["answers"] * labelled])


def ocr_files(image: str) -> list[str]:
    """The names that the OCR of `a.png` may have: `a.png.tsv` and `a.tsv`, and then the same with `.TSV`."""
    name = storage.name(image)
    return [
        storage.join(storage.parent(image), f"{base}.{end}") for end in ("tsv", "TSV") for base in (name, _stem(name))
    ]


def _inside(folder: str, path: str) -> str:
    path = path.strip().replace("\\", "/").removeprefix("./")
    return path if path.startswith("/") or "://" in path else storage.join(folder, path)


def _find_ocr(fields: Fields, source: DocumentSource, images: ImageReader) -> str | None:
    """The TSV file that a record names, or else the one at its image's path. Only a source's `ocr` must have one."""
    if (named := clean(fields.get("ocr"))).lower().endswith(".tsv"):
        if "\0" in named or "://" in named:
            raise RecordError("its OCR file must be a path from the source's `ocr` folder")
        return _inside(source.ocr or images.folder, named)
    image = fields.get(*_DOCVQA["image"])
    image = image.get("path") if isinstance(image, dict) else image
    wanted = []
    if isinstance(image, str) and not image.startswith("data:"):
        relative = image.removeprefix(f"{images.folder}/")
        wanted = ocr_files(_inside(source.ocr or images.folder, relative))
    found = next((uri for uri in wanted if _size(uri, images) is not None), None)
    if source.ocr and not found:
        raise RecordError(f"there is no OCR file {wanted[1]}" if wanted else "its image has no path to find OCR by")
    return found


def _table_page(fields: Fields, source: DocumentSource, images: ImageReader) -> tuple[Picture, Page]:
    picture = images.load(fields.need(*_DOCVQA["image"]))
    if not any(isinstance(word, dict) for word in listed(fields.get("words"))):
        fields.values["words"] = None  # some exports have the texts alone under this name
    page = read_page(fields, picture)
    if not page.words and (file := _find_ocr(fields, source, images)):
        _parse(file, images, lambda text: ocr.add_tesseract(page, text))
    return picture, page


def _answers(value: Any) -> list[Any]:
    """A table's cell may hold a list as Python or NumPy prints it: `['a', 'b']` or `['a' 'b']`."""
    found = listed(value)
    if found == [value] and isinstance(value, str) and re.fullmatch(rf"\[\s*((?:{_LITERAL})[\s,]*)+\]", clean(value)):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(text) for text in re.findall(_LITERAL, value)]
    return found


def _read_docvqa(record: Any, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
    fields = Fields(record, source.fields, labelled)
    text, name = clean(fields.text("question")), clean(fields.get(*_DOCVQA["id"]))
    fields.answer(*_DOCVQA["answers"])
    answers = list(dict.fromkeys(filter(None, map(clean, _answers(fields.get(*_DOCVQA["answers"]))))))
    official = "id" not in source.fields and clean(fields.get(*_DOCVQA["id"][1:]))
    question = Question(text, answers, official or name or None)
    return Document(name, *_table_page(fields, source, images), [question])


FORMATS = {
    "cream": Format(lambda source, _: _paired(source, ("image", "images"), ("meta",)), _read_cream),
    "cream_lmdb": Format(_lmdb_units, _read_lmdb),
    "sroie": Format(lambda source, _: _paired(source, ("img", "images"), ("box",), ("key", "entities")), _read_sroie),
    "docvqa": Format(_docvqa_units, _read_docvqa),
}


def find_format(name: str) -> Format:
    """A user's format is a function from a record to a Cream record that also has an `image`."""
    if isinstance(found := plug_in(name, FORMATS, "format"), Format):
        return found

    def read(record: Any, source: DocumentSource, images: ImageReader, labelled: bool) -> Document:
        fields = Fields(found(Fields(record, source.fields, labelled)))
        return Document(clean(fields.get("id")), *_table_page(fields, source, images), read_pairs(fields))

    return Format(lambda source, _: _table_units(source, []), read)
