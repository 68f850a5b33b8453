"""The `data` part of the recipe."""

from typing import Annotated, Generic, Self, TypeVar

from pydantic import Field, model_validator

from raytune_vlm import storage
from raytune_vlm.settings import NO_RESULT, NOT_IN_SHARDS, PATH, Location, Settings


class Share(Settings):
    """How much of a source an epoch holds."""

    repeat: Annotated[int, NOT_IN_SHARDS] = Field(1, ge=1)
    """Times the source is repeated in an epoch."""
    weight: Annotated[float | None, NOT_IN_SHARDS] = Field(None, gt=0)
    """Its share of an epoch, whatever its size. Give every source a weight, or none."""


class Source(Share):
    """Where records are. A task's own source type adds what its formats need."""

    path: Annotated[Location, PATH, NOT_IN_SHARDS]
    """A file, a folder or a glob."""
    format: str
    """One of the task's formats, or the import path of your own."""
    name: Annotated[str | None, NOT_IN_SHARDS] = None
    """What `train.phases` calls this source."""
    images: Annotated[Location | None, PATH] = None
    """The folder that image paths start from. Default: the folder of the file that names them."""
    split: str | None = None
    """Read only the records whose `split` field has this value."""
    ignore: Annotated[list[str], NO_RESULT] = []
    """Fields that the format does not read, and that may be left out, such as `[context, "messages.*"]`."""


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
    max_rejected: Annotated[float, NO_RESULT] = Field(0.01, ge=0, le=1)
    """Share of a source's records that may be unusable before the job stops."""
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
