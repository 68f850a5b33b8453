"""Fills the feature cache on the ranks that are about to train, which saves starting other processes for it."""

import gc
import time
from collections.abc import Callable

from raytune_vlm.data.blobs import BlobWriter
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
    encoder, writer = FeatureWriter(task, placement, store), BlobWriter(store.blobs)
    parts = peers.on_first(lambda: store.lacking(wanted.shards), "reading the cache")
    tell, done, total = sink if peers.rank == 0 else lambda event: None, 0, sum(len(keys) for _, keys in parts)
    tell(ProgressEvent("Encoding images", done, total))
    try:
        for uri, keys in parts:
            images = ShardImages(uri)
            for start in range(0, len(keys), peers.world):
                if peers.any(stopping()):
                    writer.flush()
                    return None
                shared = keys[start : start + peers.world]
                own = shared[peers.rank : peers.rank + 1]
                writer.add(encoder.entries({key: task.pixels(images.read(key)) for key in own}))
                tell(ProgressEvent("Encoding images", done := done + len(shared), total))
        writer.flush()
    except OSError as error:
        raise RunError(f"storage failed: {error}") from None
    peers.gather(None)  # every rank's blobs are written
    peers.on_first(wanted.mark_covered, "writing the cache")
    del encoder
    gc.collect()  # before the model is built
    return time.perf_counter() - began
