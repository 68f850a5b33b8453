"""A user's own reward: a function, named by import path, that is called as TRL's `GRPOTrainer` calls it."""

import asyncio
import copy
import functools
import inspect
import json
import math
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.batches import Sample
from raytune_vlm.data.fields import as_list
from raytune_vlm.data.images import decode
from raytune_vlm.errors import UserError
from raytune_vlm.lm.sampling import Completion
from raytune_vlm.settings import plug_in

_IMAGES = ("image", "images")
_OURS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "reference", *_IMAGES)


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that rewards read."""

    global_step: int
    max_steps: int
    epoch: float


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_argument(column: str) -> str:
    return re.sub(r"\W+", "_", column.strip().lower())


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


@dataclass
class Call:
    """Of one function on one group."""

    function: str
    record: str
    count: int
    hint: str = ""  # for a failure that may come of the completions' form
    result: Any = None
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def fault(self, what: str, hint: str = "") -> UserError:
        return UserError(f"objective.rewards: on the record {self.record}, {self.function} {what}{hint}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            hint = self.hint * isinstance(error, TypeError | AttributeError)
            raise self.fault(f"failed with {type(error).__name__}: {error}", hint) from error

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values := [_plain(one) for one in values]) != self.count:
            raise ValueError(f"log_extra got {len(values)} value(s) of '{column}' for {self.count} completion(s)")
        text = json.dumps(values, default=str)
        self.extras[str(column)] = json.loads(text, parse_constant=str)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def rewards(self) -> list[float | None]:
        values = _plain(self.result)
        if not isinstance(values, list | tuple) or len(values) != self.count:
            raise self.fault(f"must return a list of {self.count} number(s), one for each completion: {values!r:.80}")
        values = [_plain(one) for one in values]
        for value in (one for one in values if one is not None):
            if not _is_finite(value):
                raise self.fault(f"returned {value!r:.80}; a reward is a finite number, or None if it does not apply")
        return [None if one is None else float(one) for one in values]


class CustomReward:
    def __init__(self, path: str) -> None:
        self.path, self.function = path, plug_in(path, {}, "reward")
        if not callable(self.function) or inspect.isclass(self.function):
            raise UserError(f"objective.rewards: {path} is not a function")
        parameters = inspect.signature(self.function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self._named, self._needed = [one.name for one in named], [one.name for one in named if one.default is one.empty]
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)

    def require(self, columns: Collection[str]) -> None:
        """Raise UserError if it has an argument that none of the records can fill."""
        known = {*_OURS, *map(_as_argument, columns)}
        for name in (name for name in self._needed if _as_argument(name) not in known):
            raise UserError(
                f"objective.rewards: {self.path} takes `{name}`, and no record has such a column, "
                f"only: {', '.join(columns) or 'none':.300}"
            )

    def call(
        self, record: tuple[str, dict[str, Any]], chat: Sample, completions: Sequence[Completion], state: TrainerState
    ) -> Call:
        """The result is yet to be `awaited`."""
        (name, columns), count = record, len(completions)
        prompt, texts = columns.get("prompt"), [one.text for one in completions]
        is_text = isinstance(prompt, str) and not any(isinstance(one, dict) for one in as_list(prompt))
        form = "a text, as the record's `prompt` is" if is_text else "[{'role': 'assistant', 'content': text}]"
        call = Call(self.path, name, count, f". Each completion is {form}.")
        values = self._columns(columns) | {"prompts": prompt if is_text else json.loads(chat.row["prompt_turns"])}
        arguments: dict[str, Any] = {key: [copy.deepcopy(value) for _ in texts] for key, value in values.items()}
        if any(key in self._named for key in _IMAGES):
            images = [decode(chat.image(key)) for key in chat.row["images"]]
            shown = {"images": images, "image": images[-1] if images else None}
            arguments |= {key: [shown[key]] * count for key in _IMAGES if key in self._named}
        arguments |= {
            "completions": texts if is_text else [[{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": [list(one.token_ids) for one in completions],
            "trainer_state": state,
            "log_extra": call.log_extra,
            "log_metric": call.log_metric,
        }
        with call.blamed():
            call.result = self.function(**{k: v for k, v in arguments.items() if self._takes_all or k in self._named})
        return call

    def _columns(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """With those that it names, whatever their letter case and spacing in the record."""
        lenient = {_as_argument(key): value for key, value in columns.items()}
        named = {name: lenient[_as_argument(name)] for name in self._named if _as_argument(name) in lenient}
        return {**dict.fromkeys(self._needed), **named, **columns}


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a function's client keeps its connections from step to step."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def awaited(calls: Sequence[Call]) -> None:
    """Run those of async functions together, and put their results in place."""

    async def finish(call: Call) -> None:
        with call.blamed():
            call.result = await call.result

    waiting = (call for call in calls if inspect.isawaitable(call.result))
    futures = [asyncio.run_coroutine_threadsafe(finish(call), _event_loop()) for call in waiting]
    try:
        for future in futures:
            future.result()
    finally:
        for future in futures:
            future.cancel()
