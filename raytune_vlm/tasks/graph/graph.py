"""The one shape that every graph format is read into, and its form in a shard."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raytune_vlm.data.shards import number
from raytune_vlm.errors import RecordError

# A categorical value is an integer: itself within ±LIMIT, and above that the hash of a word. A float64 holds either.
LIMIT = 1 << 40
MISSING = -LIMIT
MAX_COLUMNS = 1024
PARTS = ("node_values", "edge_values", "node_floats", "edge_floats")  # a Graph's attributes
_BLANKS = ("", "nan", "n/a", "#n/a", "null")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_TWO_READINGS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_WITH_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. ']\d{3})+),\d+(e[-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(([, ']\d{3})+(\.\d+)?|(\.\d{3}){2,})", re.ASCII)


def word_code(word: str) -> int:
    return LIMIT + (number(word) >> 8)


def words_by_code(words: Iterable[str]) -> dict[int, str]:
    return {word_code(word): word for word in words}


def as_number(value: Any) -> float | None:
    """NaN for a blank, and None for anything else that is not a number."""
    if isinstance(value, dict | list | bytes):
        return None
    text = "" if value is None else str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _BLANKS or value == "NA":  # but `Na` is sodium
        return math.nan
    return float(text) if _NUMBER.fullmatch(text) else {"true": 1.0, "false": 0.0}.get(text)


def _spelling(value: Any) -> str:
    return " ".join(value.lower().replace("\N{MINUS SIGN}", "-").split()) if isinstance(value, str) else ""


def has_decimal_comma(value: Any) -> bool:
    return bool(_WITH_COMMA.fullmatch(text := _spelling(value))) and not _TWO_READINGS.fullmatch(text)


def as_measure(value: Any, what: str, decimal_commas: bool = False) -> float:
    """Where only a number can stand, it may have a decimal comma or its thousands set apart."""
    text = _spelling(value)
    if _TWO_READINGS.fullmatch(text) and ("," in text or decimal_commas):
        readings = f"{text.replace(',', '.')} or {re.sub('[.,]', '', text)}"
        raise RecordError(f"its {what} '{text}' may be {readings}; write numbers as 1234.5, with no other separator")
    if has_decimal_comma(text):
        return float(re.sub(r"[. ']", "", text).replace(",", "."))
    if _GROUPED.fullmatch(text):
        return float(re.sub(r"[, ']" if text.count(".") < 2 else r"\.", "", text))
    if (found := as_number(value)) is None:
        raise RecordError(f"its {what} {value!r:.40} is not a number such as 1234.5")
    return found


def category(value: Any, words: dict[int, str]) -> int:
    """The code of a value, the same for 3, 3.0 and "3". A word is added to `words`."""
    found = as_number(value)
    if found is not None and math.isnan(found):
        return MISSING
    if found is not None and abs(found) < LIMIT and found.is_integer():
        return int(found)
    if isinstance(value, dict | list | bytes) or (found is not None and abs(found) < LIMIT):
        raise RecordError(f"{value!r:.40} is not a category, which is a whole number or a word")
    word = str(value).strip().encode(errors="replace").decode()
    words[word_code(word)] = word
    return word_code(word)


@dataclass(frozen=True)
class Graph:
    edges: np.ndarray  # [edges, 2]; a two-way edge is there once
    two_way: np.ndarray  # [edges]
    node_values: np.ndarray  # [nodes, columns] of categories
    edge_values: np.ndarray
    node_floats: np.ndarray  # [nodes, width]
    edge_floats: np.ndarray

    def __len__(self) -> int:
        return len(self.node_values)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(getattr(self, name).shape[1] for name in PARTS)

    def without_floats(self) -> "Graph":
        return replace(self, node_floats=self.node_floats[:, :0], edge_floats=self.edge_floats[:, :0])

    def with_edges(self, kept: np.ndarray) -> "Graph":
        names = ("edges", "two_way", "edge_values", "edge_floats")
        return replace(self, **{name: getattr(self, name)[kept] for name in names})


def make_graph(count: int, edges: np.ndarray, directed: bool = True, once: bool = False, **attributes: Any) -> Graph:
    """A checked graph. An arc and its reverse with equal attributes become one two-way edge.

    `once` says that an undirected edge is listed once, so that its reverse is a parallel edge.
    """
    if count < 1:
        raise RecordError("the graph has no nodes")
    edges = np.ascontiguousarray(edges, np.int64).reshape(-1, 2)
    if len(edges) and not 0 <= edges.min() <= edges.max() < count:
        wrong = edges[(edges < 0) | (edges >= count)][0]
        raise RecordError(f"an edge names node {wrong}, but the nodes are numbered from 0 to {count - 1}")
    parts = {}
    for name in PARTS:
        rows, floats = count if name.startswith("node") else len(edges), name.endswith("floats")
        given = attributes.get(name)
        part = np.asarray(np.zeros((rows, 0)) if given is None else given, np.float32 if floats else np.int64)
        if len(part) != rows:
            raise RecordError(f"it has {rows} {name[:4]}s, but attributes for {len(part)}")
        if floats and not np.isfinite(part).all():
            raise RecordError(f"a continuous {name[:4]} attribute is missing or not finite")
        if not floats and part.shape[1] > MAX_COLUMNS:
            raise RecordError(f"it has over {MAX_COLUMNS} categorical {name[:4]} attributes; give them as floats")
        parts[name] = part
    graph = Graph(edges, np.ones(len(edges), bool), **parts)
    if not len(edges) or (once and not directed):
        return graph
    kept, paired = _pair_arcs(graph)
    return replace(graph, two_way=paired | (not directed)).with_edges(kept)


def _pair_arcs(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Which arcs stay, and which of them stand for their reverse too. A self-loop is its own reverse."""
    tails, heads = graph.edges.T
    keys = [np.minimum(tails, heads), np.maximum(tails, heads), *graph.edge_values.T, *graph.edge_floats.T]
    order = np.lexsort([tails > heads, *keys])
    starts = np.ones(len(order), bool)
    starts[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    group, backward = np.cumsum(starts) - 1, (tails > heads)[order]
    place = np.arange(len(order)) - np.flatnonzero(starts)[group]  # a group's forward arcs come first
    forwards, backwards = (np.bincount(group, side)[group] for side in (~backward, backward))
    kept, paired = np.empty((2, len(order)), bool)
    kept[order] = ~backward | (place >= 2 * forwards)
    paired[order] = ~backward & (place < backwards)
    return kept, paired | (tails == heads)


@dataclass
class Example:
    """A record: a graph of its own, or a place in a large one."""

    graph: Graph | None = None
    large: str = ""  # the large graph's key in the cache
    labels: np.ndarray | None = None  # [columns], or [nodes, columns]; NaN where missing
    targets: Sequence[int] = ()  # the node or the two that the label is about
    relation: int = MISSING
    negatives: int = 0  # pairs to draw afresh beside this edge at every visit
    query: int = -1  # pairs of one query are ranked against each other
    weight: float = 1.0
    id: str | None = None
    words: dict[int, str] = field(default_factory=dict)
    molecule: bool = False  # its attributes are OGB's atom and bond categories
    notes: Sequence[str] = ()
    unread: dict[str, Any] = field(default_factory=dict)  # its record's other fields
    fields: dict[str, Any] = field(default_factory=dict)  # all of them, as its file has them
    label_names: Sequence[str] = ()  # of the columns of `labels`


def to_columns(graph: Graph, doubled: np.ndarray) -> dict[str, Any]:
    """As bytes, which a loader turns into arrays without visiting each number."""
    integers = (graph.edges, graph.two_way, doubled, graph.node_values, graph.edge_values)
    return {
        "shape": [len(graph), len(graph.edges), *graph.widths],
        "integers": np.concatenate([part.ravel() for part in integers]).astype("<i8").tobytes(),
        "floats": np.concatenate([graph.node_floats.ravel(), graph.edge_floats.ravel()]).astype("<f4").tobytes(),
    }


def from_columns(row: Mapping[str, Any]) -> tuple[Graph, np.ndarray]:
    nodes, edges, *widths = row["shape"]
    integers, floats = np.frombuffer(row["integers"], "<i8"), np.frombuffer(row["floats"], "<f4")
    values = integers[4 * edges :]
    graph = Graph(
        integers[: 2 * edges].reshape(edges, 2),
        integers[2 * edges : 3 * edges] != 0,
        values[: nodes * widths[0]].reshape(nodes, widths[0]),
        values[nodes * widths[0] :].reshape(edges, widths[1]),
        floats[: nodes * widths[2]].reshape(nodes, widths[2]),
        floats[nodes * widths[2] :].reshape(edges, widths[3]),
    )
    return graph, integers[3 * edges : 4 * edges] != 0
