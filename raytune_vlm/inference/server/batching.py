"""One thread runs every model. Requests that are waiting for the same one are answered as one batch."""

import functools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raytune_vlm.errors import UserError
from raytune_vlm.inference.inputs import Input, InputReader, Item
from raytune_vlm.inference.predictor import Prediction, Predictor
from raytune_vlm.inference.server.errors import ApiError
from raytune_vlm.lm.drafts import Draft, drafts_of
from raytune_vlm.lm.sampling import GREEDY, Completion, Delta, SamplingParams
from raytune_vlm.models.families import text_config

MAX_BATCH = 64  # answers; a request that asks for more goes alone
_GATHER_SECONDS = 0.01


class Written(NamedTuple):
    """More of an answer. The last has its completion, and whatever the task reads in it."""

    choice: int
    text: str
    completion: Completion | None
    parsed: dict[str, Any]


Event = Written | list[Prediction] | ApiError  # either of the last two ends a job


@dataclass(eq=False)
class Job:
    """`tell` is called on the models' thread. Only a job that `streams` hears of an answer before it is whole."""

    predictor: Predictor
    inputs: Sequence[Input]
    tell: Callable[[Event], Any]
    sampling: SamplingParams = GREEDY
    format: str | None = None
    streams: bool = False
    closed: bool = False  # nobody is listening any more
    heard: bool = False
    items: list[Item] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.inputs) * self.sampling.n

    def read(self, folder: str) -> None:
        predictor = self.predictor
        param = "messages" if predictor.task.writes_text else "inputs"
        try:
            self.items = InputReader(predictor.task, predictor.like, self.format, folder, files=False)(self.inputs)
        except UserError as error:
            code = "context_length_exceeded" if "cannot be made to fit" in str(error) else "invalid_value"
            raise ApiError(str(error).replace(f"{folder}/", ""), param, code) from None
        if any(item.shortened for item in self.items):
            limit = f"{predictor.task.name}.max_length or max_prompt_length"
            raise ApiError(f"they are longer than this model's {limit}", param, "context_length_exceeded")
        if predictor.task.writes_text and (positions := _positions(predictor.task)):
            room = max(positions - self.items[0].sample.row["size"], 1)
            most = min(self.sampling.max_new_tokens or predictor.max_new_tokens, room)
            self.sampling = replace(self.sampling, max_new_tokens=most)

    def drafts(self, item: Item) -> list[Draft]:
        def on_token(delta: Delta) -> None:
            draft, task = drafts[delta.sample], self.predictor.task
            if self.closed:
                draft.cut_short()
            elif (done := draft.completion) or delta.text:
                parsed = task.parsed({**task.reference(item.sample.row), "prediction": done.text}) if done else {}
                self.heard = True
                self.tell(Written(delta.sample, delta.text, done, parsed))

        drafts = drafts_of(self.sampling, item.key, on_token)
        for draft in drafts:
            draft.streams = self.streams
        return drafts


def _positions(task: Any) -> int | None:
    """How many tokens a stock language model can number."""
    config = text_config(task.files.config) if hasattr(task, "lm") else {}
    return config.get("max_position_embeddings") or config.get("n_positions")


def _fail(job: Job, error: Exception) -> None:
    if isinstance(error, UserError):
        error = ApiError(str(error), None, "invalid_value")
    elif not isinstance(error, ApiError):
        logging.getLogger(__name__).error("a request failed", exc_info=error)
        error = ApiError(f"the model failed with {type(error).__name__}; see the server's log", status=500)
    job.tell(error)


def _answer(jobs: Sequence[Job]) -> None:
    """Where a batch fails, each job that can still start again is tried alone, so that one spoils no other."""
    owned = [(job, item) for job in jobs for item in job.items]
    try:
        found = jobs[0].predictor.finish([item for _, item in owned], [job.drafts(item) for job, item in owned])
    except Exception as error:
        again = [job for job in jobs if jobs[1:] and not job.heard and not job.closed]
        for job in (job for job in jobs if job not in again):
            _fail(job, error)
    else:
        again = []
        for job in jobs:
            job.tell([one for (owner, _), one in zip(owned, found, strict=True) if owner is job])
    for job in again:  # out here, the failed batch's tensors have been freed
        _answer([job])


class Batcher:
    """The oldest request decides whose turn it is, so no model starves. Nobody joins a batch that has begun."""

    def __init__(self) -> None:
        self._waiting: list[Job] = []
        self._changed, self._stopped = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="models", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def stop(self) -> None:
        """The thread ends after its batch."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _next(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopped)
            self._changed.wait_for(lambda: self._stopped, _GATHER_SECONDS)
            waiting, batch, size = [job for job in self._waiting if not job.closed], list[Job](), 0
            for job in (job for job in waiting if job.predictor is waiting[0].predictor):
                if batch and (size + job.size) > MAX_BATCH:
                    break
                batch.append(job)
                size += job.size
            self._waiting = [job for job in waiting if job not in batch]
            return batch

    def _run(self) -> None:
        while not self._stopped:
            jobs = self._next()
            try:
                with tempfile.TemporaryDirectory() as folder:
                    if usable := list(filter(functools.partial(_read, folder), jobs)):
                        _answer(usable)
            except OSError as error:  # a full disk must not end the thread
                for job in jobs:
                    _fail(job, error)


def _read(folder: str, job: Job) -> bool:
    try:
        os.mkdir(own := os.path.join(folder, str(id(job))))
        job.read(own)
    except Exception as error:
        _fail(job, error)
        return False
    return True
