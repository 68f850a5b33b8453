"""One large graph: its stored form, the subgraph around a target, and pairs of nodes that it does not link."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.tasks.graph.cache.store import open_stored
from raytune_vlm.tasks.graph.graph import MISSING, Graph
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.tokens import most_positions
from raytune_vlm.tasks.graph.tokenising.walks import eulerise
from raytune_vlm.tasks.protocol import Arrays

MAX_NODES = 100_000_000
_TRIES = 10_000
_HUB = 512  # a longer list of neighbours is searched, not scanned


def check_size(count: int, path: str) -> None:
    if count > MAX_NODES:
        raise UserError(f"{path} has {count:,} nodes, above the limit of {MAX_NODES:,} for one graph")


def pair_keys(pairs: np.ndarray, count: int) -> np.ndarray:
    """A number for each pair of nodes, whichever comes first."""
    return pairs[:, :2].min(1) * count + pairs[:, :2].max(1)


def index_graph(graph: Graph, options: GraphOptions, held_out: Sequence[np.ndarray] = ()) -> Arrays:
    """The arrays of a LargeGraph. `held_out` are edges that it lacks, and that evaluation must not call negative."""
    graph = _with_identity(graph, options)
    if not options.use_floats:
        graph = graph.without_floats()
    ends = graph.edges.ravel()
    order = np.lexsort([graph.edges[:, ::-1].ravel(), ends])
    linked = np.unique(pair_keys(graph.edges, len(graph)))
    return {
        **vars(graph),
        "offsets": np.concatenate([[0], np.bincount(ends, minlength=len(graph)).cumsum()]),
        "neighbours": ends[order ^ 1],
        "incident": order // 2,
        "sorted": np.ones(1, bool),  # each node's neighbours are; in an earlier release's arrays they are not
        "linked": linked,
        "held_out": np.unique(np.concatenate([linked[:0], *(pair_keys(pairs, len(graph)) for pairs in held_out)])),
    }


def pack_names(names: Iterable[str]) -> Arrays:
    """End to end, since in an array of texts each takes as much as the longest."""
    encoded = [name.encode(errors="surrogatepass") for name in names]
    return {
        "name_bytes": np.frombuffer(b"".join(encoded), np.uint8),
        "name_starts": np.cumsum([0, *map(len, encoded)]),
    }


def pack_types(types: Mapping[str, range]) -> Arrays:
    """For a heterogeneous graph, whose nodes are numbered one type after another."""
    starts = np.cumsum([0, *map(len, types.values())])
    return {"type_names": np.array(list(types)), "type_starts": starts} if types else {}


def _type_of(arrays: Arrays, node: int) -> int:
    return int(arrays["type_starts"].searchsorted(node, "right")) - 1


def node_name(arrays: Arrays, node: int) -> str:
    if "type_starts" in arrays:
        at = _type_of(arrays, node)
        return f"{arrays['type_names'][at]}:{node - arrays['type_starts'][at]}"
    if "name_starts" not in arrays:
        return str(arrays["names"][node] if "names" in arrays else node)
    return arrays["name_bytes"][slice(*arrays["name_starts"][node : node + 2])].tobytes().decode(errors="surrogatepass")


def _with_identity(graph: Graph, options: GraphOptions) -> Graph:
    if options.identity_block:
        more = list(np.divmod(np.arange(len(graph)), options.identity_block))
    elif options.identity_group is not None:
        if options.identity_group >= graph.widths[0]:
            raise UserError(f"graph.identity_group: the nodes have {graph.widths[0]} categorical column(s)")
        groups = graph.node_values[:, options.identity_group]
        order = groups.argsort(kind="stable")
        more = [(np.arange(len(graph)) - groups[order].searchsorted(groups[order]))[order.argsort()]]
    else:
        return graph
    return replace(graph, node_values=np.column_stack([graph.node_values, *more]))


def _holds(keys: np.ndarray, key: int) -> bool:
    place = keys.searchsorted(key)
    return bool(place < len(keys) and keys[place] == key)


def _lowest(draws: np.ndarray, count: int) -> np.ndarray:
    """Their places, in order."""
    if len(draws) <= max(count, _HUB) or count < 0:
        return draws.argsort()[:count]
    places = draws.argpartition(count)[:count]
    return places[draws[places].argsort()]


class LargeGraph:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.graph = Graph(**{field.name: arrays[field.name] for field in fields(Graph)})

    def _around(self, node: int, name: str = "neighbours") -> np.ndarray:
        offsets = self.arrays["offsets"]
        return self.arrays[name][offsets[node] : offsets[node + 1]]

    def _distinct(self, node: int) -> np.ndarray:
        near = self._around(node)
        return near[np.diff(near, prepend=-1) != 0] if len(near) > _HUB and "sorted" in self.arrays else np.unique(near)

    def _towards(self, node: int, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its neighbours and the edges to them; of a hub, only those among `nodes`."""
        near, edges = self._around(node), self._around(node, "incident")
        if len(near) <= _HUB or "sorted" not in self.arrays:
            return near, edges
        starts = near.searchsorted(nodes)
        counts = near.searchsorted(nodes, "right") - starts
        places = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return near[places], edges[places]

    def subgraph(
        self, targets: Sequence[int], options: GraphOptions, rng: np.random.Generator
    ) -> tuple[Graph, np.ndarray, list[int], int]:
        """A sampled neighbourhood without any edge between two targets; its doubled edges, targets and length."""
        depth, fan_out = options.neighbours[int(rng.random() * len(options.neighbours))]
        roots = list(dict.fromkeys(targets))
        chosen, frontier = dict.fromkeys(roots), roots
        for _ in range(depth):
            before = len(chosen)
            for node in frontier:
                near = self._distinct(node)
                for root in roots if node in roots else ():  # or an edge would have one neighbour fewer than a non-edge
                    near = near[near != root]
                chosen.update(dict.fromkeys(near[_lowest(rng.random(len(near)), fan_out)].tolist()))
            frontier = list(chosen)[before : options.scope]
        nodes, local = np.array(list(chosen)[: options.scope]), [roots.index(target) for target in targets]
        while True:
            graph = self._induced(nodes)
            if len(local) == 2:
                graph = graph.with_edges(pair_keys(graph.edges, len(graph)) != local[1])
            doubled, steps = eulerise(graph)
            if (length := most_positions(graph, doubled, steps, options)) <= options.max_length:
                return graph, doubled, local, length
            if len(nodes) == len(roots):
                raise RecordError(f"its target alone takes {length} positions, above graph.max_length")
            nodes = nodes[: max(3 * len(nodes) // 4, len(roots))]

    def _induced(self, nodes: np.ndarray) -> Graph:
        order = nodes.argsort()
        others, edges = map(np.concatenate, zip(*(self._towards(node, nodes) for node in nodes), strict=True))
        inside = nodes[order][nodes[order].searchsorted(others).clip(max=len(nodes) - 1)] == others
        part = self.graph.with_edges(np.unique(edges[inside]))
        ends = order[nodes[order].searchsorted(part.edges)]
        return replace(part, edges=ends, node_values=part.node_values[nodes], node_floats=part.node_floats[nodes])

    def _like(self, node: int) -> range:
        """The nodes of its type. A negative of any other would be told by that alone."""
        if "type_starts" not in self.arrays:
            return range(len(self.graph))
        return range(*self.arrays["type_starts"][_type_of(self.arrays, node) :][:2])

    def negative(
        self, edge: Sequence[int], relation: int, local: bool, rng: np.random.Generator, evaluating: bool = False
    ) -> tuple[list[int], int]:
        """A pair and relation that is no edge. Training knows nothing of the held-out edges, even to avoid them."""
        count, choices = len(self.graph), [self._like(node) for node in edge]
        known = [self.arrays[name] for name in ("linked", "held_out")[: 1 + evaluating]]
        for _ in range(_TRIES):
            choice, *draws = rng.random(3)
            pair = [nodes[int(draw * len(nodes))] for nodes, draw in zip(choices, draws, strict=True)]
            part = int(choice * (2 if relation == MISSING else 3))
            if local and part == 2:
                relations = self.arrays["relations"]
                other = int(relations[int(draws[0] * len(relations))])
                between = self._around(edge[0], "incident")[self._around(edge[0]) == edge[1]]
                if other not in self.graph.edge_values[between, 0] and other != relation:
                    return list(edge), other
                continue
            if local:
                pair[part] = edge[part]
            if pair[0] != pair[1] and not any(_holds(keys, min(pair) * count + max(pair)) for keys in known):
                return pair, relation
        raise UserError("nearly all of the graph's nodes are linked, so no negative pair was found")


def open_large(cache: str, key: str) -> LargeGraph:
    return LargeGraph(open_stored(cache, key).arrays)
