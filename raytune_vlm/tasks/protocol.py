"""What a task gives the pipeline. Importing a task loads no torch: its model is imported when it is built."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from safetensors.numpy import load, save

from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.settings import Source
from raytune_vlm.data.shards import Row, SampleSet, Shard, read_rows
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings, Precision
from raytune_vlm.settings import Settings
from raytune_vlm.tasks.footprint import Footprint
from raytune_vlm.tasks.view import Figure, Piece, View

if TYPE_CHECKING:
    import torch

    from raytune_vlm.tasks.model import TaskModel

Arrays = dict[str, np.ndarray]
Direction = Literal["min", "max"]


@dataclass(frozen=True)
class Sample:
    """A row on one of its visits."""

    row: Mapping[str, Any]
    seed: tuple[int, ...]  # seed every random choice with this, and a resumed run repeats it
    image: Callable[[str], bytes]  # the encoded image with a key from `row["images"]`
    features: Callable[[str], Arrays] | None = None  # its frozen features, where they are cached
    step: int = 0  # with `seed[:2]` and the row's group, seeds a choice that a group's samples in one step share


@dataclass
class Batch:
    """What one forward pass takes."""

    arrays: Arrays
    weights: dict[str, float]  # of each loss term; a filler has none
    members: list[int]  # which of the collated samples it holds, in the order of its predictions
    tokens: int = 0
    encodes: bool = False  # whether it runs the image encoder
    info: dict[str, Any] = field(default_factory=dict)  # JSON values that stay on the host
    pinned: dict[str, Any] = field(default_factory=dict, repr=False)

    def as_filler(self) -> "Batch":
        """The same pass, which counts for nothing and predicts for no sample."""
        return replace(self, weights={}, members=[], tokens=0)


@dataclass
class Step:
    """One rank's share of a global step."""

    number: int
    batches: list[Batch]
    samples: list[dict[str, Any]]  # each one's `id`, its `place` in the sources and, in evaluation, its reference

    def to_bytes(self) -> bytes:
        headers = [{**vars(batch), "arrays": list(batch.arrays), "pinned": {}} for batch in self.batches]
        header = json.dumps([self.number, headers, self.samples]).encode()
        arrays = {
            f"{at}.{k}": np.ascontiguousarray(v) for at, b in enumerate(self.batches) for k, v in b.arrays.items()
        }
        return save({"header": np.frombuffer(header, np.uint8), **arrays})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Step":
        arrays = load(content)
        number, headers, samples = json.loads(arrays["header"].tobytes())
        for at, header in enumerate(headers):
            header["arrays"] = {name: arrays[f"{at}.{name}"] for name in header["arrays"]}
        return cls(number, [Batch(**header) for header in headers], samples)


@dataclass(frozen=True)
class Placement:
    """Where and how a model is to run."""

    device: "torch.device"
    precision: Precision
    sharded: bool = False  # ZeRO-3: a weight is whole only while its own module is being called
    checkpointing: bool = False


class Task(ABC):
    """Reads a kind of data, collates it, builds its model and scores it. It is pickled to reach workers."""

    name: ClassVar[str]  # the recipe's section for its `Options`
    Options: ClassVar[type[Settings]] = Settings
    Source: ClassVar[type[Source]] = Source
    Model: ClassVar[type[ModelSettings]] = ModelSettings
    Lora: ClassVar[type[LoraSettings]] = LoraSettings
    schema: ClassVar[pa.Schema]  # its columns in a shard

    terms: Mapping[str, float] = {"loss": 1.0}  # loss = Σ coefficient * sum / the global step's weight
    metrics: Mapping[str, Direction] = {}  # what `score` returns, and which way is better
    scores_plain: ClassVar[bool] = False  # the default of `eval.plain`: whether a second pass is cheap

    seed = 0  # the recipe's `train.seed`, for weights that start at random
    cache = ""  # the recipe's `data.cache`, for what many records refer into
    doubts: Sequence[str] = ()  # warnings about the data, which `fit` may leave for the user

    def __init__(self, model: ModelSettings, lora: LoraSettings, fast: FastSettings, options: Any) -> None:
        self.model, self.lora, self.fast, self.options = model, lora, fast, options

    @classmethod
    def source_metrics(cls, sources: Sequence[Any]) -> dict[str, Direction]:
        """What `score` returns beside `metrics` for a split of these sources."""
        return {}

    def check(self) -> list[str]:
        """Raise UserError where the settings cannot work. Return what the user should know, such as paths off."""
        return []

    def check_data(self, images: int) -> None:
        """Raise UserError where training data with this many images cannot train what was asked for."""
        return None

    def needs_fit(self) -> bool:
        """Whether the task cannot even score or predict until `fit` has seen the training data."""
        return False

    def fit(self, train: Sequence[SampleSet], others: Sequence[SampleSet]) -> None:
        """Learn from the shards what collating and building need, such as a vocabulary, and narrow `metrics`.

        It runs on the driver, before the task is copied to any worker. `train` is empty where a model is only
        scored. `others` are there to be checked, never to be learnt from.
        """
        return None

    def subjects(self, shard: Shard) -> pa.ListArray:
        """Numbers for what each row is about. A scored row that has one in common with a training row has leaked."""
        return read_rows(shard.uri, ["links"]).take(shard.rows())[0].combine_chunks()

    @abstractmethod
    def model_key(self) -> str:
        """Changes with the starting weights, and with any option that changes their scores on the same rows."""

    @abstractmethod
    def reader_key(self, source: Any) -> str:
        """Changes with anything, besides the source's own settings and records, that would change its rows."""

    @abstractmethod
    def units(self, source: Any, labelled: bool) -> Iterator[Unit]:
        """Cut a source into units that can be read apart from each other."""

    @abstractmethod
    def read(self, record: Any, source: Any, images: ImageReader, labelled: bool) -> Sequence[Row]:
        """A record's samples; raise RecordError to reject it. Unless `labelled`, it may lack its answer."""

    def question(self, prompt: str, images: Sequence[str], like: Any) -> tuple[dict[str, Any], str] | None:
        """A record that asks one question as the source `like` would, and its format. None if there are no prompts."""
        return None

    @abstractmethod
    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        """Batches of at most `budget` tokens that hold each sample once."""

    @abstractmethod
    def filler(self) -> Batch:
        """A tiny batch without weight, which keeps a rank in step when it has nothing to do."""

    @abstractmethod
    def build(self, placement: Placement) -> "TaskModel":
        """Load the model, with `requires_grad` set on exactly what trains."""

    @abstractmethod
    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A sample's `target`, and whatever else `score` needs beside its `prediction`."""

    @abstractmethod
    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """The metrics of all of a split's predictions."""

    def submission(self, predictions: Sequence[Mapping[str, Any]]) -> Any:
        """The JSON value that the task's public benchmark takes, or None if it has none."""
        return None

    def view(self, sample: Sample) -> View:
        """The sample as training gets it on this visit, for `preview`. It loads no weights."""
        target = Piece(str(self.reference(sample.row)["target"]), "trained")
        return View([Figure(sample.image(key)) for key in sample.row["images"]], {"Target": [target]})

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        """What a line of predictions.jsonl was asked, for the report, which adds its prediction and target."""
        return View([Figure(sample.image(key)) for key in sample.row["images"]])

    def merit(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        """Sorts predictions from worst to best. By default it is this one's own scores, in the order of `metrics`."""
        scores = self.score([prediction])
        return tuple(scores[name] * (1 if way == "max" else -1) for name, way in self.metrics.items() if name in scores)

    def footprint(self) -> Footprint | None:
        """The model's size, for the estimate of memory in `check`. It is asked after `fit`, and loads no weights."""
        return None

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        """Make a small data set in `folder/data`, and return the YAML of a recipe in `folder` that learns it."""
        raise UserError(f"the task '{cls.name}' has no demo")

    def why_not_sharded(self) -> str | None:
        """Why the model cannot train under ZeRO-3, or None where it can."""
        return None

    def why_not_frozen(self) -> str | None:
        """Why image features cannot be cached, or None where they can."""
        return "the task has no frozen encoder"

    def encoder_key(self, precision: Precision) -> str:
        """Changes with anything, besides the image, that would change its features."""
        raise NotImplementedError

    def pixels(self, image: bytes) -> Arrays:
        """The encoder's input for one image."""
        raise NotImplementedError

    def build_encoder(self, placement: Placement) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        """A function from several images' pixels to each one's features."""
        raise NotImplementedError

    def export(self, weights: str, folder: str, merge: bool) -> float:
        """Write a run's weights into a local folder, check them, and return the largest error in the logits."""
        raise NotImplementedError
