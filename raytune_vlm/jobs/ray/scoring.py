"""The Ray Data pipeline that scores a split outside training: loaders collate, and a pool of actors predicts."""

import functools
import json
from dataclasses import asdict
from typing import Any

from raytune_vlm.data.plan import Plan
from raytune_vlm.events import Sink
from raytune_vlm.jobs.ray.datasets import follow, make_steps, on_pool, placed
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.models.settings import Precision
from raytune_vlm.objectives.settings import SFT, Objective
from raytune_vlm.recipe import Recipe
from raytune_vlm.tasks.protocol import Step, Task
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.evaluation import Checkpoint, Scorer, Tally, usual_budget
from raytune_vlm.training.memory import Budget, Memory, longest_in


class _Actor:
    def __init__(self, task: Task, precision: Precision, threads: int, *request: Any) -> None:
        device = placed(precision, threads).device
        self.scorer = functools.cache(lambda: Scorer(task, device, precision, *request))

    def __call__(self, row: dict[str, bytes]) -> dict[str, Any]:
        step = Step.from_bytes(row["step"])
        stored = {tuple(one["place"]) for one in step.samples}
        return {"tally": json.dumps(asdict(self.scorer()(step))), "count": len(stored)}


def scoring_budget(runtime: Runtime, recipe: Recipe, task: Task, plan: Plan) -> Budget:
    layout = runtime.layout(recipe)
    if layout.device == "cpu" or not (size := task.footprint()):
        return usual_budget(recipe.scale, on_gpu=layout.device != "cpu")
    memory = Memory(size, layout, recipe.scale, recipe.eval, recipe.model.quantization)
    return memory.scoring_budget(runtime.card().memory, longest_in(plan.sets))


def score(
    runtime: Runtime,
    recipe: Recipe,
    task: Task,
    plan: Plan,
    name: str,
    sink: Sink,
    checkpoint: Checkpoint | None,
    sampling: SamplingParams = GREEDY,
    objective: Objective = SFT,
) -> Tally:
    runtime.start()
    layout, scoring, tally = runtime.layout(recipe), recipe.eval, Tally()
    tokens, samples = scoring_budget(runtime, recipe, task, plan)
    most = max(samples // sampling.n, 1)
    maker = StepMaker(task, plan, 0, 1, tokens, training=False, most_samples=most, objective=objective)
    loaders = recipe.scale.most * (recipe.scale.loaders or 1)
    dataset = make_steps(maker, range(1, plan.steps + 1), loaders, min(plan.steps, 4096))
    request = scoring.generate, scoring.max_new_tokens, checkpoint, sampling
    pool = on_pool(runtime, plan.steps, task, layout.precision, *request)
    for row in follow(dataset.map(_Actor, **pool), f"Scoring {name}", sum(plan.phases[0].quotas), sink):
        tally.add(Tally(**json.loads(row["tally"])))
    return tally
