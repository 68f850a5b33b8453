"""Reads tokens back into the graph that they describe."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from raytune_vlm.tasks.graph.graph import MISSING, Graph
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.vocabulary import ANOTHER, EOS, INWARD, JUMP, PAD, TWO_WAY, Vocabulary


@dataclass
class _Attributes:
    values: dict[int, int] = field(default_factory=dict)
    floats: dict[int, str] = field(default_factory=dict)

    def update(self, other: "_Attributes") -> None:
        self.values |= other.values
        self.floats |= other.floats


@dataclass
class _Step:
    index: int = 0
    kind: int = TWO_WAY
    node: _Attributes = field(default_factory=_Attributes)
    edge: _Attributes = field(default_factory=_Attributes)


def _steps(tokens: list[int], vocabulary: Vocabulary) -> list[_Step]:
    """From tokens in flat order: a step's type and edge, then the node's number and attributes."""
    steps: list[_Step] = []
    coming = _Step()
    spelling: tuple[dict[int, str], int] = {}, 0
    for token in tokens:
        text = vocabulary.tokens[token]
        if JUMP <= token <= TWO_WAY + ANOTHER:
            coming.kind = token
        elif text.startswith(("node#", "edge#")):
            owner = steps[-1].node if text.startswith("node") else coming.edge
            if token in vocabulary.meanings:
                _, column, value = vocabulary.meanings[token]
                owner.values[len(owner.values) if column < 0 else column] = value
            else:
                spelling = owner.floats, int(text.rpartition("#")[2])
                owner.floats[spelling[1]] = ""
        elif text.startswith("<"):
            spelling[0][spelling[1]] += text[1]
        elif "*" in text:
            high, base = text.split("*")
            coming.index = int(high) * int(base)
        else:
            coming.index += int(text)
            steps.append(coming)
            coming = _Step()
    return steps


def decode(tokens: np.ndarray, vocabulary: Vocabulary, options: GraphOptions) -> Graph:
    """`tokens` are [positions, slots], without a suffix. Floats come back from flat tokens only."""
    if options.tokens != "flat":
        tokens = np.roll(tokens, -1 - len(vocabulary.blanks("node")), axis=1)
    steps = _steps([token for token in tokens.ravel().tolist() if token not in (PAD, EOS)], vocabulary)
    numbers: dict[int, int] = {}
    nodes: dict[int, _Attributes] = defaultdict(_Attributes)
    between: dict[frozenset[int], list[tuple[int, int, bool, _Attributes]]] = defaultdict(list)
    last = None
    for step in steps:
        node = numbers.setdefault(step.index, len(numbers))
        nodes[node].update(step.node)
        if last is not None and step.kind != JUMP:
            known = between[frozenset((last, node))]
            if not known or step.kind > TWO_WAY:
                kind = step.kind - ANOTHER * (step.kind > TWO_WAY)
                tail, head = (node, last) if kind == INWARD else (last, node)
                known.append((tail, head, kind == TWO_WAY, step.edge))
            elif len(known) == 1:
                known[0][3].update(step.edge)
        last = node
    edges = [edge for known in between.values() for edge in known]
    absent = MISSING if options.ignored_value is None else options.ignored_value
    parts: dict[str, np.ndarray] = {}
    for kind_of, items in (("node", list(nodes.values())), ("edge", [edge[3] for edge in edges])):
        columns, width = len(vocabulary.blanks(kind_of)), max((len(item.floats) for item in items), default=0)
        values = [[item.values.get(column, absent) for column in range(columns)] for item in items]
        floats = [[float(item.floats[column]) for column in range(width)] for item in items]
        parts[f"{kind_of}_values"] = np.array(values, np.int64).reshape(len(items), columns)
        parts[f"{kind_of}_floats"] = np.array(floats, np.float32).reshape(len(items), width)
    ends = np.array([edge[:2] for edge in edges], np.int64).reshape(-1, 2)
    return Graph(ends, np.array([edge[2] for edge in edges], bool), **parts)
