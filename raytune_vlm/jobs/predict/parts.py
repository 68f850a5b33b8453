"""Cuts a unit's records into parts, and answers a part."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from raytune_vlm.data.batches import Sample
from raytune_vlm.data.fields import as_text
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.shards import Row, SampleSet, read_rows, write_shard
from raytune_vlm.data.tables import Unit
from raytune_vlm.data.unread import Unread, accounting, merged
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.jobs.predict.inputs import Entry, Records
from raytune_vlm.lm.sampling import SamplingParams

if TYPE_CHECKING:
    from raytune_vlm.inference import Predictor

_ANSWER = ("prediction", "cut_off", "samples")
_IMAGE_BYTES = 1 << 26


class Limit(NamedTuple):
    """What fills a part. A kill loses the parts that are being answered, and each costs two files."""

    samples: int
    images: int


ON_CPU, ON_GPU = Limit(64, 16), Limit(512, 128)


@dataclass
class Manifest:
    """What became of a part's records, in JSON values."""

    unit: str  # its key
    start: int  # among the unit's records, from 0
    end: int
    last: bool = False
    count: int = 0  # of the unit's `count`, for showing progress
    used: int = 0
    unusable: int = 0
    predictions: int = 0
    cut_off: int = 0
    rejects: list[dict[str, Any]] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=Counter)
    unread: list[dict[str, Any]] = field(default_factory=list)
    files: dict[str, list[int | None]] = field(default_factory=dict)  # that the records name, with their stamps


@dataclass
class Part:
    manifest: Manifest
    rows: list[Row] = field(default_factory=list)
    origins: list[tuple[str, int, dict[str, Any]]] = field(default_factory=list)  # each row's file, record, columns
    images: dict[str, bytes] = field(default_factory=dict)

    def is_full(self, limit: Limit) -> bool:
        samples, size = len(self.rows) + len(self.manifest.rejects), sum(map(len, self.images.values()))
        return samples >= limit.samples or len(self.images) >= limit.images or size >= _IMAGE_BYTES

    def add(self, given: Records, entry: Entry, images: ImageReader) -> None:
        about = self.manifest
        about.end += 1
        try:
            with accounting() as ledger:
                rows = given.rows(entry, images)
        except RecordError as error:
            about.rejects.append({"file": entry.file, "record": entry.position, "reason": str(error)})
            about.unusable += not isinstance(error, EmptyRecord)
            return
        if not rows:  # it is of another split
            return
        about.used += 1
        about.notes = Counter(about.notes) + Counter(note for row in rows for note in row.notes)
        if left := [one for one in ledger.unread(entry.record, False) if one.matters]:
            about.unread = list(map(asdict, merged([*(Unread(**one) for one in about.unread), *left])))
        self.images |= {image.key: image.content for row in rows for image in row.images}
        self.rows += [replace(row, images=[replace(one, content=b"") for one in row.images]) for row in rows]
        self.origins += [(entry.file, entry.position, given.columns(entry))] * len(rows)


def cut(given: Records, unit: Unit, key: str, done: Mapping[int, int], limit: Limit) -> Iterator[Part]:
    """The parts that a unit still needs. `done` has the start and the end of each that it has."""
    part, resume, position = None, 0, None
    for at, entry in enumerate(given.entries(unit)):
        is_new, position = entry.position != position, entry.position
        if at < resume:
            continue
        if part and (at in done or part.is_full(limit)):
            yield part
            part = None
        if at in done:
            resume = done[at]
            continue
        if part is None:
            images = given.image_reader(unit)  # a new one, which notes the files of this part alone
            part = Part(Manifest(key, at, at, files=images.seen))
        part.manifest.count += is_new
        part.add(given, entry, images)
    if part or not resume:
        part = part or Part(Manifest(key, 0, 0))
        part.manifest.last = True
        yield part


def answer(part: Part, predictor: "Predictor", sampling: SamplingParams) -> list[dict[str, Any]]:
    """A line for each of its rows, which its manifest then counts."""
    from raytune_vlm.inference.inputs import Item

    if not part.rows:
        return []
    with tempfile.TemporaryDirectory() as folder:
        shard = write_shard(folder, part.rows, predictor.task.schema)
        predictor.task.fit([], [SampleSet((shard,))])
        rows = read_rows(shard.uri).to_pylist()
    items = [Item(0, row["id"], Sample(row, (0,) * 4, part.images.__getitem__)) for row in rows]
    lines = [one.line for one in predictor.answer(items, [sampling])]
    part.manifest.predictions, part.manifest.cut_off = len(lines), sum("cut_off" in line for line in lines)
    return [
        with_columns(line | {"file": file, "record": record}, columns)
        for line, (file, record, columns) in zip(lines, part.origins, strict=True)
    ]


def with_columns(line: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """A column keeps its name, unless the answer has that name. No value of either side is lost."""
    joined = {name: columns[name] if name in columns and name not in _ANSWER else line[name] for name in line}
    moved = {}
    for name, value in columns.items():
        if name in _ANSWER:
            moved[f"input_{name}"] = value
            continue
        joined[name] = value
        if line.get(name) is not None and as_text(line[name]) != as_text(value):
            moved[f"sample_{name}"] = line[name]
    for name, value in moved.items():
        while name in joined:
            name += "_"
        joined[name] = value
    return joined
