"""Fills the feature cache on the ranks that are about to train, which saves starting other processes for it."""

import gc
import time
from collections.abc import Callable

from raytune_vlm.data.features import Unencoded
from raytune_vlm.data.shards import ShardImages
from raytune_vlm.errors import RunError
from raytune_vlm.events import ProgressEvent, Sink
from raytune_vlm.tasks.features import FeatureWriter
from raytune_vlm.tasks.protocol import Placement, TaskEncoder
from raytune_vlm.training.peers import Peers


def encode_on_ranks(
    task: TaskEncoder, placement: Placement, wanted: Unencoded, sink: Sink, stopping: Callable[[], bool]
) -> float | None:
    """Returns the seconds that it took, or None if it was stopped. What was encoded by then is kept."""
    peers, store, began = Peers(), wanted.store, time.perf_counter()
    writer, total = FeatureWriter(task, placement, store), sum(shard.images for shard in wanted.shards)
    tell, done = sink if peers.rank == 0 else lambda event: None, 0
    tell(ProgressEvent("Encoding images", done, total))
    try:
        for shard in wanted.shards:
            images = ShardImages(shard.uri)
            for start in range(0, len(images.keys), peers.world):
                if peers.any(stopping()):
                    return None
                shared = images.keys[start : start + peers.world]
                own = [key for key in shared[peers.rank : peers.rank + 1] if not store.has(key)]
                writer.write({key: task.pixels(images.read(key)) for key in own})
                tell(ProgressEvent("Encoding images", done := done + len(shared), total))
    except OSError as error:
        raise RunError(f"storage failed: {error}") from None
    peers.gather(None)  # every rank's files are written
    peers.on_first(wanted.mark_covered, "writing the cache")
    del writer
    gc.collect()  # the encoder, before the model is built
    return time.perf_counter() - began
