"""Writes a walk as tokens: in rows, or flat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from raytune_vlm.tasks.graph.graph import MISSING, Graph
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.vocabulary import (
    CLUSTER,
    EOS,
    INDEX,
    JUMP,
    MAX_CLUSTERS,
    PAD,
    TWO_WAY,
    Vocabulary,
    count_slots,
)
from raytune_vlm.tasks.graph.tokenising.walks import Walk, draw_walk


@dataclass
class Written:
    """A graph along one walk."""

    tokens: np.ndarray  # [positions, slots]
    nodes: np.ndarray  # [positions] the node that a position stands for, or -1
    edges: np.ndarray  # [positions] likewise
    walked: int  # positions before the closing row and the suffix
    walk: Walk
    indices: np.ndarray  # [nodes] the number that the tokens give each

    def first_places(self) -> np.ndarray:
        """[nodes] where each first appears."""
        nodes, places = np.unique(self.nodes, return_index=True)
        return places[nodes >= 0]


def spell(value: float, digits: int) -> str:
    text = np.format_float_positional(value, digits, fractional=False, trim="-")
    return text.replace("0.", ".", 1) if text.lstrip("-").startswith("0.") else text


def most_positions(graph: Graph, doubled: np.ndarray, steps: int, options: GraphOptions) -> int:
    """A length that no walk of this graph exceeds, suffix included."""
    targets = options.target_count
    clusters = MAX_CLUSTERS * (options.objective == "clustering")
    if options.tokens != "flat":
        jumps = 0 if options.type_slot else steps - len(doubled) - int(doubled.sum()) - 1
        return (steps + 1 + jumps if options.tokens == "stacked" else 2 * steps) + targets + clusters
    node, edge = (
        np.array([values.shape[1] + sum(1 + len(spell(x, options.digits)) for x in row) for row in floats], int)
        for values, floats in ((graph.node_values, graph.node_floats), (graph.edge_values, graph.edge_floats))
    )
    attributes = (steps * node.max() if options.placement == "all" else node.sum()) + edge.sum() + edge[doubled].sum()
    return int((steps + targets) * (3 if options.scope_base else 2) + attributes + clusters)


class Tokeniser:
    def __init__(self, options: GraphOptions, vocabulary: Vocabulary) -> None:
        self.options, self.vocabulary = options, vocabulary
        self._node_slots = 1 + len(vocabulary.blanks("node"))
        self.slots = count_slots(options, vocabulary)

    def __call__(
        self,
        graph: Graph,
        doubled: np.ndarray,
        rng: Generator,
        targets: Sequence[int] = (),
        relation: int = MISSING,
        clusters: int = 0,
    ) -> Written:
        """The suffix repeats the `targets`, or lists the tokens of so many `clusters`."""
        walk = draw_walk(graph, doubled, rng)
        if len(targets) == 2 and relation == MISSING and rng.random() < 0.5:
            targets = targets[::-1]
        write = self._flat if self.options.tokens == "flat" else self._rows
        written = write(graph, walk, self._indices(walk.ranks, rng), np.array(targets, np.int64), relation, rng)
        if clusters:
            names, nothing = np.arange(CLUSTER, CLUSTER + clusters), np.full(clusters, -1)
            written.tokens = np.vstack([written.tokens, names[:, None].repeat(self.slots, 1)])
            written.nodes, written.edges = np.append(written.nodes, nothing), np.append(written.edges, nothing)
        return written

    def _indices(self, ranks: np.ndarray, rng: Generator) -> np.ndarray:
        scope = self.options.scope
        if self.options.indices == "random":
            return rng.random(scope).argsort()[ranks]
        return (ranks + int(rng.random() * scope)) % scope if self.options.indices == "cyclic" else ranks

    def _relation(self, relation: int) -> np.ndarray:
        values = np.full((1, len(self.vocabulary.blanks("edge"))), MISSING)
        values[0, 0] = relation
        return self.vocabulary.look_up("edge", values)[0]

    def _rows(
        self, graph: Graph, walk: Walk, indices: np.ndarray, targets: np.ndarray, relation: int, _: Generator
    ) -> Written:
        """A row is a node's number and attributes, then the type and attributes of the step that arrives."""
        vocabulary, split, walked = self.vocabulary, self._node_slots, len(walk.nodes)
        nodes = np.concatenate([walk.nodes, [-1], targets])
        edges = np.full(len(nodes), -1)
        edges[:walked] = walk.edges
        tokens = np.empty((len(nodes), self.slots), np.int64)
        tokens[:, 0] = INDEX + indices[nodes]
        tokens[:, 1:split] = vocabulary.look_up("node", graph.node_values)[nodes]
        if typed := int(self.options.type_slot):
            tokens[:walked, split], tokens[walked:, split] = walk.kinds, TWO_WAY
        by_edge = np.concatenate([vocabulary.look_up("edge", graph.edge_values), vocabulary.blanks("edge")[None]])
        tokens[:, split + typed :] = by_edge[edges]
        tokens[walked] = EOS
        if relation != MISSING:
            tokens[-1, split + typed :] = self._relation(relation)
        if not typed and len(jumps := np.flatnonzero(walk.kinds == JUMP)):  # or they would pass for edges
            if self.options.tokens == "long":
                tokens[jumps, split:] = JUMP
            else:
                tokens, walked = np.insert(tokens, jumps, JUMP, 0), walked + len(jumps)
                nodes, edges = np.insert(nodes, jumps, -1), np.insert(edges, jumps, -1)
        if self.options.tokens == "stacked":
            return Written(tokens, nodes, edges, walked, walk, indices)
        # Each step becomes its edge's row and then its node's. The first has no edge.
        source = np.concatenate([np.arange(1, 2 * walked) // 2, np.arange(walked, len(nodes))])
        tokens, nodes, edges, walked = tokens[source], nodes[source], edges[source], 2 * walked - 1
        tokens[0:walked:2, split:], edges[0:walked:2] = PAD, -1
        tokens[1:walked:2, :split], nodes[1:walked:2] = PAD, -1
        return Written(tokens, nodes, edges, walked, walk, indices)

    def _flat(
        self, graph: Graph, walk: Walk, indices: np.ndarray, targets: np.ndarray, relation: int, rng: Generator
    ) -> Written:
        """Lays the steps out as rows with gaps, then closes the gaps."""
        options, base = self.options, self.options.scope_base or self.options.scope
        if (placement := options.placement) == "mix":
            placement = ("first", "last", "random")[int(3 * rng.random())]
        high, low = np.divmod(indices, base)
        numbers = np.stack([np.where(high, INDEX + base + high - 1, PAD), INDEX + low], 1)
        kinds = np.where((walk.kinds == TWO_WAY) & options.omit_two_way, PAD, walk.kinds)
        kinds[0] = PAD
        on_edge = _carriers(walk.edges, placement, rng)
        if walk.parallel.any():  # a later pass could not say which of the edges it describes
            on_edge |= _carriers(walk.edges, "first", rng) & walk.parallel[walk.edges]
        on_node = _carriers(walk.nodes, placement, rng)
        by_edge = self._attributes("edge", graph.edge_values, graph.edge_floats, rng)[np.where(on_edge, walk.edges, -1)]
        by_node = self._attributes("node", graph.node_values, graph.node_floats, rng)[np.where(on_node, walk.nodes, -1)]
        grid = np.hstack([kinds[:, None], by_edge, numbers[walk.nodes], by_node])
        steps, columns = grid.nonzero()
        suffix = numbers[targets].ravel()
        if relation != MISSING:
            suffix = np.insert(suffix, 2, self._relation(relation)[0])
        tokens = np.concatenate([grid[steps, columns], suffix[suffix != PAD]])
        nodes = np.full(len(tokens), -1)
        nodes[: len(steps)] = np.where(columns == by_edge.shape[1] + 2, walk.nodes[steps], -1)
        return Written(tokens[:, None], nodes, np.full(len(tokens), -1), len(steps), walk, indices)

    def _attributes(self, kind: str, values: np.ndarray, floats: np.ndarray, rng: Generator) -> np.ndarray:
        """[items + 1, tokens] with gaps. The last row is empty."""
        options, ids = self.options, self.vocabulary.ids
        tokens = self.vocabulary.look_up(kind, values)
        if options.ignored_value is not None:
            tokens[values.reshape(tokens.shape) == options.ignored_value] = PAD
        if options.shuffle_attributes:
            tokens = np.take_along_axis(tokens, rng.random(tokens.shape).argsort(1), 1)
        spelt = [
            [
                ids[token]
                for column, value in enumerate(row)
                for token in (f"{kind}#float#{column}", *map("<{}>".format, spell(value, options.digits)))
            ]
            for row in (floats if floats.size else ())
        ]
        width = tokens.shape[1]
        table = np.zeros((len(tokens) + 1, width + max(map(len, spelt), default=0)), np.int64)
        table[:-1, :width] = tokens
        for at, row in enumerate(spelt):
            table[at, width : width + len(row)] = row
        return table


def _carriers(items: np.ndarray, placement: str, rng: Generator) -> np.ndarray:
    """[steps] whether this occurrence of a node or edge carries its attributes."""
    if placement == "all":
        return np.ones(len(items), bool)
    order = rng.random(len(items)).argsort() if placement == "random" else np.arange(len(items))
    order = order[::-1] if placement == "last" else order
    chosen = np.zeros(len(items), bool)
    chosen[order[np.unique(items[order], return_index=True)[1]]] = True
    return chosen
