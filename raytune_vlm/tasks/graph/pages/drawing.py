"""Lays a graph out on a square, and turns it and its walk into the marks of a figure."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy.sparse.csgraph import shortest_path

from raytune_vlm.tasks.graph.graph import LIMIT, MISSING, Graph
from raytune_vlm.tasks.graph.tokenising.walks import Walk
from raytune_vlm.tasks.view import Mark

MAX_NODES, MAX_STEPS = 60, 120  # of a larger graph, only what the start of its walk passes is drawn
_MARGIN, _LANE = 0.06, 0.03  # as shares of the square's side
_ROUNDS, _HINTED = 200, 12


def lay_out(count: int, edges: np.ndarray) -> np.ndarray:
    """[nodes, 2] from 0 to 1, as far apart as they are in the graph: classical scaling, then stress majorisation."""
    linked = np.zeros((count, count))
    linked[edges[:, 0], edges[:, 1]] = 1
    wanted = shortest_path(linked, directed=False, unweighted=True)
    wanted[np.isinf(wanted)] = 0.5 * wanted[np.isfinite(wanted)].max() + 1.5  # between components
    wanted = wanted.clip(max=1.3 * count**0.5)  # so that a long chain curls up and fills the square
    centring = np.eye(count) - 1 / count
    sizes, axes = np.linalg.eigh(-centring @ wanted**2 @ centring / 2)
    points = np.random.RandomState(0).normal(0, 0.05, (count, 2))  # parts the nodes that scaling cannot tell apart
    points[:, : min(count, 2)] += (axes * np.sqrt(sizes.clip(0)))[:, ::-1][:, :2]
    weights = (1 - np.eye(count)) / wanted.clip(1) ** 2
    solve = np.linalg.pinv(np.diag(weights.sum(1)) - weights, 1e-10, hermitian=True)
    for _ in range(_ROUNDS):
        pull = weights * wanted / np.linalg.norm(points[:, None] - points, axis=2).clip(1e-9)
        points = solve @ (np.diag(pull.sum(1)) - pull) @ points
    turns = (np.array([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]]) for a in np.linspace(0, np.pi / 2, 12, False))
    points = min((points @ turn for turn in turns), key=lambda turned: np.ptp(turned, axis=0).max())
    points -= (points.min(0) + points.max(0)) / 2
    return 0.5 + points * (0.5 - _MARGIN) / max(np.abs(points).max(), 1)


class Drawing:
    """A graph, as far as the start of a walk covers it. Its `targets` are drawn in any case."""

    def __init__(self, graph: Graph, walk: Walk, targets: Sequence[int], words: Mapping[int, str]) -> None:
        self.graph, self.walk, self.words = graph, walk, words
        beyond = np.flatnonzero(walk.ranks[walk.nodes] >= MAX_NODES)
        self.steps = int(min(len(walk.nodes), MAX_STEPS + 1, *beyond[:1]))
        self.shown: list[int] = np.union1d(walk.nodes[: self.steps], np.array(targets, np.int64)).tolist()
        self.passed: list[int] = np.setdiff1d(walk.edges[: self.steps], [-1]).tolist()
        self.points = np.zeros((len(graph), 2))
        self.points[self.shown] = lay_out(len(self.shown), np.searchsorted(self.shown, graph.edges[self.passed]))

    @property
    def caption(self) -> str:
        nodes, edges = len(self.graph), len(self.graph.edges)
        if (len(self.shown), len(self.passed)) == (nodes, edges):
            return f"{nodes} node(s), {edges} edge(s)."
        return (
            f"{len(self.shown)} of {nodes} nodes and {len(self.passed)} of {edges} edges: "
            f"a drawing ends after {MAX_NODES} nodes or {MAX_STEPS} steps of the walk."
        )

    def word(self, value: int) -> str:
        return "blank" if value == MISSING else self.words.get(value, "?") if value >= LIMIT else str(value)

    def _hint(self, values: np.ndarray, floats: np.ndarray) -> str:
        texts = [*map(self.word, values[:_HINTED].tolist()), *(f"{value:.4g}" for value in floats[:_HINTED])]
        more = len(values) + len(floats) - len(texts)
        return ", ".join(texts) + f" and {more:,} more" * bool(more)

    def _between(self, tail: int, head: int, lane: int = 0) -> list[float]:
        """From one node to another, so many lanes to the left. A self-loop is a stub."""
        start, end = self.points[tail], self.points[head] - _MARGIN * (tail == head)
        ahead = (end - start) / max(float(np.linalg.norm(end - start)), 1e-9)
        aside = lane * _LANE * np.array([ahead[1], -ahead[0]])
        return np.concatenate([start + aside, end + aside]).clip(0, 1).round(4).tolist()

    def nodes(self, labels: Sequence[str], targets: Collection[int], wrong: Collection[int] = ()) -> list[Mark]:
        return [
            Mark(
                "node",
                self.points[node].round(4).tolist(),
                "prediction" if node in wrong else "target" if node in targets else "context",
                labels[node],
                self._hint(self.graph.node_values[node], self.graph.node_floats[node]),
            )
            for node in self.shown
        ]

    def edges(self, arrows: bool) -> list[Mark]:
        """With `arrows`, a one-way edge is one; beside a walk's arrows it says so in its hint."""
        marks = []
        for edge in self.passed:
            (tail, head), one_way = self.graph.edges[edge], not self.graph.two_way[edge]
            hint = self._hint(self.graph.edge_values[edge], self.graph.edge_floats[edge])
            if one_way and arrows:
                marks.append(Mark("arrow", self._between(tail, head), hint=hint))
            else:
                hint = "; ".join(filter(None, ["one-way" * one_way, hint]))
                marks.append(Mark("line", self._between(tail, head), hint=hint))
        return marks

    def arrows(self, names: Sequence[str]) -> list[Mark]:
        """The walk's steps. One that repeats another runs beside it. `names` are the tokens'."""
        marks, taken = [], Counter[tuple[int, int]]()
        for step in range(1, self.steps):
            tail, head = self.walk.nodes[step - 1 : step + 1].tolist()
            at = self._between(tail, head, taken[tail, head])
            taken[tail, head] += 1
            hint = f"step {step}: {names[self.walk.kinds[step]]}"
            marks.append(Mark("arrow", at, "prediction" if self.walk.edges[step] < 0 else "target", str(step), hint))
        return marks
