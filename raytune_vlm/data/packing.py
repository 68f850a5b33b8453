"""Lays sequences end to end, storing what they begin with in common only once.

A pack is a prefix tree in depth-first order. Each sequence is a path through it, and the tokens that a path adds to
the pack are consecutive: its chain. Without sharing, every path is one whole chain.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Pack:
    members: list[int] = field(default_factory=list)  # which sequences it holds
    paths: list[np.ndarray] = field(default_factory=list)  # for each, the place in the pack of every token
    reused: list[int] = field(default_factory=list)  # for each, how many tokens were already there
    size: int = 0

    def add(self, member: int, length: int, reused: int) -> None:
        before = self.paths[-1][:reused] if reused else np.empty(0, np.int64)
        self.paths.append(np.concatenate([before, np.arange(self.size, self.size + length - reused)]))
        self.members.append(member)
        self.reused.append(reused)
        self.size += length - reused


def _common(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def largest_pack(budget: int, prefix: int) -> int:
    """Most tokens in a pack whose sequences share `prefix` of them: its branches always get half a budget."""
    return max(budget, prefix + budget // 2)


def pack(
    keys: Sequence[np.ndarray],
    groups: Sequence[int],
    budget: int,
    share: bool,
    mix: bool,
    bundles: Sequence[Sequence[int]] = (),
) -> list[Pack]:
    """Packs of at most `budget` tokens, or `largest_pack` where that shares a long prefix. No sequence is cut.

    `keys` are equal exactly where tokens are. `mix` lets a pack hold several groups. `bundles` divide the sequences
    into those that must be in one pack; by default each is on its own.
    """
    bundles, packs = bundles or [[at] for at in range(len(keys))], list[Pack]()
    if share:
        spelled = [key.tobytes() for key in keys]
        bundles = sorted((sorted(one, key=spelled.__getitem__) for one in bundles), key=lambda one: spelled[one[0]])

    @functools.cache
    def reused(before: int, after: int) -> int:
        return _common(keys[before], keys[after]) if share else 0

    def added(to: Pack, members: Sequence[int]) -> int:
        return sum(len(keys[b]) - reused(a, b) for a, b in itertools.pairwise([to.members[-1], *members]))

    for _, group in itertools.groupby(bundles, key=lambda one: groups[one[0]] if share else one[0]):
        run = list(group)
        first, *others = itertools.chain(*run)
        rest = added(Pack([first]), others)
        current = next((one for one in packs if one.size + added(one, [first]) + rest <= budget), None) if mix else None
        for bundle in run:
            common = reused(current.members[-1], bundle[0]) if current else 0
            if current is None or current.size + added(current, bundle) > largest_pack(budget, common):
                packs.append(current := Pack())
            for member in bundle:
                current.add(member, len(keys[member]), reused(current.members[-1], member) if current.members else 0)
    return packs
