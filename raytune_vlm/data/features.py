"""The store of frozen image features: one file per distinct image, in a folder per encoder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.shards import Shard, ShardImages
from raytune_vlm.storage import checksums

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

    def _load(self, image: str) -> dict[str, np.ndarray] | None:
        with suppress(FileNotFoundError, SafetensorError):
            return load(content) if checksums.is_sound(content := storage.read(self._file(image)), True) else None
        return None

    def has(self, image: str) -> bool:
        """Whether its file is there and sound."""
        return self._load(image) is not None

    def put(self, image: str, arrays: Mapping[str, np.ndarray]) -> None:
        storage.write(self._file(image), checksums.sealed(save(dict(arrays), {checksums.KEY: checksums.BLANK})))

    def get(self, image: str) -> dict[str, np.ndarray]:
        if (arrays := self._load(image)) is None:  # without the markers, every file is verified at the next start
            raise checksums.discard(storage.join(self.folder, "shards"), self._file(image))
        return arrays

    def uncovered(self, shards: Sequence[Shard]) -> set[str]:
        """The digests of those whose features are not all here."""
        shards = list({shard.digest: shard for shard in shards if shard.images}.values())
        claims.hold_folder(self.folder)  # any of its images may be one of ours
        claims.note(*map(self._marker, shards))
        if storage.is_local(self.folder):
            return {shard.digest for shard in shards if not self._is_covered(shard)}
        stamps = storage.stamps(list(map(self._marker, shards)))  # asking for each file would slow every start
        return {shard.digest for shard, (size, _) in zip(shards, stamps, strict=True) if size is None}

    def _is_covered(self, shard: Shard) -> bool:
        """A file is read only if its stamp is not the one that it had when it was last found sound."""
        known = checksums.read_json(self._marker(shard)) or {}
        keys = list(known) or (ShardImages(shard.uri).keys if storage.exists(self.folder) else [])
        now = dict(zip(keys, storage.stamps(list(map(self._file, keys))), strict=True))
        if not keys or not all(now[key] == known.get(key) or self.has(key) for key in keys):
            return False
        if now != known:
            with suppress(OSError):  # a cache that is only read still serves
                checksums.write_json(self._marker(shard), now)
        return True

    def mark_covered(self, shard: Shard) -> None:
        """In a store, the marker only names the images, for pruning."""
        keys = ShardImages(shard.uri).keys
        stamps = storage.stamps(list(map(self._file, keys))) if storage.is_local(self.folder) else [[]] * len(keys)
        checksums.write_json(self._marker(shard), dict(zip(keys, stamps, strict=True)))


@dataclass(frozen=True)
class Unencoded:
    """Shards whose features a store has yet to get."""

    store: FeatureStore
    shards: Sequence[Shard]

    def mark_covered(self) -> None:
        for shard in self.shards:
            self.store.mark_covered(shard)
