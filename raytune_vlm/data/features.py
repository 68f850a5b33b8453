"""The store of frozen image features: for each encoder, blobs and a manifest for each shard that they cover."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.batches import Arrays
from raytune_vlm.data.blobs import Blobs, BlobWriter, Place, entry_of
from raytune_vlm.data.feature_files import FeatureFiles
from raytune_vlm.data.plan import WINDOW_SHARDS
from raytune_vlm.data.shards import Shard, ShardImages
from raytune_vlm.storage import checksums

VERSION = 2
_COPIED_AT_ONCE = 64


def _places_in(manifest: str) -> dict[str, Place]:
    return {key: Place(*place) for key, place in (checksums.read_json(manifest) or {}).get("images", {}).items()}


_remembered = functools.lru_cache(4 * WINDOW_SHARDS)(_places_in)


class FeatureStore:
    """What version 1 stored for the same encoder is read where it is."""

    def __init__(self, folder: str) -> None:
        self.folder, self.blobs = folder, Blobs(folder)
        self._files = FeatureFiles(re.sub(rf"/features-v{VERSION}(/[^/?]+(\?.*)?)$", r"/features-v1\1", folder))
        self._damage = storage.join(folder, "damage")  # manifests older than it may name a blob that has been given up

    @classmethod
    def of(cls, cache: str, encoder: str) -> "FeatureStore":
        return cls(storage.join(cache, f"features-v{VERSION}", encoder))

    def _manifest(self, shard: Shard) -> str:
        return storage.join(self.folder, "shards", f"{shard.digest}.json")

    def _find(self, images: Collection[str]) -> dict[str, Place]:
        return {key: place for key, place in self.blobs.places() if key in images}

    def has(self, image: str) -> bool:
        """Whether it is there and sound."""
        place = self._find([image]).get(image)
        return bool(self.blobs.read(image, place) if place else self._files.load(image))

    def put(self, image: str, arrays: Mapping[str, np.ndarray]) -> None:
        """As a blob of its own. For many, use a `BlobWriter`."""
        self.blobs.write({image: entry_of(image, dict(arrays))})

    def get(self, image: str, shard: Shard | None = None) -> Arrays:
        """Without a covered shard that has the image, every blob's index is read."""
        place = _remembered(self._manifest(shard)).get(image) if shard else None
        if arrays := (place and self.blobs.read(image, place)) or self._files.load(image):
            return arrays
        _remembered.cache_clear()  # another job may have built it anew
        place = (_remembered(self._manifest(shard)).get(image) if shard else None) or self._find([image]).get(image)
        if not place:
            return self._files.get(image)
        if arrays := self.blobs.read(image, place):
            return arrays
        with suppress(OSError):
            storage.write(self._damage, b"")
        raise checksums.discard(self.blobs.index(place.blob), self.blobs.file(place.blob))

    def uncovered(self, shards: Sequence[Shard]) -> set[str]:
        """The digests of those whose features are not all here."""
        shards, local = list({one.digest: one for one in shards if one.images}.values()), storage.is_local(self.folder)
        claims.hold_folder(self.folder)  # any of its images may be one of ours
        claims.note(*map(self._manifest, shards))
        (_, damaged), *stamps = storage.stamps([self._damage, *map(self._manifest, shards)])
        left = []
        for shard, (_, written) in zip(shards, stamps, strict=True):
            in_doubt = written is not None and written <= (damaged or 0)  # otherwise, reading each would slow a start
            if written is None or ((local or in_doubt) and not self._is_sound(shard, in_doubt)):
                left.append(shard)
        if left and local and storage.exists(self.folder):  # other shards may have had the same images
            left = self.cover(left)
        return self._files.uncovered(left) if left else set()

    def _is_sound(self, shard: Shard, renew: bool) -> bool:
        """A blob is read only if its stamp is not the one that it had when it was last found sound."""
        manifest = checksums.read_json(self._manifest(shard)) or {"images": {}, "stamps": {}}
        places, known = {key: Place(*place) for key, place in manifest["images"].items()}, manifest["stamps"]
        now = self._stamps(places)
        changed = {key: place for key, place in places.items() if now[place.blob] != known[place.blob]}
        for blob in (damaged := {place.blob for key, place in changed.items() if not self.blobs.read(key, place)}):
            with suppress(OSError):
                storage.delete(self.blobs.index(blob))
        if damaged or not places or not all(size for size, _ in storage.stamps([*map(self.blobs.index, now)])):
            return False
        if changed or renew:
            self._write_manifest(shard, places)
        return True

    def _stamps(self, places: Mapping[str, Place]) -> dict[str, Any]:
        blobs = sorted({place.blob for place in places.values()})
        return dict(zip(blobs, storage.stamps([*map(self.blobs.file, blobs)]), strict=True))

    def _write_manifest(self, shard: Shard, places: Mapping[str, Place]) -> None:
        with suppress(OSError):  # a cache that is only read still serves
            checksums.write_json(self._manifest(shard), {"images": places, "stamps": self._stamps(places)})

    def cover(self, shards: Sequence[Shard]) -> list[Shard]:
        """Write the manifests of those whose images are all in blobs, and return the others."""
        images, left = _images_of(shards), []
        found = self._find({key for keys in images for key in keys})
        for shard, keys in zip(shards, images, strict=True):
            if not all(key in found for key in keys):
                left.append(shard)
            elif keys:
                self._write_manifest(shard, {key: found[key] for key in keys})
        return left

    def mark_covered(self, shard: Shard) -> None:
        self.cover([shard])

    def lacking(self, shards: Sequence[Shard]) -> list[tuple[str, list[str]]]:
        """Each shard's URI with the images to encode from it, none twice.

        Those that version 1 has are left there if they are all of a shard's, and are otherwise copied.
        """
        images = _images_of(shards)
        earlier = self._files.present([key for keys in images for key in keys])
        for at, shard in enumerate(shards if earlier and not storage.is_local(self.folder) else ()):
            if earlier.issuperset(images[at]):  # on a disk, `uncovered` has looked, and found one damaged
                self._files.mark_covered(shard, images[at])
                images[at] = []
        wanted = {key for keys in images for key in keys}
        wanted -= self._find(wanted).keys()
        wanted -= self._copy_files(sorted(wanted & earlier))
        parts = []
        for shard, keys in zip(shards, images, strict=True):
            parts.append((shard.uri, [key for key in keys if key in wanted]))
            wanted.difference_update(keys)
        return [part for part in parts if part[1]]

    def _copy_files(self, images: Sequence[str]) -> set[str]:
        writer, copied = BlobWriter(self.blobs), set[str]()
        for at in range(0, len(images), _COPIED_AT_ONCE):
            some = images[at : at + _COPIED_AT_ONCE]
            pairs = zip(some, storage.for_each(self._files.load, some), strict=True)
            writer.add(entries := {key: entry_of(key, arrays) for key, arrays in pairs if arrays})
            copied.update(entries)
        writer.flush()
        return copied


def _images_of(shards: Sequence[Shard]) -> list[list[str]]:
    return storage.for_each(lambda uri: ShardImages(uri).keys, [shard.uri for shard in shards])


@dataclass(frozen=True)
class Unencoded:
    """Shards whose features a store has yet to get."""

    store: FeatureStore
    shards: Sequence[Shard]

    def mark_covered(self) -> None:
        self.store.cover(self.shards)
