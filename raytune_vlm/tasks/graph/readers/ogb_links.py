"""The splits of an OGB set of links: its edges, and the negatives that they are ranked among."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.readers.ogb_files import integers
from raytune_vlm.tasks.graph.readers.ogb_plain import Raw
from raytune_vlm.tasks.graph.readers.ogb_typed import of_type
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.protocol import Arrays

MAX_PAIRS = 100_000_000  # in a split; each takes 40 bytes here, and then a row of a shard
_ENDS = (("head", "tail"), ("source_node", "target_node"))


def holds_links(given: Any) -> bool:
    return isinstance(given, dict) and ("edge" in given or any(ends[0] in given for ends in _ENDS))


class Split:
    """One split's dictionary. What is taken from it is checked, and what is not stays in `unread`."""

    def __init__(self, given: Mapping[str, Any], where: str, raw: Raw) -> None:
        self.unread, self.where, self.raw = dict(given), where, raw
        self.ends = _ENDS["head" not in given]
        if "edge" not in given and not all(end in given for end in self.ends):
            raise UserError(f"{where} needs `edge`; `source_node` and `target_node`; or `head` and `tail`")
        self.types = [self.unread.pop(f"{end}_type", None) if raw.types else None for end in self.ends]
        if raw.types and ("edge" in given or any(names is None for names in self.types)) and len(raw.types) > 1:
            raise UserError(f"{where}: the graph has several types of node, so it needs `head_type` and `tail_type`")

    def _nodes(self, name: str, side: int, *shape: int | None) -> np.ndarray:
        what, names = f"{self.where}: `{name}`", self.types[side]
        nodes, count = integers(self.unread.pop(name), what, *shape), int(self.raw.nodes[0])
        if names is not None:
            if np.asarray(names, object).shape not in ((), (len(nodes),)):
                raise UserError(f"{self.where}: `{self.ends[side]}_type` must name a type for each of `{name}`")
            return of_type(nodes, names, self.raw.types, what)
        if nodes.size and not 0 <= nodes.min() <= nodes.max() < count:
            raise UserError(f"{self.where} names nodes outside 0 to {count - 1}")
        return nodes

    def _edges(self) -> np.ndarray:
        if "edge" in self.unread:
            return self._nodes("edge", 0, None, 2)
        heads = self._nodes(self.ends[0], 0, None)
        return np.stack([heads, self._nodes(self.ends[1], 1, len(heads))], 1)

    def pairs(self, options: GraphOptions) -> Arrays:
        """The edges and then their negatives. Each side that has negatives of its own is a query."""
        edges = self._edges()
        of_edge, found = np.arange(len(edges)), {"targets": edges}
        if "edge_neg" in self.unread:
            if "relation" in self.unread or len(self.raw.types) > 1:
                raise UserError(f"{self.where}: `edge_neg` has no relations or types; give `head_neg` or `tail_neg`")
            found["targets"] = np.concatenate([edges, self._nodes("edge_neg", 0, None, 2)])
            found["labels"] = (np.arange(len(found["targets"])) < len(edges)).astype(float)[:, None]
        elif sides := [side for side, end in enumerate(self.ends) if f"{end}_neg" in self.unread]:
            found, of_edge = self._queries(edges, sides, options)
        if "relation" in self.unread:
            if not self.raw.has_relations:
                raise UserError(f"{self.where} has relations, but the graph's edges have no edge_reltype")
            found["relations"] = integers(self.unread.pop("relation"), f"{self.where}: `relation`", len(edges))[of_edge]
        return found

    def _queries(self, edges: np.ndarray, sides: list[int], options: GraphOptions) -> tuple[Arrays, np.ndarray]:
        """Their pairs, and which edge each pair is for."""
        kept = np.sort(np.random.RandomState(options.split_seed).permutation(len(edges))[: options.ranked_edges])
        others: list[np.ndarray] = []
        for side in sides:
            width = others[0].shape[1] if others else None
            others.append(self._nodes(f"{self.ends[side]}_neg", side, len(edges), width)[kept])
            if (total := len(sides) * len(kept) * (1 + others[0].shape[1])) > MAX_PAIRS:
                raise UserError(
                    f"{self.where} has {total:,} pairs to score, above the limit of {MAX_PAIRS:,}; "
                    "graph.ranked_edges takes a sample of its edges"
                )
        blocks = np.tile(edges[None, kept, None], (len(sides), 1, 1 + others[0].shape[1], 1))  # [side, edge, pair, 2]
        for block, side, own in zip(blocks, sides, others, strict=True):
            block[:, 1:, side] = own
        queries, place = np.divmod(np.arange(blocks.size // 2), blocks.shape[2])
        found = {"targets": blocks.reshape(-1, 2), "labels": (place == 0).astype(float)[:, None], "queries": queries}
        return found, kept[queries % max(len(kept), 1)]


def frequency_weights(pairs: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """One over the root of how often the head, and the tail, have the relation. Each count starts at 4."""
    total = np.zeros(len(pairs))
    for nodes in pairs.T:
        _, group, counts = np.unique(nodes * (relations.max() + 1) + relations, return_inverse=True, return_counts=True)
        total += 3 + counts[group]
    return total**-0.5
