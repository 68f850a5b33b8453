"""Holds out a share of the training samples, never parting those that are linked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raytune_vlm.data.shards import SampleSet, Shard, read_rows
from raytune_vlm.errors import UserError


def hold_out(
    sets: Sequence[SampleSet], share: float, seed: int, method: str = "hash"
) -> tuple[list[SampleSet], list[SampleSet]]:
    """The training and validation side of each set. An image used by several sets is on one side in all."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    shards = [shard for one in sets for shard in one.shards]
    firsts, others = [], []  # every link of every row, paired with that row's first
    starts = []
    for shard in shards:
        column = read_rows(shard.uri, ["links"])[0].combine_chunks()
        offsets, links = column.offsets.to_numpy(), column.values.to_numpy()
        starts.append(links[offsets[:-1]])
        firsts.append(np.repeat(starts[-1], np.diff(offsets)))
        others.append(links)
    known = np.unique(np.concatenate(others))
    edges = tuple(np.searchsorted(known, np.concatenate(ends)) for ends in (firsts, others))
    count, component = connected_components(coo_array((np.ones(len(edges[0]), bool), edges), (len(known),) * 2))
    if count < 2:
        raise UserError("data.validation_share: all records share an image or a prompt, so none can be held out")
    if method == "rank":
        held = np.random.RandomState(seed).permutation(count) < min(max(round(share * count), 1), count - 1)
    else:
        held = _by_hash(known[np.unique(component, return_index=True)[1]], share, seed)
    masks = {s.uri: held[component[np.searchsorted(known, start)]] for s, start in zip(shards, starts, strict=True)}

    def side(one: SampleSet, wanted: bool) -> SampleSet:
        kept = [(shard, masks[shard.uri] == wanted) for shard in one.shards]
        return SampleSet(tuple(_subset(shard, mask) for shard, mask in kept if mask.any()))

    return [side(one, False) for one in sets], [side(one, True) for one in sets]


def _by_hash(links: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Each component is drawn by its lowest link. A side that would be empty takes the one that came nearest."""
    draws = _mixed(links.astype(np.uint64) ^ _mixed(np.array([seed], np.uint64))) / 2.0**64
    held = draws < share
    held[draws.argmin()], held[draws.argmax()] = True, False
    return held


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def _subset(shard: Shard, mask: np.ndarray) -> Shard:
    sizes = read_rows(shard.uri, ["size"])[0].to_numpy()[mask]
    keep, shortest, longest = np.packbits(mask).tobytes(), int(sizes.min()), int(sizes.max())
    return replace(shard, keep=keep, count=len(sizes), tokens=int(sizes.sum()), shortest=shortest, longest=longest)
