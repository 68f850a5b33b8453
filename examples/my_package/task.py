"""A task with a model of its own: it labels a text by its runs of three letters."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raytune_vlm import storage
from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.settings import Source
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import RecordError
from raytune_vlm.models.settings import ModelSettings
from raytune_vlm.settings import Settings, fingerprint, plug_in_source
from raytune_vlm.tasks.protocol import Batch, Direction, Placement, Sample, Task

if TYPE_CHECKING:
    from raytune_vlm.tasks.model import TaskModel

BUCKETS = 4096


class LabelOptions(Settings):
    labels: list[str]


class BagSettings(ModelSettings):
    name: str = "trigrams"
    width: int = 16


class LabelTask(Task):
    name = "labelling"
    Options, Model = LabelOptions, BagSettings
    schema = pa.schema([("trigrams", pa.list_(pa.int32())), ("label", pa.string())])
    metrics: Mapping[str, Direction] = {"accuracy": "max"}
    model: BagSettings

    def earlier_weights(self) -> str | None:
        return self.model.init_from and storage.join(self.model.init_from, "model", "weights.safetensors")

    def model_key(self) -> str:
        file = self.earlier_weights()
        return fingerprint(self.options.labels, storage.digest(file) if file else self.seed)

    def reader_key(self, source: Source) -> str:
        return fingerprint(self.options.labels, plug_in_source(f"{__name__}:LabelTask"))

    def units(self, source: Source, labelled: bool) -> Iterator[tables.Unit]:
        for file in tables.find_files(source.path):
            yield from tables.units(file, [["text"]])

    def read(self, record: Any, source: Source, images: ImageReader, labelled: bool) -> Sequence[Row]:
        fields = Fields(record, labelled=labelled)
        text, label = f" {fields.text('text').lower()} ", fields.answer("label")
        if label and label not in self.options.labels:
            raise RecordError(f"its label '{label}' is not in labelling.labels")
        trigrams = [zlib.crc32(text[at : at + 3].encode(errors="replace")) % BUCKETS for at in range(len(text) - 2)]
        return [Row({"trigrams": trigrams, "label": label}, size=len(trigrams), group=text)]

    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        rows = [sample.row for sample in samples]
        each = max(budget // max(row["size"] for row in rows), 1)
        return [self._batch(rows[at : at + each], at) for at in range(0, len(rows), each)]

    def _batch(self, rows: Sequence[Mapping[str, Any]], first: int) -> Batch:
        arrays = {
            "trigrams": np.concatenate([row["trigrams"] for row in rows]),
            "starts": np.cumsum([0, *(len(row["trigrams"]) for row in rows[:-1])]),
            "labels": np.array([self.options.labels.index(row["label"]) if row["label"] else -100 for row in rows]),
        }
        return Batch(arrays, {"loss": len(rows)}, list(range(first, first + len(rows))), len(arrays["trigrams"]))

    def filler(self) -> Batch:
        return replace(self._batch([{"trigrams": [0], "label": ""}], 0), weights={}, members=[], tokens=0)

    def build(self, placement: Placement) -> "TaskModel":
        from my_package.model import Bag  # here, so that reading data does not load torch

        return Bag(placement, self.model.width, self.options.labels, self.earlier_weights())

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {"target": row["label"] or None}

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return {"accuracy": fmean(one["prediction"] == one["target"] for one in predictions)}
