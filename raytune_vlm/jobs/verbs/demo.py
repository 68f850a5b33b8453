"""The verb `demo`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.verbs.train import train
from raytune_vlm.jobs.verbs.tune import tune
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.registry import find_task

_HEADING = "# Made by `raytune-vlm demo`. To train on your own data, copy it and change `data`.\n"
_SWEEP = """\
tune:
  metric: loss
  scheduler: none
  space:
    train.lr: {{grid: [{rates}]}}
"""


def demo(
    output: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    task: str | None = None,
    sweep: bool = False,
) -> dict[str, Any]:
    """Make a task's small data set in a local folder, and train or sweep on it. Returns what `train` or `tune` does.

    The task is `chat`, or for a sweep `graph`, whose trials are quickest.
    """
    kind = find_task(task or ("graph" if sweep else "chat"))
    folder = Path(output or "runs/demo" + f"-{kind.name}" * bool(task) + "-sweep" * sweep)
    file = folder / "demo.yaml"
    if not file.exists():
        (folder / "data").mkdir(parents=True, exist_ok=True)
        file.write_text(_HEADING + kind.write_demo(folder))
        if sweep:
            rates = ", ".join(f"{load_recipe(file).train.lr * factor:.1e}" for factor in (0.01, 0.1, 1, 10))
            file.write_text(file.read_text() + _SWEEP.format(rates=rates))
    there = load_recipe(file)
    if find_task(there.task) is not kind or bool(there.tune.space) != sweep:
        raise UserError(f"{folder} holds another demo; give another --output")
    print(f"The demo's data and recipe are in {folder}", flush=True)
    return (tune if sweep else train)(file, overrides)
