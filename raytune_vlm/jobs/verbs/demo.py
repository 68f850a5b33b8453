"""The verb `demo`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.verbs.train import train
from raytune_vlm.jobs.verbs.tune import tune
from raytune_vlm.objectives.settings import SFT
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.tasks.registry import TASKS, find_task

_HEADING = "# Made by `raytune-vlm demo`. To train on your own data, copy it and change `data`.\n"
_SWEEP = """\
tune:
  metric: loss
  scheduler: none
  space:
    train.lr: {{grid: [{rates}]}}
"""


def _task_of(task: str | None, sweep: bool, objective: str) -> type[Task]:
    if objective == SFT.name:
        return find_task(task or ("graph" if sweep else "chat"))
    if sweep:
        raise UserError("--sweep is a demo of its own; leave out --objective")
    for kind in map(find_task, [task] if task else TASKS):
        if objective in kind.objective_demos:
            return kind
    offered = [f"--task {name} --objective {one}" for name in TASKS for one in find_task(name).objective_demos]
    whose = f"the task '{task}' has" if task else "there is"
    raise UserError(f"{whose} no demo of the objective '{objective}'; try {', or '.join(offered)}")


def demo(
    output: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    task: str | None = None,
    sweep: bool = False,
    objective: str = SFT.name,
) -> dict[str, Any]:
    """Make a task's small data set in a local folder, and train or sweep on it. Returns what `train` or `tune` does.

    The task is `chat`; for a sweep `graph`, whose trials are quickest; and for an objective, the first with its demo.
    """
    kind, supervised = _task_of(task, sweep, objective), objective == SFT.name
    ending = f"-{kind.name}" * bool(task) + f"-{objective}" * (not supervised) + "-sweep" * sweep
    folder = Path(output or f"runs/demo{ending}")
    file = folder / "demo.yaml"
    if not file.exists():
        (folder / "data").mkdir(parents=True, exist_ok=True)
        file.write_text(_HEADING + (kind.write_demo if supervised else kind.objective_demos[objective])(folder))
        if sweep:
            rates = ", ".join(f"{load_recipe(file).train.lr * factor:.1e}" for factor in (0.01, 0.1, 1, 10))
            file.write_text(file.read_text() + _SWEEP.format(rates=rates))
    there = load_recipe(file)
    shown = there.objectives()[-1].name
    another = shown != objective and (shown in kind.objective_demos or not supervised)  # `write_demo` may use any
    if find_task(there.task) is not kind or bool(there.tune.space) != sweep or another:
        raise UserError(f"{folder} holds another demo; give another --output")
    print(f"The demo's data and recipe are in {folder}", flush=True)
    return (tune if sweep else train)(file, overrides)
