"""The tokens: structure, node numbers and digits, then each column's blank and the values seen in training."""

import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, unquote

import numpy as np

from raytune_vlm.tasks.graph.graph import LIMIT, MISSING, word_code
from raytune_vlm.tasks.graph.settings import GraphOptions

KINDS = ("node", "edge")
MAX_CLUSTERS = 32
CHARACTERS = "0123456789.-"
_STEPS = ["edge_out", "edge_in", "edge_bi"]
_STRUCTURE = ["pad", "mask", "eos", "edge_jump", *_STEPS, *(f"new_{step}" for step in _STEPS)]
PAD, MASK, EOS, JUMP, OUTWARD, INWARD, TWO_WAY = range(7)
ANOTHER = len(_STEPS)  # added to a step's type where it first takes a further edge between two joined nodes
CLUSTER = len(_STRUCTURE)
INDEX = CLUSTER + MAX_CLUSTERS
_COLUMN_BITS = 50


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.ids = {token: at for at, token in enumerate(tokens)}
        self.meanings: dict[int, tuple[str, int, int]] = {}  # a token's kind, column and value
        for at, token in enumerate(tokens):
            if found := re.fullmatch(r"(node|edge)#(-?\d+)(?:#(.*))?", token):
                self.meanings[at] = found[1], int(found[2]), MISSING if found[3] is None else _value(found[3])
        self._tables = {kind: self._table(kind) for kind in KINDS}

    def _table(self, kind: str) -> tuple[np.ndarray, ...]:
        own = [(column, value, at) for at, (of, column, value) in self.meanings.items() if of == kind]
        blanks = np.array([at for _, value, at in own if value == MISSING], np.int64)
        shared = any(column < 0 for column, _, _ in own)
        columns = np.full(len(blanks), -1) if shared else np.arange(len(blanks))
        known = sorted(((column << _COLUMN_BITS) + value, at) for column, value, at in own if value != MISSING)
        keys, ids = np.array([*known, (np.iinfo(np.int64).max, PAD)], np.int64).T.copy()
        return columns << _COLUMN_BITS, keys, ids, blanks

    @classmethod
    def of(
        cls,
        options: GraphOptions,
        widths: Sequence[int],
        seen: Mapping[str, Sequence[Iterable[int]]],
        words: Mapping[int, str],
    ) -> "Vocabulary":
        """`seen` has the values of each column of nodes and of edges."""
        base = min(options.scope_base or options.scope, options.scope)
        tokens = [f"<{name}>" for name in _STRUCTURE] + [f"<cluster_{at}>" for at in range(MAX_CLUSTERS)]
        tokens += [*map(str, range(base)), *(f"{high}*{base}" for high in range(1, -(-options.scope // base)))]
        if options.tokens == "flat":
            tokens += [f"<{character}>" for character in CHARACTERS]
            for kind, width in zip(KINDS, widths[2:], strict=True):
                tokens += [f"{kind}#float#{at}" for at in range(width)]
        tokens += [f"{kind}#{column}" for kind in KINDS for column in range(len(seen[kind]))]
        for kind in KINDS:
            columns = enumerate(seen[kind])
            pairs = {(-1 if options.shared_vocabulary else at, value) for at, values in columns for value in values}
            tokens += [
                f"{kind}#{column}#{value if value < LIMIT else quote(words[value], safe='')}"
                for column, value in sorted(pairs)
                if value != MISSING
            ]
        return cls(tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def blanks(self, kind: str) -> np.ndarray:
        return self._tables[kind][3]

    def look_up(self, kind: str, values: np.ndarray) -> np.ndarray:
        """[items, columns] of tokens. A value that is missing, or was never seen, gets its column's blank."""
        offsets, keys, ids, blanks = self._tables[kind]
        wanted = values.reshape(len(values), len(blanks)) + offsets
        places = keys.searchsorted(wanted)
        return np.where(keys[places] == wanted, ids[places], blanks)

    def to_text(self) -> str:
        return "".join(f"{token} {at}\n" for at, token in enumerate(self.tokens))

    @classmethod
    def from_text(cls, text: str) -> "Vocabulary":
        return cls([line.rpartition(" ")[0] for line in text.splitlines()])


def count_slots(options: GraphOptions, vocabulary: Vocabulary) -> int:
    """The tokens at one position."""
    return 1 if options.tokens == "flat" else 1 + options.type_slot + sum(map(len, map(vocabulary.blanks, KINDS)))


def _value(text: str) -> int:
    return int(text) if re.fullmatch(r"-?\d{1,13}", text) and abs(int(text)) < LIMIT else word_code(unquote(text))
