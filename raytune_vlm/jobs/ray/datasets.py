"""The Ray Data pipelines: sources to shards, images to features, and the plan to steps."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from safetensors.numpy import load, save

from raytune_vlm.data.blobs import BLOB_BYTES
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.shards import Shard, ShardImages
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.events import ProgressEvent, Sink
from raytune_vlm.jobs.ray.runtime import Runtime, cores, data_context, model_environment
from raytune_vlm.models.settings import Precision
from raytune_vlm.tasks.features import FeatureWriter
from raytune_vlm.tasks.protocol import Placement, Step, TaskEncoder
from raytune_vlm.tasks.reading import Reading
from raytune_vlm.tasks.steps import StepMaker

OUT_OF_MEMORY = "the GPU ran out of memory; lower scale.micro_batch_tokens, or see docs/reference/training.md"
READ_AHEAD = 16  # most steps in one dataset; a worker holds two datasets
_READ_AHEAD_BYTES = 1 << 27
_IMAGES_A_TASK = 32
_HOLD_SECONDS = 300
_makers: dict[str, Any] = {}
_held: list[tuple[float, Any]] = []


def numbered(numbers: Sequence[int], blocks: int | None = None) -> Any:
    data_context()
    return ray.data.from_items([{"number": n} for n in numbers], override_num_blocks=blocks or len(numbers))


def rows_of(dataset: Any) -> Iterator[dict[str, Any]]:
    """A dataset's rows as they come, with our own errors unwrapped from Ray's."""
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from batch.to_pylist()
    except Exception as error:
        raise explained(error) or error from None


def explained(error: BaseException | None) -> Exception | None:
    while error is not None:
        if type(error) in (UserError, RunError):
            return error  # type: ignore[return-value]
        if type(error).__name__ == "OutOfMemoryError" and type(error).__module__ == "torch":
            return RunError(OUT_OF_MEMORY)
        if type(error) in (OSError, FileNotFoundError, PermissionError):
            return RunError(f"storage failed: {error}")
        error = getattr(error, "cause", None) or error.__cause__
    return None


def build_shards(runtime: Runtime, readings: Sequence[Reading], sink: Sink) -> None:
    runtime.start()
    size = -(-len(readings) // 256)
    parts = [ray.put(readings[at : at + size]) for at in range(0, len(readings), size)]

    def build(row: dict[str, int]) -> dict[str, int]:
        for reading in (part := ray.get(parts[row["number"]])):
            reading.run()
        return {"count": len(part)}

    pool = ray.data.TaskPoolStrategy(cores() if runtime.local else None)
    dataset = numbered(range(len(parts))).map(build, compute=pool)
    list(follow(dataset, "Reading data", len(readings), sink))


def follow(dataset: Any, name: str, total: int, sink: Sink) -> Iterator[dict[str, Any]]:
    """The rows of a dataset, each with a `count` of how much it did."""
    sink(ProgressEvent(name, done := 0, total))
    for row in rows_of(dataset):
        sink(ProgressEvent(name, done := done + row["count"], total))
        yield row


def placed(precision: Precision, threads: int) -> Placement:
    """For a pool's actor. It must build its model on first use, since Ray Data retries a failed constructor."""
    import torch

    torch.set_num_threads(threads)
    return Placement(torch.device("cuda" if ray.get_gpu_ids() else "cpu"), precision)


def on_pool(runtime: Runtime, size: int, task: object, precision: Precision, *more: Any) -> dict[str, Any]:
    """Options for a pool of as many actors as training has workers. It ends with its dataset and frees the GPUs."""
    wanted = runtime.worker_resources()
    actors = max(min(runtime.scale.most * runtime.runs, runtime.room(), size), 1)
    return {
        "compute": ray.data.ActorPoolStrategy(size=actors),
        "fn_constructor_args": (task, precision, wanted["CPU"], *more),
        "num_cpus": wanted["CPU"],
        "num_gpus": wanted.get("GPU", 0),
        "runtime_env": model_environment(),
    }


class _Encoder(FeatureWriter):
    def __init__(self, task: TaskEncoder, precision: Precision, threads: int, store: FeatureStore) -> None:
        super().__init__(task, placed(precision, threads), store)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Any]]:
        _, began = self.encode, time.time()
        entries = self.entries({key: load(pixels) for key, pixels in zip(batch["key"], batch["pixels"], strict=True)})
        return {"key": list(entries), "entry": list(entries.values()), "began": [began] * len(entries)}


def build_features(
    runtime: Runtime, task: TaskEncoder, precision: Precision, store: FeatureStore, shards: Sequence[Shard], sink: Sink
) -> float:
    """Returns the seconds from the first image's encoding to the last, which leaves out starting the actors."""
    if not (lacking := store.lacking(shards)):
        return 0.0
    runtime.start()
    size = _IMAGES_A_TASK
    parts = [{"uri": uri, "keys": keys[at : at + size]} for uri, keys in lacking for at in range(0, len(keys), size)]

    def preprocess(batch: Any) -> Iterator[dict[str, list[Any]]]:
        for part in batch.to_pylist():
            images = ShardImages(part["uri"])
            yield from ({"key": [key], "pixels": [save(task.pixels(images.read(key)))]} for key in part["keys"])

    def write(batch: Any) -> dict[str, list[Any]]:
        store.blobs.write(dict(zip(batch["key"].to_pylist(), batch["entry"].to_pylist(), strict=True)))
        return {"count": [len(batch)], "began": [min(batch["began"].to_pylist())]}

    gpu, total = runtime.device() == "gpu", sum(len(keys) for _, keys in lacking)
    data_context()
    dataset = ray.data.from_items(parts, override_num_blocks=min(len(parts), 4096))
    dataset.context.target_max_block_size = 1 << 25 if gpu else 1 << 23  # small blocks start the encoder early
    loaders = ray.data.TaskPoolStrategy(4 * runtime.scale.most if gpu else runtime.scale.most)
    dataset = dataset.map_batches(preprocess, batch_size=None, batch_format="pyarrow", compute=loaders, num_cpus=0)
    pool = on_pool(runtime, total, task, precision, store)
    dataset = dataset.map_batches(_Encoder, batch_size=4 if gpu else 1, **pool)
    mean = sum(shard.encoded_bytes for shard in shards) // sum(shard.images for shard in shards)
    in_a_blob = min(BLOB_BYTES // (mean + 1) + 1, 1024 if gpu else _IMAGES_A_TASK)  # progress is told a blob at a time
    dataset = dataset.map_batches(write, batch_size=in_a_blob, batch_format="pyarrow", compute=loaders, num_cpus=0)
    began = min(row["began"] for row in follow(dataset, "Encoding images", total, sink))
    return time.time() - began


def _stay_alive() -> None:
    """Ray ends a process that idles for a second unless it owns an object, and a new one imports for several."""
    if not _held or _held[-1][0] < time.monotonic() - _HOLD_SECONDS / 4:
        _held.append((time.monotonic(), ray.put(None)))
        release = threading.Timer(_HOLD_SECONDS, _held.pop, [0])
        release.daemon = True
        release.start()


def _nearby() -> dict[str, Any]:
    """On this node if it takes tasks. One that is about to be preempted does not, and its worker still needs data."""
    node = ray.get_runtime_context().get_node_id()
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)}


def wake_loaders(maker: StepMaker) -> None:
    """Make a step that nobody uses, so that Ray Data and a loader start while the worker loads its model."""
    make_steps(maker, [1], 1, 1, **_nearby()).materialize()


def kept(key: str, shared: Any) -> Any:
    """A loader process keeps its last few makers, and with them their tokenisers and their plans' shuffled windows."""
    if key not in _makers:
        for old in list(_makers)[:-3]:
            del _makers[old]
        _makers[key] = ray.get(shared)
    _stay_alive()
    return _makers[key]


def make_steps(maker: StepMaker, numbers: Sequence[int], loaders: int, blocks: int, **options: Any) -> Any:
    """A dataset of encoded steps. Its tasks reserve no CPU, so workers that fill a node cannot starve them."""
    shared, key = ray.put(maker), maker.key

    def make(row: dict[str, int]) -> dict[str, bytes]:
        return {"step": kept(key, shared)(int(row["number"])).to_bytes()}

    return numbered(numbers, blocks).map(make, compute=ray.data.TaskPoolStrategy(loaders), num_cpus=0, **options)


def stream_steps(maker: StepMaker, numbers: range, loaders: int) -> Iterator[Step]:
    """A worker's steps, in order, made on its own node. Short datasets bound the read-ahead, and make seeking free."""
    here = _nearby()

    def fetch(some: range) -> list[dict[str, bytes]]:
        return list(rows_of(make_steps(maker, some, loaders, min(loaders, len(some)), **here)))

    with ThreadPoolExecutor(1) as thread:
        made: list[dict[str, bytes]] = []
        size = 1
        while numbers:
            coming, numbers = thread.submit(fetch, numbers[:size]), numbers[size:]
            yield from (Step.from_bytes(row["step"]) for row in made)
            made = coming.result()
            size = max(min(2 * size, READ_AHEAD, _READ_AHEAD_BYTES // len(made[-1]["step"])), loaders)
        yield from (Step.from_bytes(row["step"]) for row in made)
