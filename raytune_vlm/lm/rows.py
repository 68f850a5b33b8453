"""Encodes a conversation's answers as few rows of tokens as keep each after the very tokens of its prompt."""

import bisect
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytune_vlm.lm.special_tokens import UNKNOWN
from raytune_vlm.lm.template import Rendered, Span, Template

_TAIL = 32  # characters of a prompt that decide its last token

Encoded = tuple[np.ndarray, np.ndarray]  # token ids, and the characters that each covers


@dataclass
class EncodedRow:
    last: Rendered  # the answer that it ends with
    ids: np.ndarray
    offsets: np.ndarray
    spans: list[Span]  # of all the answers that it trains


class RowEncoder:
    def __init__(self, template: Template) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self._special_ids = [at for at, token in self.tokenizer.added_tokens_decoder.items() if token.special]
        self._last_token = functools.lru_cache(256)(lambda tail: self.encode(tail)[0][-1:].tolist())
        self._adds_space = "".join(self.tokenizer.tokenize("a")) != "a"

    def encode(self, text: str, start: int = 0) -> Encoded:
        """From the character `start` on."""
        text = text[start:]
        spelled = self.template.reveal(text)
        pieces = [text] if spelled == text else re.split(f"({self.template.special.pattern})", text)
        ids: list[int] = []
        offsets, done = [], 0
        for at, piece in enumerate(pieces):  # odd pieces are the template's own special tokens
            encoded: Any = self.tokenizer(
                spelled[done : done + len(piece)],
                add_special_tokens=False,
                return_offsets_mapping=True,
                split_special_tokens=spelled != text and at % 2 == 0,
                verbose=False,
            )
            ids += encoded["input_ids"]
            offsets.append(np.array(encoded["offset_mapping"], int).reshape(-1, 2) + start + done)
            done += len(piece)
        return np.array(ids, int), np.concatenate(offsets)

    def _keeps_prompt(self, ids: np.ndarray, offsets: np.ndarray, answer: Rendered) -> bool:
        """Whether the prompt ends as it does alone. Its last token can merge with the answer's first."""
        end = answer.prompt_end
        count = np.searchsorted(offsets[:, 1], end, "right")
        tail = answer.text[max(end - _TAIL, 0) : end]
        return offsets[count, 0] >= end and ids[count - 1 : count].tolist() == self._last_token(tail)

    def _beginning(self, text: str, end: int, known: EncodedRow) -> tuple[Encoded, int]:
        """The tokens that a text shares with a row, up to a special one; and the character after them."""
        shared = bisect.bisect(range(end), False, key=lambda at: not known.last.text.startswith(text[: at + 1]))
        marks = np.flatnonzero(np.isin(known.ids, self._special_ids) & (known.offsets[:, 1] <= shared))
        count = marks[-1] if len(marks) else 0
        return (known.ids[:count], known.offsets[:count]), int(known.offsets[count, 0]) if count else 0

    def _row(self, answer: Rendered, known: Sequence[EncodedRow]) -> EncodedRow:
        text, end = answer.text, answer.prompt_end
        shared, start = self._beginning(text, end, known[0]) if known else (self.encode(""), 0)
        ids, offsets = map(np.concatenate, zip(shared, self.encode(text, start), strict=True))
        if end < len(text) and not self._keeps_prompt(ids, offsets, answer):
            guard = UNKNOWN * self._adds_space  # takes the space that SentencePiece puts before a text
            own, places = self.encode(guard + text[end:])
            kept = places[:, 1] > len(guard)
            pieces = shared, self.encode(text[:end], start), (own[kept], places[kept] + end - len(guard))
            ids, offsets = map(np.concatenate, zip(*pieces, strict=True))
        return EncodedRow(answer, ids, offsets, list(answer.spans))

    def __call__(self, answers: Sequence[Rendered]) -> list[EncodedRow]:
        """The last answer's row comes first. An earlier answer joins a row that holds it as it is, with its prompt."""
        rows: list[EncodedRow] = []
        for answer in reversed(answers):
            hosts = (row for row in rows if row.last.text.startswith(answer.text))
            if host := next((row for row in hosts if self._keeps_prompt(row.ids, row.offsets, answer)), None):
                host.spans[:0] = answer.spans
            else:
                rows.append(self._row(answer, rows))
        return rows
