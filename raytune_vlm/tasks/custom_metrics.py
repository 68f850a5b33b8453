"""A user's own metric: a function, named by import path, of all of a split's predictions."""

import copy
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from raytune_vlm.errors import UserError
from raytune_vlm.settings import Settings, module_source, plug_in


class CustomMetric(Settings):
    function: str = Field(pattern=r"^[\w.]+:\w+$")
    """As `package.module:name`. It takes the lines of predictions.jsonl, and returns a number."""
    direction: Literal["min", "max"] = "max"
    """Which way is better."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) else given

    @property
    def name(self) -> str:
        return self.function.partition(":")[2].lower()

    def load(self) -> Callable[..., Any]:
        if not callable(found := plug_in(self.function, {}, "metric")):
            raise UserError(f"eval.metrics: {self.function} is not a function")
        return found

    def source(self) -> str:
        self.load()
        return module_source(self.function)

    def __call__(self, predictions: Sequence[Mapping[str, Any]]) -> float:
        function = self.load()
        try:
            value = function(copy.deepcopy(predictions))
        except Exception as error:
            raise UserError(f"eval.metrics: {self.function} failed with {type(error).__name__}: {error}") from error
        if not isinstance(value, numbers.Real):
            raise UserError(f"eval.metrics: {self.function} must return a number, not {value!r:.80}")
        return float(value)
