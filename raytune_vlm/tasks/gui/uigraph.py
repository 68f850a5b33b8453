"""ShowUI's UI graph: which of a screenshot's tokens look alike, and which of those a layer keeps."""

import functools

import numpy as np


def components(pixels: np.ndarray, rows: int, columns: int, threshold: float, frames: int = 2) -> np.ndarray:
    """Each cell's component, numbered in raster order, from Qwen-VL's [patches, colours * frames * pixels] input."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # An image's frames are copies, so one is enough; and a row at a time stays in the processor's cache.
    cells = pixels.reshape(rows, columns, len(pixels) // (rows * columns) * 3, frames, -1)[:, :, :, 0]
    right, below = np.zeros((2, rows, columns), bool)
    above, line, gap = np.empty((3, columns, cells[0, 0].size), pixels.dtype)

    def close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        difference = np.subtract(a, b, out=gap[: len(a)])
        return frames * np.vecdot(difference, difference) < threshold**2

    for row in range(rows):
        line.reshape(cells.shape[1:])[:] = cells[row]
        right[row, :-1] = close(line[1:], line[:-1])
        if row:
            below[row - 1] = close(line, above)
        above, line = line, above
    starts = np.flatnonzero(right), np.flatnonzero(below)
    edges = np.concatenate(starts), np.concatenate([starts[0] + 1, starts[1] + columns])
    return connected_components(coo_array((np.ones(len(edges[0]), bool), edges), (rows * columns,) * 2), False)[1]


def of_tile(tile: np.ndarray, side: int, threshold: float) -> np.ndarray:
    """The same from SmolVLM's [colours, height, width] input, which becomes `side` rows of as many tokens."""
    cells = tile.reshape(len(tile), side, tile.shape[1] // side, side, -1).transpose(1, 3, 0, 2, 4)
    return components(cells.reshape(side * side, -1), side, side, threshold, frames=1)


@functools.cache
def _spread(size: int, count: int) -> np.ndarray:
    """In torch's float32, as the original: exact arithmetic would pick a neighbour for a few sizes."""
    import torch

    return torch.linspace(0, size - 1, count, dtype=torch.float32).long().numpy()


def kept(labels: np.ndarray, ratio: float, rng: np.random.RandomState | None = None) -> np.ndarray:
    """Whether each cell stays. Members are picked evenly, or with `rng` by chance."""
    sizes = np.bincount(labels)
    members = np.argsort(labels, kind="stable") if rng is None else np.lexsort((rng.random_sample(len(labels)), labels))
    starts, keep = np.cumsum(sizes) - sizes, np.zeros(len(labels), bool)
    for size in np.unique(sizes[sizes > 0]).tolist():
        keep[members[starts[sizes == size, None] + _spread(size, max(size - round(size * ratio), 1))]] = True
    return keep
