"""What `predict --input` reads: records in a source's format, or images and PDFs that are all asked one prompt."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError

from raytune_vlm import storage
from raytune_vlm.data import compression, listing, tables
from raytune_vlm.data.changes import WatchedImages
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.settings import Source
from raytune_vlm.data.shards import Row
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import NO_RESULT, PATH, apply_overrides, explain, fingerprint
from raytune_vlm.storage.uris import split
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.tasks.reading import OF_ANY_FORMAT, record_rows

# A training source's settings that choose or weigh its own records.
_OF_ITS_RECORDS = {"dataset", "config", "revision", "split", "table", "scheme", "name", "repeat", "weight"}
_OF_ITS_RECORDS |= {"each_answer", "turns", "feedback"}
_PAGED = (".pdf", ".tif", ".tiff")


class Entry(NamedTuple):
    file: str
    position: int
    record: Any  # a RecordError stands for one that could not be read


@dataclass(frozen=True)
class Records:
    """A source, read without needing its answers."""

    task: Task
    source: Source

    def settings(self) -> dict[str, Any]:
        """Those that decide the predictions."""
        chosen = self.source.model_dump(exclude_defaults=True)
        return {key: value for key, value in self.source.for_shards().items() if key in chosen}

    def key(self) -> str:
        return self.task.reader_key(self.source)

    def units(self) -> Iterator[Unit]:
        return self.task.units(self.source, False)

    def image_reader(self, unit: Unit) -> ImageReader:
        return WatchedImages(self.source.images or storage.parent(unit.file))

    def entries(self, unit: Unit) -> Iterator[Entry]:
        return (Entry(unit.file, *pair) for pair in unit.read())

    def rows(self, entry: Entry, images: ImageReader) -> Sequence[Row]:
        return record_rows(self.task, self.source, *entry, images, labelled=False)

    def columns(self, entry: Entry) -> dict[str, Any]:
        return self.task.columns(entry.record)


@dataclass(frozen=True)
class Pictures(Records):
    """Every image and PDF at the source's path. A record is a file, or a page, named from the source's `images`."""

    prompt: str
    like: Source | None  # the training source, whose wording the prompt follows
    each_page: bool
    own_files: tuple[str, str]  # the output and its job's folder, which may lie among the images

    def settings(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "each_page": self.each_page}

    def key(self) -> str:
        like = self.like
        return fingerprint(like and like.model_dump(exclude=like.declared(NO_RESULT, PATH), exclude_defaults=True))

    def units(self) -> Iterator[Unit]:
        path, (output, job) = self.source.path, self.own_files
        files = {f: name for f, name in listing.files_at(path).items() if f not in (output, job) and not below(f, job)}
        if not (shown := {file: files[file] or _from_root(file, path) for file in files if is_picture(file)}):
            raise UserError(f"--prompt is asked of images and PDFs, and there is none at {path}")
        for unit in tables.inline_units(path, enumerate(shown.items(), 1)):
            # A file's pages are records, so one that gained a page would move all those after it.
            stamps = storage.stamps([file for _, (file, _) in unit.rows or () if file.lower().endswith(_PAGED)])
            yield Unit(path, unit.first, fingerprint(unit.digest, stamps), rows=unit.rows, count=unit.count)
        others, folders = defaultdict(list), set(map(storage.parent, files))  # a glob matches folders too
        for file in (file for file in files if file not in shown and file not in folders):
            others[compression.suffix(file)].append(file)
        for first, *more in others.values():
            alike = f" (and {len(more):,} more with that extension)" * bool(more)
            yield tables.notice(first, f"skipped, because its extension is not that of an image or a PDF{alike}")

    def entries(self, unit: Unit) -> Iterator[Entry]:
        images = self.image_reader(unit)
        for position, record in unit.read():
            if isinstance(record, RecordError):
                yield Entry(unit.file, position, record)
                continue
            file, name = record
            try:
                paged = (self.each_page or self.task.one_image) and compression.suffix(file) in _PAGED
                pages: Sequence[int | None] = range(1, images.count(file) + 1) if paged else [None]
                yield from (Entry(file, position, (name, page)) for page in pages)
            except RecordError as error:
                yield Entry(file, position, error)

    def rows(self, entry: Entry, images: ImageReader) -> Sequence[Row]:
        if isinstance(entry.record, RecordError):
            raise entry.record
        name, page = entry.record
        picked = f"#page={page}" * bool(page)
        try:
            question = self.task.question(self.prompt, [entry.file + picked], self.like)
        except UserError as error:
            raise RecordError(str(error)) from None
        if question is None:
            raise UserError(f"the task '{self.task.name}' takes no prompts; give it a file of records")
        source = self.task.Source(path=self.source.path, format=question[1], images=images.folder)
        rows = self.task.read(question[0], source, images, False)
        for at, row in enumerate(rows, 1):
            row.id = name + picked + f"#{at}" * (len(rows) > 1)
        return rows

    def columns(self, entry: Entry) -> dict[str, Any]:
        return {"page": page} if (page := entry.record[1]) else {}


def below(file: str, folder: str) -> str:
    """Its path inside the folder; empty if it is not in there."""
    path, start = split(file)[0], split(folder)[0] + "/"
    return path[len(start) :] if path.startswith(start) else ""


def is_picture(file: str) -> bool:
    return listing.is_image(file) or compression.suffix(file) == ".pdf"


def _from_root(file: str, pattern: str) -> str:
    """Its path from the last folder that a glob spells out."""
    file, pattern = (split(one)[0] for one in (file, pattern))
    return file[os.path.commonprefix([file, pattern]).rfind("/") + 1 :]


def pictures(
    task: Task, like: Source | None, path: str, prompt: str, each_page: bool, own: tuple[str, str]
) -> Pictures:
    source = Source(path=path, format="", images=path if storage.is_folder(path) else storage.parent(path))
    return Pictures(task, source, prompt, like, each_page, own)


def records(task: Task, like: Source | None, path: str, format: str | None, overrides: Sequence[str]) -> Records:
    """Read as the training source `like` is, unless `format` is another. `overrides` change keys below `input`."""
    if like and format in (None, like.format):
        values = like.model_dump(exclude=_OF_ITS_RECORDS, exclude_defaults=True)
        values |= {key: _beside(values[key], like.path, path) for key in like.declared(PATH) if values.get(key)}
    else:
        values = like.model_dump(include=OF_ANY_FORMAT) if like else {}
    tree = {"input": values | {"path": path} | ({"format": format} if format else {})}
    apply_overrides(tree, overrides)
    if not tree["input"].get("format"):
        raise UserError("the recipe has no training data whose format the input could be in; give --format")
    try:
        return Records(task, task.Source.model_validate(tree["input"]))
    except ValidationError as error:
        raise UserError(f"input: {explain(error)}".replace("input: recipe:", "input:")) from None


def _beside(folder: str, trained: str, path: str) -> str | None:
    """The folder that lies by the input as `folder` does by the training data, if there is one."""
    old, new = (one if storage.is_folder(one) else storage.parent(one) for one in (trained, path))
    if old == new:
        return folder
    inside = below(folder, old)
    return found if inside and storage.is_folder(found := storage.join(new, inside)) else None
