"""Keeps a special token's spelling in users' text from becoming that token."""

import re
from collections.abc import Sequence
from typing import Any

_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # reserved by Unicode for a program's own use
STAND_INS = re.compile(f"[{''.join(_NONCHARACTERS)}]")  # which users' text may therefore not hold
VIDEO = _NONCHARACTERS.pop()  # marks a clip's place in the rendered text
UNKNOWN = _NONCHARACTERS.pop()  # is in no vocabulary, so it merges with nothing


class SpecialTokens:
    def __init__(self, tokenizer: Any, image_token: str | None, kept: Sequence[str]) -> None:
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.all = frozenset({*added, *tokenizer.all_special_tokens, *filter(None, [image_token])})
        self.kept = frozenset(kept)
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.all, key=len, reverse=True))))
        self._disguise = dict(zip(sorted({token[0] for token in self.all}), _NONCHARACTERS, strict=False))

    def hide(self, value: Any) -> Any:
        """Swap the first character of each spelling, so that it is tokenised as ordinary text."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.pattern.sub(lambda m: m[0] if m[0] in self.kept else self._disguise[m[0][0]] + m[0][1:], value)

    def reveal(self, text: str) -> str:
        for first, stand_in in self._disguise.items():
            text = text.replace(stand_in, first)
        return text
