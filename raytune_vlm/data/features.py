"""The store of frozen image features: one file per distinct image, in a folder per encoder."""

from collections.abc import Mapping, Sequence

import numpy as np
from safetensors.numpy import load, save

from raytune_vlm import storage
from raytune_vlm.data.shards import Shard
from raytune_vlm.errors import RunError

VERSION = 1


class FeatureStore:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def of(cls, cache: str, encoder: str) -> "FeatureStore":
        return cls(storage.join(cache, f"features-v{VERSION}", encoder))

    def _file(self, image: str) -> str:
        return storage.join(self.folder, image[:2], f"{image}.safetensors")

    def _marker(self, shard: Shard) -> str:
        return storage.join(self.folder, "shards", shard.digest)

    def has(self, image: str) -> bool:
        return storage.exists(self._file(image))

    def put(self, image: str, arrays: Mapping[str, np.ndarray]) -> None:
        storage.write(self._file(image), save(dict(arrays)))

    def get(self, image: str) -> dict[str, np.ndarray]:
        try:
            return load(storage.read(self._file(image)))
        except FileNotFoundError:
            raise RunError(f"a feature file is gone; delete {self.folder} and run again to rebuild it") from None

    def uncovered(self, shards: Sequence[Shard]) -> set[str]:
        """The digests of those whose features are not all here."""
        shards = [shard for shard in shards if shard.images]
        stamps = storage.stamps(list(map(self._marker, shards)))
        return {shard.digest for shard, (size, _) in zip(shards, stamps, strict=True) if size is None}

    def mark_covered(self, shard: Shard) -> None:
        storage.write(self._marker(shard), b"")
