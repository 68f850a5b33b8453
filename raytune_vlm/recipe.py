"""Composes every part's settings into the recipe, and loads one from YAML."""

import copy
import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import yaml
from pydantic import Field, ValidationError, create_model, model_validator

from raytune_vlm import storage
from raytune_vlm.data.settings import DataSettings, Source
from raytune_vlm.data.tables import read_text
from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings
from raytune_vlm.reporting.settings import TrackingSettings
from raytune_vlm.settings import Location, Settings, apply_overrides, assign, explain, flatten, parse_yaml, suggest
from raytune_vlm.tasks.protocol import Direction, Task
from raytune_vlm.tasks.registry import find_task
from raytune_vlm.training.layout import implied_settings
from raytune_vlm.training.schedule import shares_of
from raytune_vlm.training.settings import EvalSettings, ScaleSettings, TrainSettings

_SECRET = re.compile(r"(^|_)(token|password|secret|api_key)$", re.IGNORECASE)
_NOT_IDENTITY = re.compile(
    r"(scale|tracking|output|data\.cache|model\.(name|revision|init_from)|data\.\w+\.\d+\.(path|images))(\.|$)"
)


class Recipe(Settings):
    """A task adds a section under its own name, and may extend `model` and the sources."""

    task: str = "chat"
    """`chat`, or the import path of your own task."""
    model: ModelSettings
    lora: LoraSettings = LoraSettings()
    data: DataSettings[Source]
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    fast: FastSettings = FastSettings()
    scale: ScaleSettings = ScaleSettings()
    tracking: TrackingSettings = TrackingSettings()
    output: Location = Field("runs/run", validate_default=True)
    """The run's folder. Default: `runs/` and the recipe's name, in the working directory."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.train.best_metric:
            self.direction(self.train.best_metric, "train.best_metric")
        for phase in self.train.phases:
            shares_of(phase, self.data.train)
        for key, value in flatten({"model.processor": self.model.processor, "scale.deepspeed": self.scale.deepspeed}):
            last = key.rpartition(".")[2]
            if value and _SECRET.search(last) and (last in ("token", "use_auth_token") or not last.endswith("_token")):
                raise UserError(f"{key}: a recipe is saved with its run, so it may not hold a secret; use HF_TOKEN")
        return self

    def __reduce__(self) -> tuple[Any, tuple]:
        return load_recipe, (self.to_dict(),)

    def direction(self, metric: str, key: str) -> Direction:
        """Which way a validation metric is better. `key` is the setting that named it."""
        known: dict[str, Direction] = {"loss": "min", **find_task(self.task).metrics}
        if metric not in known:
            raise UserError(f"{key}: there is no metric '{metric}'; {suggest(metric, known)}")
        if not (self.data.validation or self.data.validation_share):
            raise UserError(f"{key} needs data.validation or data.validation_share")
        if metric != "loss" and not self.eval.generate:
            raise UserError(f"{key}: '{metric}' needs eval.generate")
        return known[metric]

    def make_task(self) -> Task:
        kind = find_task(self.task)
        return kind(self.model, self.lora, self.fast, getattr(self, kind.name))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)

    def identity(self, changed_only: bool = False) -> dict[str, Any]:
        """The settings that decide a run's result, by dotted key."""
        tree = self.model_dump(mode="json", exclude_defaults=changed_only)
        return {key: value for key, value in flatten(tree) if not _NOT_IDENTITY.match(key)}


RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


@functools.cache
def recipe_type(task: str) -> type[Recipe]:
    kind = find_task(task)
    sections: dict[str, Any] = {
        "model": (kind.Model, ...),
        "data": (DataSettings[kind.Source], ...),  # type: ignore[name-defined]
        kind.name: (kind.Options, Field(default_factory=kind.Options)),
    }
    return create_model("Recipe", __base__=Recipe, **sections)


def absolute(path: str | os.PathLike[str]) -> str:
    return str(path).rstrip("/") if "://" in str(path) else os.path.abspath(os.path.expanduser(path))


def load_recipe(recipe: RecipeLike, overrides: Iterable[str] = ()) -> Recipe:
    """From a YAML file or a mapping, with `key=value` overrides. Every path in the result is absolute."""
    base = ""
    if isinstance(recipe, Recipe):
        tree = recipe.to_dict()
    elif isinstance(recipe, Mapping):
        tree = copy.deepcopy(dict(recipe))
    else:
        file = absolute(recipe)
        if not storage.exists(file) or storage.is_folder(file):
            raise UserError(f"there is no recipe file {recipe}")
        tree, base = parse_yaml(read_text(file), str(recipe)), storage.parent(file)
        if not isinstance(tree, dict):
            raise UserError(f"{recipe} is not a recipe: it must hold keys such as `model` and `data`")
        tree.setdefault("output", absolute(f"runs/{storage.name(file).rpartition('.')[0] or 'run'}"))
    apply_overrides(tree, overrides)
    loaded = _validate(tree, base)
    if implied := implied_settings(loaded.scale.deepspeed):
        given = dict(flatten(loaded.model_dump(exclude_unset=True)))
        for key, value in implied.items():
            if given.get(key) not in (None, "auto", value):
                raise UserError(f"{key} is {given[key]}, but scale.deepspeed makes it {value}")
            assign(tree, key, value)
        loaded = _validate(tree, base)
    return loaded


def _validate(tree: dict[str, Any], base: str) -> Recipe:
    try:
        return recipe_type(str(tree.get("task", "chat"))).model_validate(tree, context={"base": base})
    except ValidationError as error:
        raise explain(error) from None
