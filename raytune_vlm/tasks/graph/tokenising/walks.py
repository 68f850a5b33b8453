"""Walks that cover every edge.

Which edges to walk twice is settled once for a graph, when it is read. Every visit then draws a new circuit.
"""

from typing import NamedTuple

import numpy as np

from raytune_vlm.tasks.graph.graph import Graph
from raytune_vlm.tasks.graph.tokenising.kernels import kernel
from raytune_vlm.tasks.graph.tokenising.vocabulary import ANOTHER, INWARD, JUMP, OUTWARD, TWO_WAY

_FAR = 1 << 20


class Walk(NamedTuple):
    nodes: np.ndarray  # [steps] the node that each step arrives at
    edges: np.ndarray  # [steps] the edge it came along; -1 at the start and for a jump
    kinds: np.ndarray  # [steps] the token of its type
    ranks: np.ndarray  # [nodes] each node's place in the order of first appearance
    parallel: np.ndarray  # [edges] whether another edge joins the same two nodes


@kernel()
def _incidence(count: int, edges: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Node n touches the edges `chosen[slots[offsets[n] : offsets[n + 1]]]`."""
    offsets = np.zeros(count + 2, np.int64)
    for edge in chosen:
        offsets[edges[edge, 0] + 2] += 1
        offsets[edges[edge, 1] + 2] += 1
    for node in range(count):
        offsets[node + 2] += offsets[node + 1]
    slots = np.zeros(2 * len(chosen), np.int64)
    for at in range(len(chosen)):
        for end in range(2):
            node = edges[chosen[at], end]
            slots[offsets[node + 1]] = at
            offsets[node + 1] += 1
    return offsets, slots


@kernel()
def _search(start: int, edges: np.ndarray, offsets: np.ndarray, slots: np.ndarray, found: np.ndarray) -> None:
    """Breadth first. The rows of `found` become each node's distance, the edge that leads back, and the queue."""
    for node in range(found.shape[1]):
        found[0, node] = _FAR
    found[0, start], found[2, 0] = 0, start
    head, tail = 0, 1
    while head < tail:
        node = found[2, head]
        head += 1
        for slot in range(offsets[node], offsets[node + 1]):
            edge = slots[slot]
            other = edges[edge, 0] + edges[edge, 1] - node
            if found[0, other] == _FAR:
                found[0, other], found[1, other], found[2, tail] = found[0, node] + 1, edge, other
                tail += 1


@kernel()
def _match(distance: np.ndarray) -> np.ndarray:
    """Each node takes the nearest free one; then two pairs swap partners for as long as that shortens them."""
    count = len(distance)
    partner = np.zeros(count, np.int64)
    taken = np.zeros(count, np.int64)
    for a in range(count):
        if not taken[a]:
            best = -1
            for b in range(a + 1, count):
                if not taken[b] and (best < 0 or distance[a, b] < distance[a, best]):
                    best = b
            partner[a], partner[best], taken[best] = best, a, 1
    improved = True
    while improved:
        improved = False
        for a in range(count):
            for c in range(a + 1, count):
                b, d = partner[a], partner[c]
                if b != c and distance[a, c] + distance[b, d] < distance[a, b] + distance[c, d]:
                    partner[a], partner[c], partner[b], partner[d] = c, a, d, b
                    improved = True
    return partner


@kernel("count", "edges")
def _eulerise(count: int, edges: np.ndarray) -> tuple[np.ndarray, int]:
    offsets, slots = _incidence(count, edges, np.arange(len(edges)))
    found, odd, reached = np.zeros((3, count), np.int64), np.zeros(count, np.int64), np.zeros(count, np.int64)
    odds, steps = 0, len(edges)
    for node in range(count):
        if (offsets[node + 1] - offsets[node]) % 2:
            odd[odds] = node
            odds += 1
        if not reached[node]:  # a component, whose first node is a step of its own
            steps += 1
            _search(node, edges, offsets, slots, found)
            for other in range(count):
                reached[other] += found[0, other] < _FAR
    distance = np.zeros((odds, odds), np.int64)
    for a in range(odds):
        _search(odd[a], edges, offsets, slots, found)
        for b in range(odds):
            distance[a, b] = found[0, odd[b]]
    partner, doubled = _match(distance), np.zeros(len(edges), np.bool_)
    for a in range(odds):
        if a < partner[a]:
            _search(odd[a], edges, offsets, slots, found)
            node = odd[partner[a]]
            while node != odd[a]:
                edge = found[1, node]
                doubled[edge] = not doubled[edge]  # an edge on two paths needs no copy
                steps += 1 if doubled[edge] else -1
                node = edges[edge, 0] + edges[edge, 1] - node
    return doubled, steps


@kernel()
def _shuffle(items: np.ndarray, start: int, stop: int, noise: np.ndarray) -> None:
    for at in range(start + 1, stop):
        other = start + int(noise[at] * (at - start + 1))
        items[at], items[other] = items[other], items[at]


@kernel("count", "edges", "flags", "noise")
def _circuits(count: int, edges: np.ndarray, doubled: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hierholzer's algorithm on each component, cut after the last step along a new edge."""
    copies, total = np.arange(2 * len(edges)), len(edges)
    for edge in range(len(edges)):
        if doubled[edge]:
            copies[total] = edge
            total += 1
    offsets, slots = _incidence(count, edges, copies[:total])
    order, tried = np.arange(count), np.zeros(count, np.int64)
    for node in range(count):
        _shuffle(slots, offsets[node], offsets[node + 1], noise)
    _shuffle(order, 0, count, noise[2 * total :])
    used, covered = np.zeros(total, np.bool_), np.zeros(len(edges), np.bool_)
    stack, walk, size = np.zeros((2, total + 1), np.int64), np.zeros((2, total + count), np.int64), 0
    for start in order:
        if tried[start]:
            continue
        stack[0, 0], stack[1, 0] = start, -1
        depth, along, end = 0, -1, size + 1
        while depth >= 0:
            node = stack[0, depth]
            if offsets[node] + tried[node] < offsets[node + 1]:
                copy = slots[offsets[node] + tried[node]]
                tried[node] += 1
                if not used[copy]:
                    used[copy], edge = True, copies[copy]
                    depth += 1
                    stack[0, depth], stack[1, depth] = edges[edge, 0] + edges[edge, 1] - node, edge
            else:
                walk[0, size], walk[1, size] = node, along
                size += 1
                if along >= 0 and not covered[along]:
                    covered[along], end = True, size
                along = stack[1, depth]
                depth -= 1
        size = end
    return walk[0, :size], walk[1, :size]


@kernel("count", "edges", "flags", "numbers", "numbers")
def _describe(
    count: int, edges: np.ndarray, two_way: np.ndarray, nodes: np.ndarray, along: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    offsets, slots = _incidence(count, edges, np.arange(len(edges)))
    pair, parallel = np.arange(len(edges)), np.zeros(len(edges), np.bool_)  # `pair` is the first edge of the same ends
    latest = np.zeros((2, count), np.int64)
    for node in range(count):
        for slot in range(offsets[node], offsets[node + 1]):
            edge = slots[slot]
            other = edges[edge, 0] + edges[edge, 1] - node
            if latest[0, other] != node + 1:
                latest[0, other], latest[1, other] = node + 1, edge
            elif latest[1, other] != edge:
                pair[edge] = latest[1, other]
                parallel[edge] = parallel[pair[edge]] = True
    kinds, ranks = np.zeros(len(nodes), np.int64), np.zeros(count, np.int64)
    seen, joined, walked = np.zeros(count, np.bool_), np.zeros(len(edges), np.bool_), np.zeros(len(edges), np.bool_)
    appeared = 0
    for step in range(len(nodes)):
        node, edge = nodes[step], along[step]
        if not seen[node]:
            seen[node], ranks[node] = True, appeared
            appeared += 1
        if edge < 0:
            kinds[step] = JUMP if step else TWO_WAY
            continue
        kinds[step] = TWO_WAY if two_way[edge] else OUTWARD if edges[edge, 1] == node else INWARD
        if joined[pair[edge]] and not walked[edge]:
            kinds[step] += ANOTHER
        joined[pair[edge]] = walked[edge] = True
    return kinds, ranks, parallel


def eulerise(graph: Graph) -> tuple[np.ndarray, int]:
    """The edges to walk twice, so that every degree is even; and the most steps that a walk can then have."""
    return _eulerise(len(graph), graph.edges)


def draw_walk(graph: Graph, doubled: np.ndarray, rng: np.random.Generator) -> Walk:
    count = len(graph)
    nodes, edges = _circuits(count, graph.edges, doubled, rng.random(4 * len(doubled) + count))
    return Walk(nodes, edges, *_describe(count, graph.edges, graph.two_way, nodes, edges))
