"""Encodes a conversation's answers as few rows of tokens as keep each after the very tokens of its prompt."""

import bisect
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytune_vlm.lm.special_tokens import UNKNOWN
from raytune_vlm.lm.template import Rendered, Span, Template

_TAIL = 32  # characters of a prompt that decide its last token

Encoded = tuple[np.ndarray, np.ndarray]  # token ids, and the characters that each covers


def _joined(*pieces: Encoded) -> Encoded:
    return np.concatenate([ids for ids, _ in pieces]), np.concatenate([offsets for _, offsets in pieces])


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
        tokenize, end = self.tokenizer.tokenize, template.end_tokens[0]
        self._spaces_texts = "".join(tokenize("a")) != "a"  # as SentencePiece does
        self._spaces_pieces = "".join(tokenize(f"{end}a")[1:]) != "a"  # and its legacy form, after a special token too

    def _piece(self, text: str, start: int, continues: bool, plain: bool) -> Encoded:
        """Of a text that stands at `start`. If it `continues` another, it gets no space before it."""
        guard = UNKNOWN * (continues and self._spaces_texts)
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = self.tokenizer(guard + text, split_special_tokens=plain, **options)
        ids, offsets = np.array(encoded["input_ids"], int), np.array(encoded["offset_mapping"], int).reshape(-1, 2)
        kept = offsets[:, 1] > len(guard) if guard else slice(None)
        return ids[kept], offsets[kept] + start - len(guard)

    def encode(self, text: str, start: int = 0, continues: bool = False) -> Encoded:
        """From the character `start` on."""
        spelled = self.template.reveal(text)
        if spelled[start:] == text[start:]:
            return self._piece(text[start:], start, continues, False)
        pieces = []
        for at, piece in enumerate(re.split(f"({self.template.special.pattern})", text[start:])):
            is_text = at % 2 == 0  # the others are the template's own special tokens
            follows = is_text and (not self._spaces_pieces if at else continues)
            pieces.append(self._piece(spelled[start : start + len(piece)], start, follows, is_text))
            start += len(piece)
        return _joined(*pieces)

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
        ids, offsets = _joined(shared, self.encode(text, start))
        if end < len(text) and not self._keeps_prompt(ids, offsets, answer):
            ids, offsets = _joined(shared, self.encode(text[:end], start), self.encode(text, end, continues=True))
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
