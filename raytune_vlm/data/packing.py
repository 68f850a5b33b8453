"""Lays sequences end to end, storing what they begin with in common only once.

A pack is a prefix tree in depth-first order. Each sequence is a path through it, and the tokens that a path adds to
the pack are consecutive: its chain. Without sharing, every path is one whole chain.
"""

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


def pack(keys: Sequence[np.ndarray], groups: Sequence[int], budget: int, share: bool, mix: bool) -> list[Pack]:
    """Packs of at most `budget` tokens, or `largest_pack` where that shares a long prefix. No sequence is cut.

    `keys` are equal exactly where tokens are. `mix` lets a pack hold several groups.
    """
    order = sorted(range(len(keys)), key=lambda at: keys[at].tobytes()) if share else list(range(len(keys)))
    packs: list[Pack] = []

    def reused(before: int, after: int) -> int:
        return _common(keys[before], keys[after]) if share else 0

    for _, run in itertools.groupby(order, key=lambda at: groups[at] if share else at):
        members = list(run)
        rest = sum(len(keys[b]) - reused(a, b) for a, b in itertools.pairwise(members))
        first = members[0]
        fits = (p for p in packs if p.size + len(keys[first]) - reused(p.members[-1], first) + rest <= budget)
        current = next(fits, None) if mix else None
        for member in members:
            common = reused(current.members[-1], member) if current else 0
            added = len(keys[member]) - common
            if current is None or current.size + added > largest_pack(budget, common):
                current, common = Pack(), 0
                packs.append(current)
            current.add(member, len(keys[member]), common)
    return packs
