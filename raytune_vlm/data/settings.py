"""The `data` part of the recipe."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import Field, model_validator

from raytune_vlm import storage
from raytune_vlm.settings import NO_RESULT, NOT_IN_SHARDS, PATH, Location, Settings

HUB = "hub://"  # begins the `path` of a source that names a `dataset`


class Share(Settings):
    """How much of a source an epoch holds."""

    repeat: Annotated[int, NOT_IN_SHARDS] = Field(1, ge=1)
    """Times the source is repeated in an epoch."""
    weight: Annotated[float | None, NOT_IN_SHARDS] = Field(None, gt=0)
    """Its share of an epoch, whatever its size. Give every source a weight, or none."""


class Source(Share):
    """Where records are. A task's own source type adds what its formats need."""

    path: Annotated[Location, PATH, NOT_IN_SHARDS] = ""
    """A file, a folder or a glob. Give this or `dataset`."""
    dataset: Annotated[str | None, NOT_IN_SHARDS] = Field(None, pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")
    """A data set on the Hugging Face hub, as `owner/name`."""
    config: Annotated[str | None, NOT_IN_SHARDS] = None
    """Which of the `dataset`'s configurations. Default: the one that its card makes the default."""
    revision: Annotated[str | None, NO_RESULT] = None  # the records are fingerprinted, so a resume may pin it
    """The `dataset`'s branch, tag or commit. Default: `main`."""
    format: str
    """One of the task's formats, or the import path of your own."""
    name: Annotated[str | None, NOT_IN_SHARDS] = None
    """What `train.phases` calls this source."""
    images: Annotated[Location | None, PATH] = None
    """The folder that image paths start from. Default: the folder of the file that names them."""
    split: str | None = None
    """A data set's split; in plain tables, only the records whose `split` field has this value."""
    ignore: Annotated[list[str], NO_RESULT] = []
    """Fields that the format does not read, and that may be left out, such as `[context, "messages.*"]`."""

    @model_validator(mode="before")
    @classmethod
    def _path_of_dataset(cls, values: Any) -> Any:
        """Messages name a source by its path, so a data set has one too."""
        if not isinstance(values, dict) or not values.get("dataset"):
            return values
        if not str(values.get("path") or HUB).startswith(HUB):
            raise ValueError("give path or dataset, not both")
        return {**values, "path": f"{HUB}{values['dataset']}"}

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if not self.dataset and (self.path or HUB).startswith(HUB):
            raise ValueError("path is required, or dataset for a data set on the hub")
        if not self.dataset and (self.config or self.revision):
            raise ValueError("config and revision are for a dataset on the hub, not for a path")
        return self


SourceT = TypeVar("SourceT", bound=Source)


class DataSettings(Settings, Generic[SourceT]):
    train: list[SourceT] = []
    """Sources to train on."""
    validation: list[SourceT] = []
    """Sources scored before, during and after training."""
    test: list[SourceT] = []
    """Sources scored once, with the final weights."""
    validation_share: float = Field(0, ge=0, lt=1)
    """Share of the training images (or prompts, in text) held out for validation, with all their records."""
    split_seed: int = Field(0, ge=0, lt=2**32)
    """Chooses the held-out share. It is apart from `train.seed` so that seeds are compared on one split."""
    split_method: Annotated[Literal["hash", "rank"] | None, NO_RESULT] = None  # the sides are fingerprinted
    """`hash` draws each image's side alone. `rank` holds out the exact share, but an edit may then move any record.
    Default: that of the run in `output` or in `model.init_from`, or else `hash`."""
    max_rejected: Annotated[float, NO_RESULT] = Field(0.01, ge=0, le=1)
    """Share of a source's records that may be unusable before the job stops."""
    resume_if_changed: Annotated[bool, NO_RESULT] = False
    """Let a run resume although its samples are no longer those that it began with."""
    cache: Annotated[Location, PATH] = Field(default_factory=storage.user_cache)
    """Where shards and features are kept. Default: `raytune_vlm` in your cache folder."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [source.name for source in self.train if source.name]
        if len(set(names)) < len(names):
            raise ValueError("two training sources have the same name")
        if self.validation_share and self.validation:
            raise ValueError("give validation sources or validation_share, not both")
        if any(source.repeat != 1 or source.weight for source in self.validation + self.test):
            raise ValueError("repeat and weight apply to training sources only: each sample is scored once")
        return self
