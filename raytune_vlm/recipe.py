"""Composes every part's settings into the recipe, and loads one from YAML."""

import copy
import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, create_model, model_validator

from raytune_vlm import credentials, settings, storage
from raytune_vlm.data.settings import DataSettings, Source
from raytune_vlm.data.tables import read_text
from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import Device, FastSettings, LoraSettings, ModelSettings
from raytune_vlm.objectives.feedback import require_feedback
from raytune_vlm.objectives.settings import SFT, Grpo, Objective, Paired
from raytune_vlm.reporting.settings import TrackingSettings
from raytune_vlm.search import TuneSettings
from raytune_vlm.settings import NO_RESULT, PATH, Location, Settings, assign, flatten, suggest
from raytune_vlm.tasks.protocol import Direction, Task
from raytune_vlm.tasks.registry import TASKS, find_task
from raytune_vlm.training.layout import Layout, implied_settings, settle
from raytune_vlm.training.schedule import shares_of
from raytune_vlm.training.settings import EvalSettings, Phase, ScaleSettings, TrainSettings
from raytune_vlm.yaml_text import dump_yaml, own_copy

_SECRET = re.compile(r"(^|_)(token|password|secret|api_key)$", re.IGNORECASE)


class Recipe(Settings):
    """A task adds a section under its own name, and may extend `model` and the sources."""

    task: str = "chat"
    """`chat`, `gui`, `document`, `graph`, or the import path of your own task."""
    model: ModelSettings
    lora: LoraSettings = LoraSettings()
    data: DataSettings[Source]
    objective: Objective = SFT
    """`sft`, `dpo`, `simpo`, `orpo`, `kto` or `grpo`: the name, or `name` with its settings. Default: `sft`."""
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    fast: Annotated[FastSettings, NO_RESULT] = FastSettings()
    scale: Annotated[ScaleSettings, NO_RESULT] = ScaleSettings()
    tune: TuneSettings = TuneSettings()
    tracking: Annotated[TrackingSettings, NO_RESULT] = TrackingSettings()
    output: Annotated[Location, PATH] = Field("runs/run", validate_default=True)
    """The run's folder. Default: `runs/` and the recipe's name, in the working directory."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [one.name for one in self.eval.metrics]
        for name in (name for name in names if names.count(name) > 1 or name in self._built_in_metrics()):
            raise UserError(f"eval.metrics: there is another metric named '{name}'; rename the function")
        if self.train.best_metric:
            self.direction(self.train.best_metric, "train.best_metric")
        if self.eval.train_samples:
            self._require_validation("eval.train_samples")
        self._require_feedback()
        for key, value in flatten({"model.processor": self.model.processor, "scale.deepspeed": self.scale.deepspeed}):
            last = key.rpartition(".")[2]
            if value and _SECRET.search(last) and (last in ("token", "use_auth_token") or not last.endswith("_token")):
                raise UserError(f"{key}: a recipe is saved with its run, so it may not hold a secret; use HF_TOKEN")
            if credentials.holds_secret(str(value)):
                raise UserError(f"{key}: {credentials.REFUSAL}")
        return self

    def __reduce__(self) -> tuple[Any, tuple]:
        return load_recipe, (self.to_dict(),)

    def objectives(self) -> list[Objective]:
        """Of each phase."""
        return [phase.objective or self.objective for phase in self.train.phases or [Phase()]]

    def _require_feedback(self) -> None:
        kind, objectives = find_task(self.task), self.objectives()
        _require_language_model(kind, objectives)
        if self.objective != SFT and all(phase.objective for phase in self.train.phases or [Phase()]):
            raise UserError("objective: no phase uses it, since each has its own")
        for phase, objective in zip(self.train.phases or [Phase()], objectives, strict=True):
            shares = shares_of(phase, self.data.train) if self.train.phases else self.data.train
            for source in itertools.compress(self.data.train, shares):
                require_feedback(objective, kind.feedback(source), source.path)
        for source in self.data.validation + self.data.test:
            if kind.feedback(source) != "answers":
                require_feedback(objectives[-1], kind.feedback(source), source.path)

    def _require_validation(self, key: str) -> None:
        if not (self.data.validation or self.data.validation_share):
            raise UserError(f"{key} needs data.validation or data.validation_share")

    def _added_metrics(self) -> dict[str, Direction]:
        kind, sources = find_task(self.task), self.data.validation or self.data.train
        objective = self.objectives()[-1]
        judges = any(kind.feedback(source) in objective.takes for source in sources)
        own = dict(objective.metrics) if judges else {}
        for reward in objective.rewards if judges and isinstance(objective, Grpo) else ():
            own[f"reward_{reward.name}"] = "min" if reward.weight < 0 else "max"
        return {**own, **kind.option_metrics(getattr(self, kind.name)), **kind.source_metrics(sources)}

    def _built_in_metrics(self) -> dict[str, Direction]:
        return {"loss": "min", **find_task(self.task).metrics, **self._added_metrics()}

    def direction(self, metric: str, key: str) -> Direction:
        """Which way a validation metric is better. `key` is the setting that named it."""
        known = self._built_in_metrics() | {one.name: one.direction for one in self.eval.metrics}
        if metric not in known:
            raise UserError(f"{key}: there is no metric '{metric}'; {suggest(metric, known)}")
        self._require_validation(key)
        if metric not in ("loss", *Paired.metrics) and not self.eval.generate:
            raise UserError(f"{key}: '{metric}' needs eval.generate")
        return known[metric]

    def make_task(self) -> Task:
        kind = find_task(self.task)
        task = kind(self.model, self.lora, self.fast, getattr(self, kind.name))
        task.seed, task.cache, task.custom_metrics = self.train.seed, self.data.cache, self.eval.metrics
        task.objectives = self.objectives()
        _require_language_model(type(task), task.objectives)
        if more := self._added_metrics():
            task.metrics = {**task.metrics, **more}
        return task

    def layout(self, device: Device, has_bf16: bool = True) -> Layout:
        return settle(self.train, self.scale, self.model, self.fast, device, has_bf16)

    def with_params(self, params: Mapping[str, Any]) -> "Recipe":
        """A trial's recipe: these dotted keys set, and nothing left to search."""
        tree = {**self.to_dict(), "tune": {}}
        for key, value in params.items():
            assign(tree, key, value)
        return load_recipe(tree)

    def variants(self) -> list["Recipe"]:
        """A recipe for each value listed in the search space."""
        return [self.with_params({key: value}) for key, values in self.tune.space.items() for value in values.listed]

    def with_revision(self, commit: str | None) -> "Recipe":
        """Pinned to a hub commit, unless a sweep varies the model."""
        if not commit or self.tune.space.keys() & {"model", "model.name", "model.revision"}:
            return self
        return self.model_copy(update={"model": self.model.model_copy(update={"revision": commit})})

    def paths(self) -> dict[str, str]:
        """Every file and folder that the recipe names, by dotted key."""
        named = flatten(self.model_dump(include=self.declared(PATH)))
        return {key: path for key, path in named if path and (path.startswith("/") or "://" in path)}

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        return dump_yaml(self.to_dict())

    def identity(self, changed_only: bool = False, sweep: bool = False) -> dict[str, Any]:
        """The settings that decide the result of a run, or of a sweep, by dotted key."""
        free = self.declared(NO_RESULT, PATH) | ({} if sweep else {"tune": True})
        return dict(flatten(self.model_dump(mode="json", exclude_defaults=changed_only, exclude=free)))

    def free_keys(self) -> list[str]:
        """The dotted keys that `identity` leaves out. An earlier release may have stored some of them."""
        return [key for key, _ in flatten(self.declared(NO_RESULT, PATH))]


def _require_language_model(kind: type[Task], objectives: list[Objective]) -> None:
    for objective in (one for one in objectives if one != SFT and kind.only_sft):
        raise UserError(f"objective: {objective.name} is for `chat`, `gui`, and `document` on a stock model")


RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


@functools.cache
def recipe_type(task: str) -> type[Recipe]:
    kind = find_task(task)
    sections: dict[str, Any] = {
        "model": (kind.Model, ...),
        "lora": (kind.Lora, kind.Lora()),
        "data": (DataSettings[kind.Source], ...),  # type: ignore[name-defined]
        kind.name: (kind.Options, Field({}, validate_default=True)),
    }
    return create_model("Recipe", __base__=Recipe, **sections)


def absolute(path: str | os.PathLike[str]) -> str:
    if credentials.holds_secret(str(path)):
        raise UserError(f"{credentials.without_secrets(str(path))}: {credentials.REFUSAL}")
    return str(path).rstrip("/") if "://" in str(path) else os.path.abspath(os.path.expanduser(path))


def load_recipe(recipe: RecipeLike, overrides: Iterable[str] = ()) -> Recipe:
    """From a YAML file or a mapping, with `key=value` overrides. Every path in the result is absolute."""
    base = ""
    if isinstance(recipe, Recipe):
        tree = recipe.to_dict()
    elif isinstance(recipe, Mapping):
        tree = own_copy(recipe)
    else:
        file = absolute(recipe)
        if not storage.exists(file) or storage.is_folder(file):
            raise UserError(f"there is no recipe file {recipe}")
        tree, base = own_copy(settings.parse_yaml(read_text(file), str(recipe))), storage.parent(file)
        if not isinstance(tree, dict):
            raise UserError(f"{recipe} is not a recipe: it must hold keys such as `model` and `data`")
        _keep_split(tree, file)
        tree.setdefault("output", absolute(f"runs/{storage.name(file).rpartition('.')[0] or 'run'}"))
    for override in overrides:
        _spell_out_objectives(tree)
        settings.apply_overrides(tree, [override])
    _spell_out_objectives(tree)
    if isinstance(tree.get("eval"), dict) and "json_schema" in tree["eval"]:  # another spelling of the key
        assign(tree, "chat.json_schema", tree["eval"].pop("json_schema"))
    loaded = _validate(tree := own_copy(tree), base)
    if implied := implied_settings(loaded.scale.deepspeed):
        given = dict(flatten(loaded.model_dump(exclude_unset=True)))
        for key, value in implied.items():
            if given.get(key) not in (None, "auto", value):
                raise UserError(f"{key} is {given[key]}, but scale.deepspeed makes it {value}")
            assign(tree, key, value)
        loaded = _validate(tree, base)
    return _with_checked_space(loaded, tree, base) if loaded.tune.space else loaded


def _keep_split(tree: dict[str, Any], file: str) -> None:
    """A run's own recipe has every key, so one without `split_method` is from when there was only `rank`."""
    is_saved = storage.name(file) in ("recipe.yaml", "best.yaml") and isinstance(tree.get("data"), dict)
    if is_saved and storage.exists(storage.join(storage.parent(file), "run.json")):
        tree["data"].setdefault("split_method", "rank")


def _spell_out_objectives(tree: dict[str, Any]) -> None:
    """So that `objective.beta` can be set or searched where the recipe says only `objective: dpo`."""
    for key, value in list(flatten(tree)):
        if isinstance(value, str) and re.fullmatch(r"(train\.phases\.\d+\.)?objective", key):
            assign(tree, key, {"name": value})


def _with_checked_space(recipe: Recipe, tree: dict[str, Any], base: str) -> Recipe:
    """Try each listed value and each bound in its key. Listed paths come back absolute, like any other."""

    def settled(key: str, value: Any) -> Any:
        changed = copy.deepcopy(tree)
        try:
            assign(changed, key, value)
            found = _validate(changed, base).to_dict()
        except UserError as error:
            raise UserError(f"tune.space: {key} cannot be {value!r}: {error}") from None
        return functools.reduce(
            lambda node, part: node[int(part) if isinstance(node, list) else part], key.split("."), found
        )

    space = {}
    for key, values in recipe.tune.space.items():
        for bound in values.bounds or ():
            if isinstance(settled(key, bound), int) and not values.integer:
                raise UserError(f"tune.space: {key} takes whole numbers; use `integer` or `choice`")
        listed = {"grid" if values.grid else "choice": [settled(key, value) for value in values.listed]}
        space[key] = values.model_copy(update=listed) if values.listed else values
    return recipe.model_copy(update={"tune": recipe.tune.model_copy(update={"space": space})})


def _validate(tree: dict[str, Any], base: str) -> Recipe:
    if (task := tree.get("task", "chat")) is None:
        raise UserError(f"task: is empty; choose from {', '.join(TASKS)}")
    try:
        return recipe_type(str(task)).model_validate(tree, context={"base": base})
    except ValidationError as error:
        raise settings.explain(error) from None
    except (OSError, OverflowError, RecursionError) as error:  # from a file or a pattern that a setting names
        raise UserError(f"a value in the recipe cannot be read: {error!s:.300}") from None
