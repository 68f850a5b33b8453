"""The verb `train`."""

from collections.abc import Iterable
from typing import Any

from raytune_vlm.jobs.conduct import conduct, recorded, stop_on_signals
from raytune_vlm.jobs.preparation import Preparation
from raytune_vlm.jobs.runtime import Runtime
from raytune_vlm.jobs.work import Work
from raytune_vlm.recipe import RecipeLike, load_recipe
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.terminal import Terminal
from raytune_vlm.training.folder import RunFolder


def train(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Prepare what is missing, train and evaluate; or resume. Returns what result.json holds."""
    loaded = load_recipe(recipe, overrides)
    return conduct(loaded, Runtime(loaded.scale), _train)


def _train(ready: Preparation, folder: RunFolder, terminal: Terminal) -> None:
    from raytune_vlm.jobs.trainer import fit

    counts, layout, runtime = ready.counts(), ready.layout(), ready.runtime
    terminal.say(
        f"{counts['train']} training and {counts['validation']} validation samples; {ready.plan().steps} steps "
        f"on {layout.device.upper()} in {layout.precision}."
    )
    with recorded(folder, counts, lambda: Scored(ready.task, ready.sets["validation"])) as result:
        result |= {"device": layout.device, "precision": layout.precision, "reading_seconds": ready.reading_seconds}
        ready.encode(ready.visits())
        result["encoding_seconds"] = ready.encoding_seconds
        with stop_on_signals(terminal) as stop:
            result |= fit(Work.of(ready), runtime.worker_resources(), runtime.local, terminal, stop)
