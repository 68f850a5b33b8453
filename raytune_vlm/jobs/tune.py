"""The verb `tune`."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raytune_vlm import storage
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.conduct import conduct, recorded, stop_on_signals
from raytune_vlm.jobs.evaluate import score_split
from raytune_vlm.jobs.preparation import Preparation
from raytune_vlm.jobs.runtime import Runtime, cores
from raytune_vlm.jobs.sweep import Sweep, Trial
from raytune_vlm.jobs.work import Work
from raytune_vlm.recipe import RecipeLike, load_recipe
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.terminal import Terminal
from raytune_vlm.training.folder import RunFolder

if TYPE_CHECKING:
    from raytune_vlm.jobs.tuner import Launch


def tune(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Sweep the recipe's `tune.space`; or resume. Returns what result.json holds."""
    loaded = load_recipe(recipe, overrides)
    if not loaded.tune.space:
        raise UserError("tune.space: name at least one key to search, such as {train.lr: {loguniform: [1e-5, 1e-3]}}")
    sweep = Sweep(loaded)
    # Only with its dashboard can Ray free the workers of a trial whose driver has died.
    runtime = Runtime(loaded.scale, loaded.tune.concurrency or 1, dashboard=True)
    return conduct(loaded, runtime, lambda *given: _Conductor(sweep, *given).run(), sweep.has_work)


class _Conductor:
    def __init__(self, sweep: Sweep, ready: Preparation, folder: RunFolder, terminal: Terminal) -> None:
        self.sweep, self.base, self.folder, self.terminal = sweep, ready, folder, terminal
        self.runtime, settings = ready.runtime, sweep.settings
        runtime, scale = self.runtime, sweep.recipe.scale
        if runtime.local:  # its cores are shared out among however many run
            gpus = int(runtime.resources().get("GPU", 0)) if runtime.device() == "gpu" else 0
            room = min(gpus, cores() // (scale.cpus_per_worker or 1))
        else:
            room = runtime.room()
        runtime.runs = settings.concurrency or max(min(room // scale.most, settings.count), 1)

    def _prepare(self, trial: Trial) -> Preparation:
        """Whatever an earlier trial built is found in the cache."""
        recipe = self.sweep.recipe_of(trial)
        ready = Preparation(recipe, self.runtime.scaled(recipe.scale), self.terminal)
        ready.runtime.require_room()
        ready.read()
        if ready.faults:
            ready.accept()
        ready.encode(ready.visits(self.sweep.settings.count))
        untuned = ready.untuned_scores()
        if self.runtime.runs > 1 and recipe.eval.before and not storage.exists(untuned):
            # Trials that start together would each score the untuned model. One that runs alone does it for the rest.
            tally = score_split(ready, "validation", recipe.eval.generate)
            storage.write_json(untuned, tally.metrics(ready.task))
        return ready

    def _launch(self, trial: Trial) -> "Launch":
        from raytune_vlm.jobs.tuner import Launch

        ready = self._prepare(trial)
        trial.folder.begin(ready.recipe.identity(), ready.inputs(), ready.recipe.to_yaml())
        work = replace(Work.of(ready), sweep_metric=self.sweep.settings.metric)
        return Launch(trial, work, ready.runtime.worker_resources(), ready.counts())

    def _best(self) -> Scored:
        """The best trial may have had a model and data of its own."""
        ready = Preparation(self.sweep.recipe_of(self.sweep.leaderboard()[0]), self.runtime, lambda _: None)
        ready.read(["validation"])
        return Scored(ready.task, ready.sets["validation"])

    def run(self) -> None:
        from raytune_vlm.jobs.tuner import run_trials

        settings, terminal = self.sweep.settings, self.terminal
        terminal.say(f"{settings.count} trials, {self.runtime.runs} at a time, for the best {settings.metric}.")
        with recorded(self.folder, self.base.counts(), self._best) as result, stop_on_signals(terminal) as stop:
            limit = threading.Timer(settings.time_limit or 1e9, stop.set)
            limit.daemon = True
            limit.start()
            try:
                run_trials(self.sweep, self._launch, self.runtime.runs, self.runtime.local, terminal, stop)
            finally:
                late = limit.finished.is_set()
                limit.cancel()
            result |= self.sweep.conclude()
            keys = list(settings.space)
            terminal.end()
            terminal.table(
                ["trial", "status", settings.metric, *keys],
                [
                    [t["id"], t["status"], t["metrics"].get(settings.metric), *map(t["params"].get, keys)]
                    for t in result["trials"]
                ],
            )
            if self.sweep.has_work() and not (late and result["best"]):
                result["status"] = "interrupted"
            elif result["best"]:
                result["status"] = "finished"
                terminal.say(f"Best: {result['best']['id']}; its recipe is {self.folder.path('best.yaml')}")
            else:
                raise RunError("no trial finished; each one's reason is in result.json")
