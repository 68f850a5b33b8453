"""The Ray Data pipeline: loaders cut units into parts, and a pool of actors answers and writes them."""

import functools
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from raytune_vlm.data.tables import Unit
from raytune_vlm.jobs.predict import parts
from raytune_vlm.jobs.predict.folder import JobFolder
from raytune_vlm.jobs.predict.inputs import Records
from raytune_vlm.jobs.ray.datasets import kept, numbered, on_pool, placed, rows_of
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.answer import predictor_of
from raytune_vlm.lm.sampling import SamplingParams
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.protocol import Task


class _Actor:
    def __init__(
        self, task: Task, precision: Precision, threads: int, recipe: Recipe, sampling: SamplingParams, job: JobFolder
    ) -> None:
        scale = recipe.scale.model_copy(
            update={"device": "cpu" if placed(precision, threads).device.type == "cpu" else "gpu"}
        )
        train = recipe.train.model_copy(update={"precision": precision})
        recipe = recipe.model_copy(update={"scale": scale, "train": train})
        self.predictor, self.sampling, self.job = (
            functools.cache(lambda: predictor_of(recipe, print, task)),
            sampling,
            job,
        )

    def __call__(self, row: dict[str, bytes]) -> dict[str, int]:
        part = ray.cloudpickle.loads(row["part"])  # a loader's, by way of the object store
        self.job.write(part.manifest, parts.answer(part, self.predictor(), self.sampling))
        return {"count": part.manifest.count}


class Pool:
    """Units wait in Ray's object store, which spills to disk, so that the driver holds none of their records."""

    def __init__(self, runtime: Runtime, given: Records) -> None:
        self.runtime, self.given = runtime, given
        self._waiting: list[Any] = []

    def add(self, unit: Unit, key: str, done: Mapping[int, int]) -> None:
        self.runtime.start()
        self._waiting.append(ray.put((unit, key, done)))

    def run(
        self, recipe: Recipe, precision: Precision, sampling: SamplingParams, job: JobFolder, left: int
    ) -> Iterator[int]:
        """Yields each written part's count. `left` is about how many records there are to do."""
        if not (waiting := self._waiting):
            return
        runtime, shared, name = self.runtime, ray.put(self.given), uuid.uuid4().hex
        limit = parts.ON_GPU if runtime.device() == "gpu" else parts.ON_CPU

        def load(batch: Any) -> Iterator[dict[str, list[bytes]]]:
            for number in batch["number"]:
                unit, key, done = ray.get(waiting[number])
                for part in parts.cut(kept(name, shared), unit, key, done, limit):
                    yield {"part": [ray.cloudpickle.dumps(part)]}

        dataset = numbered(range(len(waiting)), min(len(waiting), 4096))
        dataset.context.execution_options.preserve_order = False  # joining restores it
        dataset.context.target_max_block_size = 1  # a block for each part, so that the actors share even one unit
        loaders = ray.data.TaskPoolStrategy(recipe.scale.most * (recipe.scale.loaders or 1 + (limit is parts.ON_GPU)))
        dataset = dataset.map_batches(load, batch_size=None, compute=loaders, num_cpus=0)
        pool = on_pool(runtime, -(-left // limit.images), self.given.task, precision, recipe, sampling, job)
        yield from (row["count"] for row in rows_of(dataset.map(_Actor, **pool)))
