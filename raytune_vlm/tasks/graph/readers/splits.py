"""Parts a source that has no splits of its own. A side is 0 for train, 1 for validation and 2 for test."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from raytune_vlm.data.shards import number
from raytune_vlm.data.tables import field_name
from raytune_vlm.tasks.graph.settings import GraphOptions

SPLITS = ("train", "validation", "test")
SPELLINGS = {"training": "train", "valid": "validation", "val": "validation", "dev": "validation", "testing": "test"}


def split_name(name: Any) -> str:
    return SPELLINGS.get(field_name(name), field_name(name))


def at_random(count: int, options: GraphOptions) -> np.ndarray:
    bounds = np.rint(np.cumsum(options.split_shares[:2]) * count)
    return bounds.searchsorted(np.random.RandomState(options.split_seed).permutation(count), "right")


def by_content(content: str, options: GraphOptions) -> int:
    """For records that are read apart from each other. Adding or moving one moves no other."""
    draw = number(f"{options.split_seed} {content}") / 2**56
    return int(np.cumsum(options.split_shares[:2]).searchsorted(draw, "right"))


def by_group(groups: Sequence[str], options: GraphOptions) -> np.ndarray:
    """MoleculeNet's rule: the largest groups fill train, then validation, and the rest is the test."""
    members = defaultdict(list)
    for at, group in enumerate(groups):
        members[group].append(at)
    sides, sizes = np.zeros(len(groups), np.int64), [0, 0, 0]
    train, both = np.cumsum(options.split_shares[:2]) * len(groups) + 1e-9
    for places in sorted(members.values(), key=lambda places: (len(places), places[0]), reverse=True):
        grown = sizes[0] + len(places)
        sides[places] = side = 0 if grown <= train else 1 if grown + sizes[1] <= both else 2
        sizes[side] += len(places)
    return sides
