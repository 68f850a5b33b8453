"""Turns prompts and records into samples, through the reader that training data goes through."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raytune_vlm import storage
from raytune_vlm.data.batches import Sample
from raytune_vlm.data.images import EmbeddedOnly, ImageReader, is_embedded
from raytune_vlm.data.settings import Source
from raytune_vlm.data.shards import Row, SampleSet, read_rows, write_shard
from raytune_vlm.data.unread import accounting, is_ignored
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.tasks.reading import OF_ANY_FORMAT, accounts_for_fields


@dataclass(frozen=True)
class Prompt:
    """One question, worded as the training data's were. An image is a path, a URI or a data URL."""

    text: str
    images: Sequence[str | os.PathLike[str]] = ()
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)  # a GUI agent's `history`, or a page's `ocr`


Input = Prompt | Mapping[str, Any]


class Item(NamedTuple):
    input: int  # which of the inputs it came from
    key: str  # seeds its draws: its record's id, or without one its content
    sample: Sample
    shortened: bool = False  # to fit the recipe's length limit


def _located(image: str | os.PathLike[str]) -> str:
    return text if "://" in (text := str(image)) or is_embedded(text) else os.path.abspath(os.path.expanduser(text))


class InputReader:
    """`like` is a source of the training data. `folder` is scratch space, which the samples refer into.

    Without `files`, an input that names a file is refused.
    """

    def __init__(self, task: Task, like: Source | None, format: str | None, folder: str, files: bool = True) -> None:
        self.task, self.like, self.format, self.folder = task, like, format, folder
        self._reader = ImageReader if files else EmbeddedOnly
        self._images: dict[str, ImageReader] = {}

    def _source(self, given: Input, file: str) -> tuple[Mapping[str, Any], Source]:
        task, like = self.task, self.like
        if isinstance(given, Prompt):
            paths = list(map(_located, given.images))
            for name in (name for name in given.fields if name not in task.question_fields):
                raise UserError(f"a prompt for the task '{task.name}' has no `{name}`")
            if (question := task.question(given.text, paths, like, **given.fields)) is None:
                raise UserError(f"the task '{task.name}' takes no prompts; give it records, or predict for a split")
            images = next((storage.parent(path) for path in paths if not is_embedded(path)), None)
            return question[0], task.Source(path=file, format=question[1], images=images, **self._shaping())
        if self.format:
            return given, task.Source(path=file, format=self.format, **self._shaping())
        if like is None:
            raise UserError("the recipe has no training data whose format a record could be in; name the format")
        return given, like.model_copy(update={"path": file, "dataset": None, "split": None})

    def _shaping(self) -> dict[str, Any]:
        return self.like.model_dump(include=OF_ANY_FORMAT) if self.like else {}

    def _rows(self, given: Input, file: str) -> list[Row]:
        record, source = self._source(given, file)
        try:
            storage.write_json(file, record)
        except TypeError as error:
            raise RecordError(f"a record holds only JSON values: {error}") from None
        folder = source.images or os.getcwd()
        images, rows = self._images.setdefault(folder, self._reader(folder)), list[Row]()
        for _, read in (pair for unit in self.task.units(source, False) for pair in unit.read()):
            if isinstance(read, RecordError):
                raise read
            with accounting() as ledger:
                rows += self.task.read(read, source, images, False)
            for left in ledger.unread(read, False) if accounts_for_fields(self.task, source) else ():
                if left.matters and not is_ignored(left.name, source.ignore):
                    raise RecordError(f"its `{left.name}` is not read, and may change what it means")
        if not rows:
            raise RecordError("it asks nothing")
        return rows

    def __call__(self, inputs: Sequence[Input]) -> list[Item]:
        """Raises UserError for the first input that cannot be used."""
        rows, about = [], []
        for at, given in enumerate(inputs):
            try:
                own = self._rows(given, f"{self.folder}/input-{at + 1}.json")
            except RecordError as error:
                what = "the prompt" if len(inputs) == 1 else f"input {at + 1} of {len(inputs)}"
                raise UserError(f"{what} cannot be used: {error}") from None
            for number, row in enumerate(own, 1):
                part = f"#{number}" * (len(own) > 1)
                key = row.id or fingerprint(repr(row.columns), [image.key for image in row.images])
                row.id = ((row.id or f"input:{at + 1}") + part).encode(errors="replace").decode()
                about.append((at, key + part))
            rows += own
        shard = write_shard(self.folder, rows, self.task.schema)
        self.task.cache = self.folder  # what it notes of these inputs is not worth keeping
        self.task.fit([], [SampleSet((shard,))])
        pictures = {image.key: image.content for row in rows for image in row.images}
        stored = read_rows(shard.uri).to_pylist()
        return [
            Item(*one, Sample(values, (0,) * 4, pictures.__getitem__), "shortened" in row.notes)
            for one, values, row in zip(about, stored, rows, strict=True)
        ]
