"""The Ray Data pipeline that scores a split outside training: loaders collate, and a pool of actors predicts."""

import functools
import json
from dataclasses import asdict
from typing import Any

from raytune_vlm.data.plan import Plan
from raytune_vlm.jobs.pipelines import OnDevice, make_steps, on_pool, rows_of
from raytune_vlm.jobs.preparation import Preparation
from raytune_vlm.models.settings import Precision
from raytune_vlm.tasks.protocol import Step, Task
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.evaluation import Scorer, Tally


class _Predictor(OnDevice):
    def __init__(self, task: Task, precision: Precision, threads: int, *request: Any) -> None:
        super().__init__(task, precision, threads)
        self.request = request

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.task, self.placement.device, self.placement.precision, *self.request)

    def __call__(self, row: dict[str, bytes]) -> dict[str, Any]:
        step = Step.from_bytes(row["step"])
        return {"tally": json.dumps(asdict(self.scorer(step))), "count": len(step.samples)}


def score(
    ready: Preparation, plan: Plan, split: str, generate: bool, checkpoint: tuple[str, int] | None = None
) -> Tally:
    recipe, runtime, layout = ready.recipe, ready.runtime, ready.layout()
    runtime.start()
    budget = 2 * (recipe.scale.micro_batch_tokens or (1024 if layout.device == "cpu" else 4096))
    maker = StepMaker(ready.task, plan, 0, 1, budget, training=False)
    loaders = recipe.scale.most * (recipe.scale.loaders or 1)
    dataset = make_steps(maker, range(1, plan.steps + 1), loaders, min(plan.steps, 4096))
    pool = on_pool(runtime, plan.steps, ready.task, layout.precision, generate, recipe.eval.max_new_tokens, checkpoint)
    tally, progress = Tally(), {"kind": "progress", "name": f"Scoring {split}", "total": sum(plan.courses[0].quotas)}
    ready.sink(progress := progress | {"done": 0})
    for row in rows_of(dataset.map(_Predictor, **pool)):
        tally.add(Tally(**json.loads(row["tally"])))
        ready.sink(progress := progress | {"done": progress["done"] + row["count"]})
    return tally
