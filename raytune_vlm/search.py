"""The `tune` part of the recipe, and the drawing of each trial's parameters."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raytune_vlm.settings import NO_RESULT, Settings

Params = dict[str, Any]
_MAX_TRIALS = 10_000


class Range(Settings):
    """The values of one key. Give exactly one of these."""

    choice: list[Any] | None = Field(None, min_length=1)
    """Any one of a list."""
    grid: list[Any] | None = Field(None, min_length=1)
    """Each of a list, in every combination with the other grids."""
    uniform: tuple[float, float] | None = None
    """A number from low to high."""
    loguniform: tuple[float, float] | None = None
    """The same, evenly on a log scale."""
    integer: tuple[int, int] | None = None
    """A whole number from low to high, both included."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError(f"give exactly one of {', '.join(Range.model_fields)}")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("the range must be [low, high], with low below high")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError("loguniform needs bounds above 0")
        return self

    @property
    def listed(self) -> list[Any]:
        return self.choice or self.grid or []

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        return self.uniform or self.loguniform or self.integer

    def draw(self, rng: random.Random) -> Any:
        if self.loguniform:
            return math.exp(rng.uniform(*map(math.log, self.loguniform)))
        if self.uniform:
            return rng.uniform(*self.uniform)
        return rng.randint(*self.integer) if self.integer else rng.choice(self.listed)


class TuneSettings(Settings):
    space: dict[str, Range] = {}
    """The recipe keys to search, such as `{train.lr: {loguniform: [1e-5, 1e-3]}}`."""
    metric: str = "loss"
    """The validation metric to improve. Its direction is known."""
    search: Literal["random", "grid", "optuna"] = "random"
    """`grid` tries every combination of the lists; `optuna` learns from finished trials."""
    trials: Annotated[int | None, NO_RESULT] = Field(None, ge=1, le=_MAX_TRIALS)
    """Most trials. Default: one per point of the grid, or 8 without one. Raise it to extend a sweep."""
    scheduler: Literal["asha", "none"] = "asha"
    """`asha` stops a trial that is behind the others at the same evaluation."""
    grace: int = Field(1, ge=1)
    """Evaluations that a trial gets before ASHA may stop it."""
    reduction: float = Field(2, gt=1)
    """One trial in this many goes on at each of ASHA's rungs."""
    concurrency: Annotated[int | None, NO_RESULT] = Field(None, ge=1)
    """Trials at once. Default: as many as fit on the cluster or the GPUs; on one machine's CPU, 1."""
    time_limit: Annotated[float | None, NO_RESULT] = Field(None, gt=0)
    """Seconds after which running trials checkpoint and no more start."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Decides the drawn values."""

    @field_validator("space", mode="before")
    @classmethod
    def _dotted(cls, space: Any) -> Any:
        """An override such as tune.space.train.lr=... arrives nested."""
        if not isinstance(space, dict):
            return space
        flat: dict[str, Any] = {}
        for key, value in space.items():
            if isinstance(value, dict) and value and all(isinstance(inner, dict) for inner in value.values()):
                flat |= {f"{key}.{rest}": inner for rest, inner in cls._dotted(value).items()}
            else:
                flat[str(key)] = value
        return flat

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, values in self.space.items():
            if key.split(".")[0] in ("task", "tune", "tracking", "output"):
                raise ValueError(f"{key} belongs to the whole sweep, and cannot be searched")
            if self.search == "grid" and (values.uniform or values.loguniform):
                raise ValueError(f"grid search cannot cover the range of {key}; list its values")
            if self.search == "optuna" and values.grid:
                raise ValueError(f"Optuna chooses its own combinations; make {key} a `choice`")
        if self.count > _MAX_TRIALS:
            raise ValueError(f"the grid has over {_MAX_TRIALS:,} points; set `trials` or make it smaller")
        return self

    def _grids(self) -> dict[str, Sequence[Any]]:
        whole = self.search == "grid"
        return {
            key: range(values.integer[0], values.integer[1] + 1) if values.integer else values.listed
            for key, values in sorted(self.space.items())
            if values.grid or whole
        }

    @property
    def count(self) -> int:
        points = math.prod(map(len, grids.values())) if (grids := self._grids()) else 8
        return min(self.trials or points, points) if len(grids) == len(self.space) else self.trials or points

    def params(self, number: int, history: Sequence[tuple[Params, float]] = ()) -> Params:
        """Those of a trial, from 0. Optuna also looks at earlier trials' parameters and scores, lower being better."""
        if self.search == "optuna":
            return self._ask_optuna(number, history)
        params = {key: values.draw(random.Random(f"{self.seed} {number} {key}")) for key, values in self.space.items()}
        for key, values in self._grids().items():
            number, at = divmod(number, len(values))
            params[key] = values[at]
        return params

    def _ask_optuna(self, number: int, history: Sequence[tuple[Params, float]]) -> Params:
        """The study is rebuilt each time from the trials' folders, which is all that resuming needs."""
        import optuna
        from optuna import distributions as kinds

        def kind(values: Range) -> Any:
            if not values.bounds:  # by position, since a value may be a list or a mapping
                return kinds.CategoricalDistribution(range(len(values.listed)))
            if values.integer:
                return kinds.IntDistribution(*values.bounds)
            return kinds.FloatDistribution(*values.bounds, log=bool(values.loguniform))

        space: Mapping[str, Any] = {key: kind(values) for key, values in self.space.items()}
        lists = {key: values.listed for key, values in self.space.items() if values.listed}
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=self.seed + number)
        study = optuna.create_study(sampler=sampler)
        for params, score in history:
            known = {key: lists[key].index(value) if key in lists else value for key, value in params.items()}
            study.add_trial(optuna.trial.create_trial(params=known, distributions=space, value=score))
        return {key: lists[key][value] if key in lists else value for key, value in study.ask(space).params.items()}
