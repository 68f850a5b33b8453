"""What a task gives the pipeline, in the parts that its callers need. Importing a task loads no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pyarrow as pa

from raytune_vlm.data.batches import Arrays, Batch, Sample, Step
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.settings import Source
from raytune_vlm.data.shards import Row, SampleSet, Shard, read_rows
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import UserError
from raytune_vlm.former_names import FormerTaskNames
from raytune_vlm.models.footprint import Footprint
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings, Placement, Precision
from raytune_vlm.objectives.settings import SFT, Feedback, Objective
from raytune_vlm.settings import Settings
from raytune_vlm.tasks.custom_metrics import CustomMetric
from raytune_vlm.tasks.episodes import Arena, Collection
from raytune_vlm.tasks.view import Figure, Piece, View

if TYPE_CHECKING:
    from raytune_vlm.tasks.model import TaskModel

__all__ = ["Arrays", "Batch", "Direction", "Placement", "Sample", "Step", "Task"]  # all that a task needs

Direction = Literal["min", "max"]
BuiltInReward = Callable[[Mapping[str, Any]], float | None]  # of a reference, with its `prediction` and `cut_off`


class TaskReader(ABC):
    """Turns sources into rows, and learns from them before training."""

    schema: ClassVar[pa.Schema]  # its columns in a shard
    cache = ""  # the recipe's `data.cache`, for what many records refer into
    one_image: ClassVar[bool] = False  # whether `question` takes only one, so that a PDF is asked page by page
    question_fields: ClassVar[Sequence[str]] = ()  # keywords that its `question` takes, which a prompt may give
    warnings: Sequence[str] = ()  # about the data, which `fit` may leave for the user
    record_columns: Sequence[str] = ()  # of all the records that are kept, as `fit` finds them

    @property
    def keeps_records(self) -> bool:
        """Whether rows also hold their records' columns."""
        return False

    @abstractmethod
    def reader_key(self, source: Any) -> str:
        """Changes with anything, besides the source's own settings and records, that would change its rows."""

    def check_source(self, source: Any, labelled: bool) -> None:
        """Raise what `units` would of the source's settings, without opening it. For a machine that lacks the data."""

    @abstractmethod
    def units(self, source: Any, labelled: bool) -> Iterator[Unit]:
        """Cut a source into units that can be read apart from each other."""

    @abstractmethod
    def read(self, record: Any, source: Any, images: ImageReader, labelled: bool) -> Sequence[Row]:
        """A record's samples; raise RecordError to reject it. Unless `labelled`, it may lack its answer."""

    @classmethod
    def feedback(cls, source: Any) -> Feedback:
        """What the source's records say of their prompts, which decides the objectives that can learn from it."""
        return "answers"

    def question(self, prompt: str, images: Sequence[str], like: Any) -> tuple[dict[str, Any], str] | None:
        """A record that asks one question as the source `like` would, and its format. None if there are no prompts."""
        return None

    def columns(self, record: Any) -> dict[str, Any]:
        """The fields of a record as its file has them, which `predict` carries into its output."""
        return record if isinstance(record, dict) else {}

    def needs_fit(self) -> bool:
        """Whether the task cannot even score or predict until `fit` has seen the training data."""
        return False

    def fit(self, train: Sequence[SampleSet], others: Sequence[SampleSet]) -> None:
        """Learn from the shards what collating and building need, such as a vocabulary, and narrow `metrics`.

        It runs on the driver, before the task is copied to any worker. `train` is empty where a model is only
        scored. `others` are there to be checked, never to be learnt from.
        """

    def check_data(self, images: int) -> None:
        """Raise UserError where training data with this many images cannot train what was asked for."""

    def subjects(self, shard: Shard) -> pa.ListArray:
        """Numbers for what each row is about. A scored row that has one in common with a training row has leaked."""
        return read_rows(shard.uri, ["links"]).take(shard.rows())[0].combine_chunks()


class TaskCollator(ABC):
    """Turns drawn rows into what a step carries."""

    @abstractmethod
    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        """Batches of at most `budget` tokens that hold each sample once."""

    @abstractmethod
    def filler(self) -> Batch:
        """A tiny batch without weight, which keeps a rank in step when it has nothing to do."""

    @abstractmethod
    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A sample's `target`, and whatever else `score` needs beside its `prediction`."""

    def apart(self, sample: Sample) -> list[Sample]:
        """What is scored of a stored sample. Several have ids that add `#1`, `#2`… and that `turn` in a reference."""
        return [sample]

    def drawn_references(self, row: Mapping[str, Any]) -> list[dict[str, Any]]:
        """One of each kind that the row may have on a visit in training."""
        return [self.reference(row)]


class TaskBuilder(ABC):
    """Checks, builds and exports the model."""

    seed = 0  # the recipe's `train.seed`, for weights that start at random
    writes_text: ClassVar[bool] = False  # whether its model writes a request's drafts, and so is served as a chat
    revision: str | None = None  # the hub commit that `model.name` stands for, which the run then keeps to

    def check(self) -> list[str]:
        """Raise UserError where the settings cannot work. Return what the user should know, such as paths off."""
        return []

    def why_not_sharded(self) -> str | None:
        """Why the model cannot train under ZeRO-3, or None where it can."""
        return None

    def overflows_fp16(self) -> bool:
        """Whether its activations pass fp16's range, so that a GPU without bf16 should take fp32."""
        return False

    def footprint(self) -> Footprint | None:
        """The model's size, for `check` and a GPU's batches. It is asked after `fit`, and loads no weights."""
        return None

    @abstractmethod
    def model_key(self) -> str:
        """Changes with the starting weights, and with any option that changes their scores on the same rows."""

    def continue_run(self, model_key: str) -> None:
        """Told the key that the run in the output folder began with, which an earlier release may have made."""

    @abstractmethod
    def build(self, placement: Placement) -> "TaskModel":
        """Load the model, with `requires_grad` set on exactly what trains."""

    def export(self, weights: str, folder: str, merge: bool) -> float:
        """Write a run's weights into a local folder, check them, and return the largest error in the logits."""
        raise NotImplementedError

    def finish_export(self, folder: str, precision: Precision | None) -> list[str]:
        """Store what `export` wrote in this precision, or else in the base's. Return what its user should know."""
        if precision not in (None, "fp32"):
            raise UserError("--dtype: this task's models are kept in fp32")
        return []


class TaskScorer(ABC):
    """Says what the loss is made of, and scores predictions."""

    terms: Mapping[str, float] = {"loss": 1.0}  # loss = Σ coefficient * sum / the global step's weight
    metrics: Mapping[str, Direction] = {}  # what `score` returns, and which way is better
    scores_non_ema: ClassVar[bool] = False  # the default of `eval.plain`: whether a second pass is cheap
    custom_metrics: Sequence[CustomMetric] = ()  # the recipe's `eval.metrics`
    objectives: Sequence[Objective] = (SFT,)  # of each phase. Every evaluation is by the last one's
    only_sft: ClassVar[bool] = True  # other objectives need a `LanguageTask`

    @property
    def directions(self) -> dict[str, Direction]:
        """Of the loss, the task's metrics and the user's."""
        return {"loss": "min", **self.metrics, **{one.name: one.direction for one in self.custom_metrics}}

    def scores_key(self) -> list[Any]:
        """What decides the scores, beside the model and the rows. It is empty where nothing else does."""
        return [*((one.function, one.source()) for one in self.custom_metrics), *self.objectives[-1].untuned_key()]

    @classmethod
    def option_metrics(cls, options: Any) -> dict[str, Direction]:
        """What `score` returns beside `metrics` with these `Options`."""
        return {}

    @classmethod
    def source_metrics(cls, sources: Sequence[Any]) -> dict[str, Direction]:
        """What `score` returns beside `metrics` for a split of these sources."""
        return {}

    def term_means(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """From a split's means of what its batches weigh. For a term that is no plain mean over samples."""
        return means

    @abstractmethod
    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """The metrics of all of a split's predictions."""

    def arena(self) -> Arena | None:
        """Live episodes that are scored with the validation split. `option_metrics` names their metrics."""
        return None

    def built_in_rewards(self) -> Mapping[str, BuiltInReward]:
        """By name. Each gives None for a sample that it does not apply to."""
        return {}

    def parsed(self, prediction: Mapping[str, Any]) -> dict[str, Any]:
        """What a program can use of a prediction's text, which a server adds to its message."""
        return {}

    def submission(self, predictions: Sequence[Mapping[str, Any]]) -> Any:
        """The JSON value that the task's public benchmark takes, or None if it has none."""


class TaskEncoder:
    """Optional: a frozen encoder, whose features are then cached."""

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


class TaskPresenter(TaskCollator, TaskScorer):
    """Optional: how the preview and the report show samples."""

    def view(self, sample: Sample) -> View:
        """The sample as training gets it on this visit, for `preview`. It loads no weights."""
        target = Piece(str(self.reference(sample.row)["target"]), "trained")
        return View([Figure(sample.image(key)) for key in sample.row["images"]], {"Target": [target]})

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        """What a line of predictions.jsonl was asked, for the report, which adds its prediction and target."""
        return View([Figure(sample.image(key)) for key in sample.row["images"]])

    def illustrate_rollouts(self, sample: Sample, answers: Sequence[str]) -> View:
        """What a sample was asked on this visit in training, for the report, which lists the answers from 1."""
        return View([Figure(sample.image(key)) for key in sample.row["images"]])

    def sort_key(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        """Sorts predictions from worst to best. By default it is this one's own scores, in the order of `metrics`."""
        scores = self.score([prediction])
        return tuple(scores[name] * (1 if way == "max" else -1) for name, way in self.metrics.items() if name in scores)


class Task(TaskReader, TaskBuilder, TaskEncoder, TaskPresenter, FormerTaskNames):
    """All the parts, with the task's settings. It is pickled to reach workers."""

    name: ClassVar[str]  # the recipe's section for its `Options`
    Options: ClassVar[type[Settings]] = Settings
    Source: ClassVar[type[Source]] = Source
    Model: ClassVar[type[ModelSettings]] = ModelSettings
    Lora: ClassVar[type[LoraSettings]] = LoraSettings
    objective_demos: ClassVar[Mapping[str, Callable[[Path], str]]] = {}  # as `write_demo`, for objectives but `sft`

    def __init__(self, model: ModelSettings, lora: LoraSettings, fast: FastSettings, options: Any) -> None:
        self.model, self.lora, self.fast, self.options = model, lora, fast, options

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        """Make a small data set in `folder/data`, and return the YAML of a recipe in `folder` that learns it."""
        raise UserError(f"the task '{cls.name}' has no demo")

    @classmethod
    def collection(cls, folder: str, options: Mapping[str, Any], task: "Task | None") -> Collection:
        """What `collect` plays to make a data set in `folder`. Any `task` is that of the model that answers."""
        raise UserError(f"the task '{cls.name}' collects no data")
