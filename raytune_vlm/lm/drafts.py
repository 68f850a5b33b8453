"""An answer while it is being written: when it ends, and how much of its text is certain."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raytune_vlm.data.batches import number
from raytune_vlm.lm.grammar import Constraint, Grammars
from raytune_vlm.lm.sampling import GREEDY, Completion, Delta, FinishReason, SamplingParams

if TYPE_CHECKING:
    from raytune_vlm.lm.thoughts import Marks


class Detokeniser:
    """How the answers of a model with a chat template read. `json_schema` is the recipe's."""

    def __init__(self, tokeniser: Any, stop_ids: Sequence[int], json_schema: Mapping[str, Any] | None = None) -> None:
        self.tokeniser, self.stop_ids, self.json_schema = tokeniser, stop_ids, json_schema

    @property
    def marks(self) -> Marks:
        return self.tokeniser.template.dialect.marks

    def text(self, ids: Sequence[int], cut_off: bool) -> str:
        return self.tokeniser.text(ids, cut_off=cut_off)

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokeniser.decode(ids, self.tokeniser.template.dialect.answer_tokens)

    def written(self, ids: Sequence[int]) -> str:
        """With the model's own marks, and any white space at its end, which a stop string may hold."""
        whole = self.tokeniser.tokenizer.decode(ids)
        return (self._decode(ids) + whole[len(whole.rstrip()) :]).lstrip()

    @functools.cached_property
    def media_ids(self) -> list[int]:
        processor = self.tokeniser.processor
        named = (getattr(processor, f"{kind}_token_ids", ()) for kind in ("image", "video"))
        return sorted({one for one in itertools.chain([self.tokeniser.image_id], *named) if one is not None})

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokeniser.tokenizer, self.stop_ids, self.marks)


class Draft:
    """Its caller makes it, a model begins it and adds its tokens, and the caller then takes its `completion`."""

    def __init__(
        self,
        params: SamplingParams = GREEDY,
        record: str = "",
        sample: int = 0,
        on_token: Callable[[Delta], None] | None = None,
    ) -> None:
        self.params, self.sample, self.seed = params, sample, number(json.dumps([params.seed, record, sample]))
        self.ids: list[int] = []
        self.completion: Completion | None = None
        self.constraint: Constraint | None = None
        self.banned: Sequence[int] = ()  # tokens that it may not take
        self.generator: Any = None  # of its random draws, on the model's device
        self.streams = bool(on_token)  # if not, only its last delta has text, which saves decoding at every token
        self._on_token, self._streamed = on_token, ""

    def begin(self, detokeniser: Detokeniser, prompt_tokens: int, max_new_tokens: int, room: int | None = None) -> None:
        """`max_new_tokens` is the default. `room` is how many more tokens the model can hold, where that is limited."""
        self._detokeniser, self._prompt_tokens = detokeniser, prompt_tokens
        wanted = self.params.max_new_tokens or max_new_tokens
        self.limit = wanted if room is None else max(min(wanted, room), 1)
        schema = detokeniser.json_schema if self.params.json_schema is None else self.params.json_schema
        self.constraint = None if schema is None else detokeniser.grammars.constraint(schema)

    def add(self, token: int) -> None:
        self.ids.append(token)
        reader, stops = self._detokeniser, self.params.stop
        ends = token in reader.stop_ids
        written = reader.written(self.ids) if (stops or self.streams) and not ends else ""
        if found := [at for at in map(written.find, stops) if at >= 0]:
            self._finish(reader.marks.readable(written[: min(found)]), "stop")
        elif ends:
            self._finish(reader.text(self.ids[:-1], False), "stop")
        elif len(self.ids) >= self.limit:
            self._finish(reader.text(self.ids, True), "length")
        elif self.constraint:
            self.constraint.add(token)
        if self._on_token:
            done = self.completion
            new = self._unstreamed(done.text if done else self._certain(written) if self.streams else "")
            self._on_token(Delta(self.sample, token, new, done.finish_reason if done else None))

    def cut_short(self) -> None:
        """Of a draft that has begun: its next token is its last."""
        self.limit = 0

    def _finish(self, text: str, reason: FinishReason) -> None:
        self.completion = Completion(text, reason, tuple(self.ids), self._prompt_tokens)

    def _certain(self, written: str) -> str:
        """The beginning of the answer's text that no later token can change."""
        marks, text = self._detokeniser.marks, written.rstrip("\N{REPLACEMENT CHARACTER}")
        spellings = [mark.strip() for mark in (marks.opening, marks.closing, marks.lead, marks.trail)]
        text = before_a_beginning(before_a_beginning(text, self.params.stop).rstrip(), spellings).rstrip()
        return "" if text == spellings[0] else marks.readable(text)  # an empty thought is left out

    def _unstreamed(self, text: str) -> str:
        """A thought that the prompt opened gets its opening mark only if it is cut off, which is too late to stream."""
        start = text.find(self._streamed)
        new = text[start + len(self._streamed) :] if start >= 0 else ""
        self._streamed += new
        return new


class Rollout(Draft):
    """An answer to be trained on. No schema holds it, and it cannot claim an image that the next pass would lack."""

    def begin(self, detokeniser: Detokeniser, prompt_tokens: int, max_new_tokens: int, room: int | None = None) -> None:
        super().begin(detokeniser, prompt_tokens, max_new_tokens, room)
        self.constraint, self.banned = None, detokeniser.media_ids


def before_a_beginning(text: str, strings: Sequence[str]) -> str:
    """Without the longest end that one of the strings could go on from."""
    begun = (size for one in strings for size in range(1, len(one)) if text.endswith(one[:size]))
    return text[: len(text) - max(begun, default=0)]


def drafts_of(params: SamplingParams, record: str, on_token: Callable[[Delta], None] | None = None) -> list[Draft]:
    """Of a prompt's answers. `record` names the prompt, so that its draws do not depend on its batch."""
    return [Draft(params, record, sample, on_token) for sample in range(params.n)]
