"""Which samples make up each global step: a pure function of the manifests and the seed.

It knows nothing of workers, and any step is found without visiting those before it. Each source is an endless
stream of passes; a pass shuffles the shards, then the samples within each window of shards.
Random numbers come from RandomState, the one generator whose output NumPy promises never to change.
"""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytune_vlm.data.shards import SampleSet, read_rows

WINDOW_SHARDS = 8
_LOOKAHEAD = 16


class Draw(NamedTuple):
    source: int
    shard: int
    row: int
    group: int
    size: int
    shared: int
    seed: tuple[int, ...]  # seed, phase, source and visit: the key of every random choice about this sample


@dataclass(frozen=True)
class PhasePlan:
    """One phase's way through the data."""

    quotas: tuple[int, ...]  # samples an epoch takes from each source
    batch_size: int
    steps: int
    group_size: int = 1
    replacement: bool = False
    shuffle: bool = True

    @property
    def epoch_steps(self) -> int:
        return -(-sum(self.quotas) // self.batch_size)


Course = PhasePlan  # its name in earlier releases


def apportion(total: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Whole numbers in proportion to the weights that add up to `total`."""
    bounds = np.rint(np.cumsum([0, *weights]) / sum(weights) * total).astype(int)
    return tuple(np.diff(bounds).tolist())


class Plan:
    def __init__(self, sets: Sequence[SampleSet], phases: Sequence[PhasePlan], seed: int) -> None:
        self.sets, self.phases, self.seed = list(sets), list(phases), seed
        self._starts = [0, *itertools.accumulate(one.steps for one in phases)]
        self.steps = self._starts[-1]
        self._windows = functools.lru_cache(2 * len(sets))(self._cut_windows)
        self._order = functools.lru_cache(2 * len(sets))(self._order_window)

    def __reduce__(self) -> tuple[type, tuple]:
        return Plan, (self.sets, self.phases, self.seed)

    @classmethod
    def once(cls, sets: Sequence[SampleSet], batch_size: int, limit: float | None = None) -> "Plan":
        """Every sample exactly once, for evaluation; or a fixed random `limit` of them, which as a float is a share."""
        counts = tuple(one.count for one in sets)
        if isinstance(limit, float):
            limit = math.ceil(round(limit * sum(counts), 6))
        quotas = apportion(limit, counts) if limit and limit < sum(counts) else counts
        steps = -(-sum(quotas) // batch_size)
        return cls(sets, [PhasePlan(quotas, batch_size, steps, batch_size, shuffle=quotas != counts)], 0)

    def locate(self, step: int) -> tuple[int, int]:
        """The phase of a step (from 1), and how many of that phase's steps come before it."""
        phase = bisect.bisect_left(self._starts, step) - 1
        return phase, step - 1 - self._starts[phase]

    def phase_steps(self, phase: int) -> range:
        return range(self._starts[phase] + 1, self._starts[phase + 1] + 1)

    def ends_epoch(self, step: int, every: int = 1) -> bool:
        """Whether a step ends its phase, or a multiple of `every` epochs in it."""
        phase, done = self.locate(step)
        return (done + 1) % (every * self.phases[phase].epoch_steps) == 0 or done + 1 == self.phases[phase].steps

    def passes(self, source: int) -> float:
        """How many times, on average, the whole plan visits each sample of a source."""
        drawn = sum(one.quotas[source] * one.steps / one.epoch_steps for one in self.phases)
        return drawn / max(self.sets[source].count, 1)

    def draws(self, step: int) -> list[Draw]:
        phase, done = self.locate(step)
        planned = self.phases[phase]
        epoch, within = divmod(done, planned.epoch_steps)
        left = sum(planned.quotas)
        low, high = within * planned.batch_size, min((within + 1) * planned.batch_size, left)
        draws: list[Draw] = []
        for source, quota in enumerate(planned.quotas):
            if quota:  # each source is spread evenly over the places that earlier sources left free
                start, stop = low * quota // left, high * quota // left
                draws += [self._draw(phase, source, epoch * quota + visit) for visit in range(start, stop)]
                low, high, left = low - start, high - stop, left - quota
        return draws

    def _draw(self, phase: int, source: int, visit: int) -> Draw:
        lap, place = divmod(visit, self.sets[source].count)
        _, starts = self._windows(phase, source, lap)
        window = bisect.bisect_right(starts, place) - 1
        shard, row, group, size, shared = self._order(phase, source, lap, window)[place - starts[window]].tolist()
        return Draw(source, shard, row, group, size, shared, (self.seed, phase, source, visit))

    def _cut_windows(self, phase: int, source: int, lap: int) -> tuple[list[list[int]], list[int]]:
        shards = self.sets[source].shards
        order = list(range(len(shards)))
        if self.phases[phase].shuffle:
            np.random.RandomState([self.seed, phase, source, lap, 0]).shuffle(order)
        windows = [order[at : at + WINDOW_SHARDS] for at in range(0, len(order), WINDOW_SHARDS)]
        return windows, [0, *itertools.accumulate(sum(shards[at].count for at in window) for window in windows)]

    def _order_window(self, phase: int, source: int, lap: int, window: int) -> np.ndarray:
        """[samples, (shard, row, group, size, shared)] in the order they are drawn."""
        planned = self.phases[phase]
        windows, starts = self._windows(phase, source, lap)
        parts = []
        for at in windows[window]:
            shard = self.sets[source].shards[at]
            rows, table = shard.rows(), read_rows(shard.uri, ["group", "size", "shared"])
            parts.append(np.stack([np.full(len(rows), at), rows, *(c.to_numpy()[rows] for c in table.columns)], 1))
        index = np.concatenate(parts)
        rng = np.random.RandomState([self.seed, phase, source, lap, window + 1])
        if planned.shuffle:
            count = len(index)
            index = index[rng.randint(count, size=count) if planned.replacement else rng.permutation(count)]
        members: dict[int, list[int]] = {}
        for place, group in enumerate(index[:, 2].tolist()):
            members.setdefault(group, []).append(place)
        size = min(planned.group_size, planned.batch_size)
        groups = [places[at : at + size] for places in members.values() for at in range(0, len(places), size)]
        if planned.shuffle:
            rng.shuffle(groups)
            if len(groups) < len(index) and np.count_nonzero(planned.quotas) == 1:
                groups = _fit_to_steps(groups, planned.batch_size, starts[window])
        return index[list(itertools.chain.from_iterable(groups))]


def _fit_to_steps(groups: list[list[int]], batch_size: int, offset: int) -> list[list[int]]:
    """Swap nearby groups so that whole ones fill each step: a group cut in two computes its prefix twice."""
    waiting, placed = deque(groups), []
    room = batch_size - offset % batch_size
    while waiting:
        first = waiting.popleft()
        if len(first) > room:
            waiting.appendleft(first[room:])
            first = first[:room]
        placed.append(first)
        room -= len(first)
        if 0 < room <= 2 * _LOOKAHEAD:
            ways: dict[int, tuple[int, ...]] = {0: ()}  # a total, and the earliest groups that reach it
            for at, group in enumerate(itertools.islice(waiting, _LOOKAHEAD)):
                ways = {**{n + len(group): (*way, at) for n, way in ways.items() if n + len(group) <= room}, **ways}
                if room in ways:
                    for chosen in reversed(ways[room]):
                        placed.append(waiting[chosen])
                        del waiting[chosen]
                    room = 0
                    break
        room = room or batch_size
    return placed


def balance(draws: Sequence[Draw], world: int) -> list[list[int]]:
    """Each rank's places in a step, with about equal tokens, keeping groups whole where there are enough."""
    members: dict[int, list[int]] = {}
    for place, draw in enumerate(draws):
        members.setdefault(draw.group, []).append(place)

    def cost(group: list[int]) -> int:
        return draws[group[0]].shared + sum(draws[place].size - draws[place].shared for place in group)

    groups = list(members.values())
    while len(groups) < min(world, len(draws)):
        largest = max(groups, key=len)
        groups.remove(largest)
        groups += [largest[::2], largest[1::2]]
    ranks: list[list[int]] = [[] for _ in range(world)]
    loads = [0] * world
    for group in sorted(groups, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        ranks[lightest] += group
        loads[lightest] += cost(group)
    return [sorted(places) for places in ranks]
