"""What a pod needs of its node: cores, memory, shared memory and scratch disk, as in docs/reference/cluster.md."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from raytune_vlm.models.footprint import Footprint
from raytune_vlm.models.settings import Device
from raytune_vlm.recipe import Recipe
from raytune_vlm.training.memory import Memory, with_rollouts
from raytune_vlm.training.settings import ScaleSettings

GIB = 1 << 30
WORKER_CPUS, _LOADERS = 4, 2
_PROCESS, _LOADER, _RAY, _DISK = 6 * GIB, 2 * GIB, 4 * GIB, 20 * GIB  # the disk is for logs and spilled objects
_UNKNOWN = 32 * GIB  # for a worker whose model has no known size
_SAMPLE_TOKENS = 2048  # assumed, since the data is not read


@dataclass(frozen=True)
class Resources:
    """Of one pod. Sizes are in GiB."""

    cpus: int
    memory: int  # with the shared memory, which Kubernetes counts against it
    shared: int
    disk: int
    gpus: int = 0


@dataclass(frozen=True)
class Needs:
    """Of a worker, with its loaders. Sizes are in bytes."""

    cpus: int
    memory: float
    shared: float
    once: float = 0  # more memory in a pod, however many workers it has
    download: float = 0
    saved: float = 0  # the final weights, which pass through a temporary folder

    def pod(self, workers: int, gpu: bool, cached: bool) -> Resources:
        """With `cached`, the model is downloaded to a volume."""
        shared = max(_gib(workers * self.shared), 8)
        memory = _gib(workers * self.memory + self.once + _RAY) + shared
        disk = _gib(_DISK + self.download * (not cached) + self.saved)
        return Resources(workers * self.cpus, memory, shared, disk, workers * gpu)

    def head(self, runs: int) -> Resources:
        """Each run has a driver and a Ray Train controller there. An MLflow server gets the weights through it."""
        return Resources(2, 12 + 3 * runs, 8, _gib(_DISK / 2 + self.saved))


def _gib(size: float) -> int:
    return math.ceil(size / GIB)


def largest(needs: Sequence[Needs]) -> Needs:
    return Needs(*map(max, zip(*map(astuple, needs), strict=True)))


def _memory(recipe: Recipe, size: Footprint, device: Device) -> Memory:
    scale, scoring = recipe.scale, with_rollouts(recipe.eval, recipe.objectives())[0]
    return Memory(size, recipe.layout(device), scale, scoring, recipe.model.quantization, recipe.train, scale.fewest)


def on_each_gpu(recipe: Recipe, size: Footprint) -> int:
    """GiB, before any batch."""
    return _gib(sum(_memory(recipe, size, "gpu").resident().values()))


def _weights(recipe: Recipe, size: Footprint, device: Device) -> int:
    return (size.frozen + size.trainable) * (4 if recipe.layout(device).precision == "fp32" else 2)


def to_train(recipe: Recipe, size: Footprint | None, device: Device) -> Needs:
    scale, loaders = recipe.scale, recipe.scale.loaders or _LOADERS
    cpus = (scale.cpus_per_worker or WORKER_CPUS) + loaders
    if not size:
        return Needs(cpus, _UNKNOWN * (1 + (scale.offload_optimizer or scale.offload_parameters)), 2 * GIB)
    memory, weights, saved = _memory(recipe, size, device), _weights(recipe, size, device), 4 * size.trainable
    whole = sum(replace(memory, layout=replace(memory.layout, device="cpu")).resident().values())
    if device == "gpu":
        held = whole - sum(memory.resident().values())  # what is offloaded
    else:
        held = whole + memory.to_train(max(scale.micro_batch_tokens or 0, _SAMPLE_TOKENS))
    held += 2 * saved * bool(recipe.train.ema)  # the average and the weights that it stands in for
    held += saved * any(one.name != "sft" for one in recipe.objectives())  # a reference's
    streamed = memory.layout.zero == 3 or bool(recipe.model.quantization)  # or else each worker loads a whole copy
    samples = -(-recipe.train.global_batch_size // scale.fewest)
    step = samples * _SAMPLE_TOKENS * size.activations.width * 8  # image features, from up to four layers
    return Needs(
        cpus,
        memory=_PROCESS + loaders * _LOADER + max(held, weights * (not streamed)),
        shared=GIB + max(GIB, 2 * loaders * step),  # NCCL's buffers, and the steps that are made ahead
        once=max(weights * streamed, saved),  # the files being read; the first worker's copy of the final weights
        download=2 * (size.frozen + size.trainable),
        saved=saved,
    )


def to_serve(scale: ScaleSettings, recipe: Recipe | None, size: Footprint | None, device: Device) -> Needs:
    cpus = (scale.cpus_per_worker or WORKER_CPUS) + 1  # for Serve's proxy
    if not (recipe and size):
        return Needs(cpus, _UNKNOWN, GIB)
    weights = _weights(recipe, size, device) + 4 * size.trainable
    return Needs(cpus, _PROCESS + weights, GIB, download=2 * (size.frozen + size.trainable), saved=4 * size.trainable)
