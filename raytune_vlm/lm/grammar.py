"""Holds an answer to a JSON Schema, by llguidance."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raytune_vlm.errors import RunError, UserError

if TYPE_CHECKING:
    from raytune_vlm.lm.thoughts import Marks

_AS_TARGETS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # as `json.dumps` writes


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise UserError("decoding to a JSON Schema needs the extra: pip install '.[json]'") from None
    return llguidance


def _value(schema: Mapping[str, Any]) -> str:
    return f"value: %json {json.dumps({**schema, 'x-guidance': _AS_TARGETS})}"


def require_decodable(schema: Mapping[str, Any]) -> None:
    """Raises UserError unless decoding can be held to it. That needs no tokenizer."""
    refused, reasons = _llguidance().LLMatcher.validate_grammar_with_warnings(f"start: value\n{_value(schema)}")
    if refused:
        raise UserError(f"json_schema: decoding cannot be held to it: {reasons[0].splitlines()[0]}")


class Constraint:
    """One answer's way through its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def allowed(self) -> np.ndarray:
        """A flag for each of the tokenizer's tokens."""
        flags = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise RunError(f"json_schema: decoding failed: {self._matcher.get_error().splitlines()[0]}")
        return flags

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """For one tokenizer. Before the JSON there may be a thought, and the white space that a template puts there."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], marks: Marks) -> None:
        self._library, self._words, self._marks = _llguidance(), tokenizer, marks
        from llguidance.hf import from_tokenizer

        self._tokenizer = from_tokenizer(tokenizer, eos_token=list(dict.fromkeys(stop_ids)))
        self._compiled = functools.lru_cache(16)(self._compile)

    def constraint(self, schema: Mapping[str, Any]) -> Constraint:
        return Constraint(self._compiled(json.dumps(schema)).deep_copy())

    def _compile(self, text: str) -> Any:
        require_decodable(schema := json.loads(text))
        marks = self._marks
        opening, closing, lead, trail = map(self._symbols, (marks.opening, marks.closing, marks.lead, marks.trail))
        rules, start = [r"SPACE: /[ \n]{1,2}/", _value(schema)], ["SPACE?"]
        if closing:
            if closing[0].startswith('"'):  # ordinary text, so the thought has to end where that first comes
                rules.append(f"thought[lazy]: /(?s:.*)/ {closing.pop(0)}")
            else:
                rules.append("thought: /(?s:.*)/")
            rest = " ".join(["thought", *closing, "SPACE?"])
            start = [rest] if marks.prompted else ["SPACE?", f"({' '.join(opening)} {rest})?"]
        start += [*[f"({' '.join(lead)} SPACE?)?"] * bool(lead), "value", *[f"({' '.join(trail)})?"] * bool(trail)]
        return self._library.LLMatcher(self._tokenizer, "\n".join([f"start: {' '.join(start)}", *rules]), log_level=0)

    def _symbols(self, mark: str) -> list[str]:
        """A mark in the grammar's terms: special tokens by id, and the rest as text."""
        symbols, ids = [], self._words.encode(mark.strip(), add_special_tokens=False)
        for special, run in itertools.groupby(ids, self._tokenizer.is_special_token):
            if special:
                symbols += [f"<[{token}]>" for token in run]
            elif text := self._words.decode(list(run)):
                symbols.append(json.dumps(text))
        return symbols
