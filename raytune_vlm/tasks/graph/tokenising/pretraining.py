"""The tokens that a sequence is asked to predict: each next one, or those under a mask."""

import math

import numpy as np

from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.tokens import Written
from raytune_vlm.tasks.graph.tokenising.vocabulary import EOS, INDEX, MASK, PAD


def next_tokens(written: Written) -> tuple[np.ndarray, np.ndarray]:
    """Places, and [places, slots] of the tokens wanted there. The suffix is neither asked about nor predicted."""
    wanted = np.vstack([written.tokens[1 : written.walked], np.full(written.tokens.shape[1], EOS)])
    return np.arange(written.walked), wanted


def mask(
    written: Written, options: GraphOptions, vocabulary_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Change the tokens in place. Returns the chosen places, what was there, and the places that are now hidden.

    All rows of a node (or, in long rows, of an edge) share one fate, or a second visit would give the answer away.
    """
    nodes, edges = written.nodes[: written.walked], written.edges[: written.walked]
    if options.tokens == "flat":
        places = owners = np.arange(written.walked)
    else:
        places = np.flatnonzero((nodes >= 0) | (edges >= 0))
        owners = np.where(nodes >= 0, nodes, nodes.max() + 1 + edges)[places]
    draw, count = rng.random(), owners.max() + 1
    drawn = {"power": 1 - draw**options.mask_power, "cosine": math.cos(math.pi * draw / 2)}
    ratio = drawn[options.mask_ratio] if isinstance(options.mask_ratio, str) else options.mask_ratio
    chosen = (rng.random(count).argsort() < max(round(ratio * count), 1))[owners]
    places, fates = places[chosen], np.cumsum(options.mask_shares).searchsorted(rng.random(count))[owners[chosen]]
    wanted = written.tokens[places]
    random = INDEX + (rng.random((count, wanted.shape[1])) * (vocabulary_size - INDEX)).astype(np.int64)
    changed = np.select([fates[:, None] == 0, fates[:, None] == 1], [MASK, random[owners[chosen]]], wanted)
    written.tokens[places] = np.where(wanted == PAD, PAD, changed)
    return places, wanted, places[fates < 2]
