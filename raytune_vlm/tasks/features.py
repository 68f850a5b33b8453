"""Fills the feature cache with a task's frozen encoder."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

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

    def write(self, pixels: Mapping[str, Arrays]) -> None:
        for key, features in zip(pixels, self.encode(list(pixels.values())) if pixels else (), strict=True):
            self.store.put(key, features)

    def write_shard(self, shard: Shard, batch_size: int = 4) -> None:
        """In this process, without Ray."""
        images = ShardImages(shard.uri)
        keys = [key for key in images.keys if not self.store.has(key)]
        for at in range(0, len(keys), batch_size):
            self.write({key: self.task.pixels(images.read(key)) for key in keys[at : at + batch_size]})
