"""Fills the feature cache with a task's frozen encoder."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from raytune_vlm.data.blobs import BlobWriter, entry_of
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.shards import Shard, ShardImages
from raytune_vlm.tasks.protocol import Arrays, Placement, TaskEncoder


@dataclass
class FeatureWriter:
    """Its model is built on first use."""

    task: TaskEncoder
    placement: Placement
    store: FeatureStore

    @functools.cached_property
    def encode(self) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        from raytune_vlm.models.gpu import use_gpu

        use_gpu(self.placement.device)
        return self.task.build_encoder(self.placement)

    def entries(self, pixels: Mapping[str, Arrays]) -> dict[str, bytes]:
        """The images' features, ready for a blob."""
        features = self.encode(list(pixels.values())) if pixels else ()
        return {key: entry_of(key, arrays) for key, arrays in zip(pixels, features, strict=True)}

    def write_shard(self, shard: Shard, batch_size: int = 4) -> None:
        """In this process, without Ray."""
        images, writer = ShardImages(shard.uri), BlobWriter(self.store.blobs)
        for _, keys in self.store.lacking([shard]):
            for at in range(0, len(keys), batch_size):
                some = keys[at : at + batch_size]
                writer.add(self.entries({key: self.task.pixels(images.read(key)) for key in some}))
        writer.flush()
