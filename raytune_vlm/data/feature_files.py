"""Reads version 1 of the feature cache: a file for each image, and a marker for each shard that they cover."""

from collections.abc import Sequence
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.numpy import load

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.batches import Arrays
from raytune_vlm.data.shards import Shard, ShardImages
from raytune_vlm.storage import checksums


class FeatureFiles:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _file(self, image: str) -> str:
        return storage.join(self.folder, image[:2], f"{image}.safetensors")

    def _marker(self, shard: Shard) -> str:
        return storage.join(self.folder, "shards", shard.digest)

    def load(self, image: str) -> Arrays | None:
        with suppress(FileNotFoundError, SafetensorError):
            return load(content) if checksums.is_sound(content := storage.read(self._file(image)), True) else None
        return None

    def get(self, image: str) -> Arrays:
        if (arrays := self.load(image)) is None:  # without the markers, the next start looks for every file
            with suppress(OSError):
                storage.delete(self._file(image))
            raise checksums.discard(storage.join(self.folder, "shards"), self._file(image))
        return arrays

    def present(self, images: Sequence[str]) -> set[str]:
        if not storage.exists(self.folder):
            return set()
        return {key for key, (size, _) in zip(images, storage.stamps([*map(self._file, images)]), strict=True) if size}

    def mark_covered(self, shard: Shard, images: Sequence[str]) -> None:
        """In a store, where a marker only names the images, for pruning."""
        checksums.write_json(self._marker(shard), {key: [] for key in images})

    def uncovered(self, shards: Sequence[Shard]) -> set[str]:
        """The digests of those whose features are not all here."""
        if not storage.exists(self.folder):
            return {shard.digest for shard in shards}
        claims.hold_folder(self.folder)  # any of its images may be one of ours
        claims.note(*map(self._marker, shards))
        if storage.is_local(self.folder):
            return {shard.digest for shard in shards if not self._is_covered(shard)}
        stamps = storage.stamps(list(map(self._marker, shards)))  # asking for each file would slow every start
        return {shard.digest for shard, (size, _) in zip(shards, stamps, strict=True) if size is None}

    def _is_covered(self, shard: Shard) -> bool:
        """A file is read only if its stamp is not the one that it had when it was last found sound."""
        known = checksums.read_json(self._marker(shard)) or {}
        keys = list(known) or ShardImages(shard.uri).keys
        now = dict(zip(keys, storage.stamps(list(map(self._file, keys))), strict=True))
        if not all(now[key] == known.get(key) or self.load(key) for key in keys):
            return False
        if now != known:
            with suppress(OSError):  # a cache that is only read still serves
                checksums.write_json(self._marker(shard), now)
        return True
