"""Graphs a second on one core: our tokeniser against networkx's `eulerize` and `eulerian_circuit`."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from benchmarks.measure import describe_machine, report
from raytune_vlm.data.shards import read_rows
from raytune_vlm.tasks.graph.graph import Graph, from_columns
from raytune_vlm.tasks.graph.tokenising.walks import eulerise
from tests.harness import ready_for

SETS = {"ogbg_molbace": "ogb", "PROTEINS": "tu"}


def networkx_walk(graph: Graph, rng: random.Random) -> tuple[int, int]:
    """The steps of a walk that stops at its last new edge, and of the whole circuits. It makes no tokens."""
    names = rng.sample(range(len(graph)), len(graph))
    whole = nx.Graph()
    whole.add_nodes_from(range(len(graph)))
    whole.add_edges_from((names[a], names[b]) for a, b in graph.edges.tolist())
    steps = circuits = 0
    for nodes in nx.connected_components(whole):
        part = whole.subgraph(nodes).copy()
        circuit = list(nx.eulerian_circuit(nx.eulerize(part), rng.choice(sorted(nodes)))) if len(nodes) > 1 else []
        firsts = {frozenset(edge): at for at, edge in reversed(list(enumerate(circuit, 1)))}
        steps, circuits = steps + 1 + max(firsts.values(), default=0), circuits + 1 + len(circuit)
    return steps, circuits


def timed(function: Callable[[int], Any], items: Sequence[Any], laps: int = 1) -> tuple[float, list[Any]]:
    started = time.process_time()
    results = [function(at) for at in range(laps * len(items))]
    return len(results) / (time.process_time() - started), results


def compare(path: Path, form: str, cache: str) -> None:
    data = {"train": [{"path": str(path), "format": form}], "cache": cache}
    ready = ready_for({"task": "graph", "model": {}, "graph": {"scope": 1024, "max_length": 2048}, "data": data})
    rows = [row for shard in ready.sets["train"][0].shards for row in read_rows(shard.uri).to_pylist()]
    graphs, tokeniser, rng = [from_columns(row)[0] for row in rows], ready.task.collator.tokeniser, random.Random(0)

    def first(at: int) -> int:
        graph = graphs[at % len(rows)]
        doubled, steps = eulerise(graph)
        tokeniser(graph, doubled, np.random.default_rng((0, 0, 0, at)))
        return steps

    def later(at: int) -> int:
        return tokeniser(*from_columns(rows[at % len(rows)]), np.random.default_rng((0, 0, 0, at))).walked

    first(0)
    (first_rate, circuits), (later_rate, steps) = timed(first, rows, 5), timed(later, rows, 5)
    their_rate, theirs = timed(lambda at: networkx_walk(graphs[at], rng), rows)
    their_steps, their_circuits = np.mean(theirs, 0)
    figures = {"graphs": len(rows), "networkx": their_rate, "first_visit": first_rate, "later_epochs": later_rate}
    figures |= {"first_ratio": first_rate / their_rate, "later_ratio": later_rate / their_rate}
    figures |= {"steps": np.mean(steps), "networkx_steps": their_steps, "length_ratio": np.mean(steps) / their_steps}
    report(path.name, figures | {"circuit_ratio": np.mean(circuits) / their_circuits})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder that holds {' and '.join(SETS)}")
    folder = parser.parse_args().data
    describe_machine()
    with tempfile.TemporaryDirectory() as cache:
        for name, form in SETS.items():
            compare(folder / name, form, cache)


if __name__ == "__main__":
    main()
