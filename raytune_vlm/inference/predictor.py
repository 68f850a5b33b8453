"""Answers prompts and records in batches."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raytune_vlm.data.settings import Source
from raytune_vlm.errors import UserError
from raytune_vlm.inference.inputs import Input, InputReader, Item
from raytune_vlm.lm.drafts import Draft, drafts_of
from raytune_vlm.lm.sampling import GREEDY, Completion, Delta, SamplingParams
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Placement, Task
from raytune_vlm.training.evaluation import line_of, scoring_model
from raytune_vlm.training.memory import Budget


@dataclass(frozen=True)
class Prediction:
    input: int  # which of the inputs it answers; a record with several questions has several predictions
    completions: Sequence[Completion]  # `n` of them, or none from a model that writes no text
    line: dict[str, Any]  # as in predictions.jsonl

    @property
    def value(self) -> Any:
        """The first answer's text, or whatever else the task predicts."""
        return self.line["prediction"]


class Predictor:
    """It loads the model for the first input that can be used, and keeps it. It serves one call at a time.

    `like` is the training source whose wording prompts follow. `budget` sizes a pass, given the longest sample and
    the most new tokens.
    """

    def __init__(
        self,
        task: Task,
        placement: Placement,
        max_new_tokens: int,
        like: Source | None,
        budget: Callable[[int, int], Budget],
    ) -> None:
        self.task, self.placement, self.max_new_tokens, self.like = task, placement, max_new_tokens, like
        self._budget = budget

    @functools.cached_property
    def model(self) -> TaskModel:
        return scoring_model(self.task, self.placement)

    def predict(
        self,
        inputs: Sequence[Input],
        sampling: SamplingParams | Sequence[SamplingParams] = GREEDY,
        format: str | None = None,
        on_token: Callable[[int, Delta], None] | None = None,
    ) -> list[Prediction]:
        """Predictions in the order of the inputs. `sampling` is for all of them, or a list with an entry for each.

        An input is a `Prompt`, or a record in `format`, which by default is the training source's. `on_token` gets
        each token as it is drawn, after its prediction's place in the result.
        """
        params = [sampling] * len(inputs) if isinstance(sampling, SamplingParams) else sampling
        if len(params) != len(inputs):
            raise UserError(f"there are {len(inputs)} input(s), but sampling settings for {len(params)}")
        if not inputs:
            return []
        with tempfile.TemporaryDirectory() as folder:
            return self.answer(InputReader(self.task, self.like, format, folder)(inputs), params, on_token)

    def answer(
        self,
        items: Sequence[Item],
        params: Sequence[SamplingParams],
        on_token: Callable[[int, Delta], None] | None = None,
    ) -> list[Prediction]:
        """For samples that are read already. `params` has an entry for each input."""
        drafts = [
            drafts_of(params[item.input], item.key, on_token and functools.partial(on_token, at))
            for at, item in enumerate(items)
        ]
        return self.finish(items, drafts)

    @torch.no_grad()
    def finish(self, items: Sequence[Item], drafts: Sequence[Sequence[Draft]]) -> list[Prediction]:
        """For a caller that makes each sample's drafts, to follow them or cut them short."""
        found: dict[int, Prediction] = {}
        longest = max(item.sample.row["size"] for item in items)
        new_tokens = max(len(own) * (own[0].params.max_new_tokens or self.max_new_tokens) for own in drafts)
        budget = self._budget(longest, new_tokens)
        for places in _chunks(items, budget.samples):
            for batch in self.task.collate([items[at].sample for at in places], budget.tokens, False):
                members = [places[member] for member in batch.members]
                request = Request(
                    predict=True, max_new_tokens=self.max_new_tokens, drafts=[drafts[at] for at in members]
                )
                for at, answer in zip(members, self.model(batch, request)[1], strict=True):
                    row, written = items[at].sample.row, [one.completion for one in drafts[at] if one.completion]
                    line = line_of({"id": row["id"], **self.task.reference(row)}, answer, drafts[at])
                    found[at] = Prediction(items[at].input, written, line)
        return [found[at] for at in range(len(items))]


def _chunks(items: Sequence[Item], most: int) -> Iterator[list[int]]:
    """Up to `most` places at a time. Samples that begin alike stay together where they fit."""
    groups: dict[int, list[int]] = {}
    for at, item in enumerate(items):
        groups.setdefault(item.sample.row["group"], []).append(at)
    chunk: list[int] = []
    for some in (group[start : start + most] for group in groups.values() for start in range(0, len(group), most)):
        if len(chunk) + len(some) > most:
            yield chunk
            chunk = []
        chunk += some
    yield chunk
