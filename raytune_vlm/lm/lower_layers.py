"""Computes once what a decoder's frozen lower layers make of each sample, and keeps it in the cache."""

import functools
import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from raytune_vlm.data.batches import Arrays, Batch
from raytune_vlm.data.blobs import Blobs, BlobWriter, Place, arrays_in, entry_of
from raytune_vlm.models.tensors import cached_form, upload

_LOOK_AGAIN_SECONDS = 5  # for what other ranks and trials have written


def _segments(batch: Batch, paths: Sequence[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Each row's places up to its last image, which rows often share, and the rest. A key covers all before it."""
    ids = batch.arrays["ids"].flatten()
    ids[batch.arrays.get("image_at", [])] = -1
    for path, images in zip(paths, batch.info["images"], strict=True):
        digest, cut = hashlib.sha256(" ".join(images).encode()), int(np.flatnonzero(ids[path] < 0).max(initial=-1)) + 1
        for places in (part for part in (path[:cut], path[cut:]) if len(part)):
            digest.update(ids[places].tobytes())
            yield digest.hexdigest()[:32], places


class LowerLayers:
    """A batch skips them if all its rows are known. A cache that is damaged, full or read-only only saves less."""

    def __init__(self, layers: Sequence[Any], folder: str) -> None:
        self._writer, self._places = BlobWriter(Blobs(folder)), dict[str, Place]()
        self._listed, self._looked = set[str](), -float("inf")
        self._known: np.ndarray | None = None  # [places, width], for the batch that is running
        self._wanted: dict[str, np.ndarray] = {}  # the places of each of its segments that the cache lacks
        for layer in layers:
            layer.forward = functools.partial(self._forward, layer.forward, layer is layers[-1])

    @contextmanager
    def cached(self, batch: Batch, paths: Sequence[np.ndarray]) -> Iterator[None]:
        """Around the decoder's pass."""
        segments = list(_segments(batch, paths))
        states = {key: arrays["states"] for key in dict(segments) if (arrays := self._read(key))}
        self._wanted = {key: places for key, places in segments if key not in states}
        if not self._wanted:
            first = states[segments[0][0]]
            self._known = np.zeros((batch.arrays["ids"].size, first.shape[1]), first.dtype)
            for key, places in segments:
                self._known[places] = states[key]
        try:
            yield
        finally:
            self._known, self._wanted = None, {}

    def _read(self, key: str) -> Arrays | None:
        if entry := self._writer.pending.get(key):
            return arrays_in(key, entry)
        if key not in self._places and time.monotonic() > self._looked + _LOOK_AGAIN_SECONDS:
            self._note(dict(self._writer.blobs.places(but=self._listed)))
            self._looked = time.monotonic()
        return self._writer.blobs.read(key, self._places[key]) if key in self._places else None

    def _note(self, places: dict[str, Place]) -> None:
        self._places |= places
        self._listed |= {place.blob for place in places.values()}

    def _forward(self, forward: Any, top: bool, hidden: torch.Tensor, *more: Any, **options: Any) -> torch.Tensor:
        if self._known is not None:
            return upload(self._known, hidden.device).view(hidden.dtype).view_as(hidden) if top else hidden
        output = forward(hidden, *more, **options)
        if top and self._wanted:
            rows = cached_form(output.flatten(0, 1))
            entries = {key: entry_of(key, {"states": rows[places]}) for key, places in self._wanted.items()}
            with suppress(OSError):
                self._note(self._writer.add(entries))
        return output

    def flush(self) -> None:
        with suppress(OSError):
            self._note(self._writer.flush())
