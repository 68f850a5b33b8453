"""A user's own reward: a function, named by import path, that is called as TRL's `GRPOTrainer` calls it."""

import asyncio
import copy
import functools
import inspect
import json
import logging
import math
import re
import threading
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.batches import Sample
from raytune_vlm.data.fields import as_list
from raytune_vlm.data.images import decode
from raytune_vlm.errors import UserError
from raytune_vlm.lm.sampling import Completion
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.main_thread import on_main_thread

_MESSAGES = "[{'role': 'assistant', 'content': text}]"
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
class Paid:
    """What a function gave and logged for one group."""

    count: int
    rewards: list[float | None] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values := [_plain(one) for one in values]) != self.count:
            raise ValueError(f"log_extra got {len(values)} value(s) of '{column}' for {self.count} completion(s)")
        self.extras[str(column)] = json.loads(json.dumps(values, default=str), parse_constant=str)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))


@dataclass(frozen=True)
class Call:
    """Of one function on one group."""

    path: str
    record: str
    arguments: dict[str, Any]
    paid: Paid
    form: str  # of a completion, in words

    def _fault(self, what: str) -> UserError:
        return UserError(f"objective.rewards: on the record {self.record}, {self.path} {what}")

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            logging.getLogger(__name__).exception("The reward %s failed.", self.path)
            hint = f". Each completion is {self.form}." * isinstance(error, TypeError | AttributeError)
            raise self._fault(f"failed with {type(error).__name__}: {error}{hint}") from error

    def start(self) -> Future[None] | None:
        """An async function goes on in the background."""
        with self._blamed():
            result = plug_in(self.path, {}, "reward")(**self.arguments)
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(self._finish(result), _event_loop())
        self._take(result)
        return None

    async def _finish(self, pending: Awaitable[Any]) -> None:
        with self._blamed():
            result = await pending
        self._take(result)

    def _take(self, result: Any) -> None:
        count, values = self.paid.count, _plain(result)
        if not isinstance(values, list | tuple) or len(values) != count:
            raise self._fault(f"must return a list of {count} number(s), one for each completion, not {values!r:.80}")
        for value in map(_plain, values):
            if value is not None and not _is_finite(value):
                raise self._fault(f"returned {value!r:.80}; a reward is a finite number, or None if it does not apply")
            self.paid.rewards.append(None if value is None else float(value))


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a function's client keeps its connections from step to step."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _make(calls: Sequence[Call]) -> list[Paid]:
    with ExitStack() as stack:
        futures = []
        for future in filter(None, map(Call.start, calls)):
            stack.callback(future.cancel)
            futures.append(future)
        for future in as_completed(futures):
            future.result()
    return [call.paid for call in calls]


def make_calls(calls: Sequence[Call]) -> list[Paid]:
    """Those of async functions run together."""
    names = " or ".join(dict.fromkeys(call.path for call in calls))
    return on_main_thread(functools.partial(_make, calls), f"objective.rewards: {names}") if calls else []


class CustomReward:
    def __init__(self, path: str) -> None:
        self.path, function = path, plug_in(path, {}, "reward")
        if not callable(function) or inspect.isclass(function):
            raise UserError(f"objective.rewards: {path} is not a function")
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self._named, self._needed = [one.name for one in named], [one.name for one in named if one.default is one.empty]
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        if not self._takes_all and not {"completions", "completion_ids"} & {*self._named}:
            raise UserError(
                f"objective.rewards: {path} takes no `completions`. If it makes a reward, call it in a module of your "
                "own and name the result."
            )

    def require(self, columns: Collection[str]) -> None:
        """Raise UserError if it has an argument that none of the records can fill."""
        known = {*_OURS, *map(_as_argument, columns)}
        for name in (name for name in self._needed if _as_argument(name) not in known):
            raise UserError(
                f"objective.rewards: {self.path} takes `{name}`, and no record has such a column, "
                f"only: {', '.join(columns) or 'none':.300}"
            )

    def call(
        self,
        record: str,
        columns: Mapping[str, Any],
        chat: Sample,
        completions: Sequence[Completion],
        state: TrainerState,
    ) -> Call:
        prompt, texts, paid = columns.get("prompt"), [one.text for one in completions], Paid(len(completions))
        is_text = isinstance(prompt, str) and not any(isinstance(one, dict) for one in as_list(prompt))
        values = self._columns(columns) | {"prompts": prompt if is_text else json.loads(chat.row["prompt_turns"])}
        given: dict[str, Any] = {key: [copy.deepcopy(value) for _ in texts] for key, value in values.items()}
        if wanted := [key for key in _IMAGES if key in self._named]:
            images = [decode(chat.image(key)) for key in chat.row["images"]]
            shown = {"images": images, "image": images[-1] if images else None}
            given |= {key: [shown[key]] * len(texts) for key in wanted}
        given |= {
            "completions": texts if is_text else [[{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": [list(one.token_ids) for one in completions],
            "trainer_state": state,
            "log_extra": paid.log_extra,
            "log_metric": paid.log_metric,
        }
        taken = {key: value for key, value in given.items() if self._takes_all or key in self._named}
        form = "a text, since the record's `prompt` is a text and not a list of messages" if is_text else _MESSAGES
        return Call(self.path, record, taken, paid, form)

    def _columns(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """With those that it names, whatever their letter case and spacing in the record."""
        filled = {_as_argument(key): value for key, value in columns.items() if value is not None}
        named = {name: filled[_as_argument(name)] for name in self._named if _as_argument(name) in filled}
        return {**dict.fromkeys(self._needed), **columns, **named}
