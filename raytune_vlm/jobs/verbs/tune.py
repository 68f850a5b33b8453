"""The verb `tune`."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.prepare.features import features_for_run, training_visits
from raytune_vlm.jobs.prepare.lower_layers import cache_lower_layers
from raytune_vlm.jobs.prepare.splits import Splits, read_splits, training_plan
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.jobs.ray.runtime import Runtime, cores
from raytune_vlm.jobs.run.judged import judge_split
from raytune_vlm.jobs.run.lifecycle import begin, recorded, run_in_folder, stop_on_signals, training_spec
from raytune_vlm.jobs.run.saved import as_started, with_its_split
from raytune_vlm.jobs.sweep.trials import Sweep, Trial
from raytune_vlm.recipe import RecipeLike, load_recipe
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.terminal import Terminal
from raytune_vlm.storage import checksums

if TYPE_CHECKING:
    from raytune_vlm.jobs.sweep.scheduler import Launch


def tune(recipe: RecipeLike, overrides: Iterable[str] = (), overwrite: bool = False) -> dict[str, Any]:
    """Sweep the recipe's `tune.space`; or resume, unless told to `overwrite`. Returns what result.json holds."""
    loaded = load_recipe(recipe, overrides)
    loaded = with_its_split(loaded, resuming=False) if overwrite else as_started(loaded)
    if not loaded.tune.space:
        raise UserError("tune.space: name at least one key to search, such as {train.lr: {loguniform: [1e-5, 1e-3]}}")
    sweep = Sweep(loaded)
    # Only with its dashboard can Ray free the workers of a trial whose driver has died.
    runtime = Runtime(loaded.scale, loaded.tune.concurrency or 1, dashboard=True)
    return run_in_folder(
        loaded,
        runtime,
        lambda _, splits, terminal: _Driver(sweep, runtime, terminal).run(splits),
        sweep.has_work,
        overwrite,
    )


class _Driver:
    def __init__(self, sweep: Sweep, runtime: Runtime, terminal: Terminal) -> None:
        self.sweep, self.runtime, self.folder, self.terminal = sweep, runtime, sweep.folder, terminal
        settings, scale = sweep.settings, sweep.recipe.scale
        if runtime.local:  # its cores are shared out among however many run
            gpus = int(runtime.resources().get("GPU", 0)) if runtime.device() == "gpu" else 0
            room = min(gpus, cores() // (scale.cpus_per_worker or 1))
        else:
            room = runtime.room()
        runtime.runs = settings.concurrency or max(min(room // scale.most, settings.count), 1)

    def _launch(self, trial: Trial) -> "Launch":
        """Whatever an earlier trial built is found in the cache."""
        from raytune_vlm.jobs.sweep.scheduler import Launch

        recipe, settings, sink = as_started(self.sweep.recipe_of(trial)), self.sweep.settings, self.terminal
        runtime = self.runtime.scaled(recipe.scale)
        task = checked_task(recipe, runtime.device(), sink, resuming=True)
        runtime.require_room()
        if (splits := read_splits(task, recipe.data, runtime, sink)).faults:
            splits.accept(sink)
        visits = training_visits(training_plan(recipe, task, splits), recipe, splits, settings.count)
        splits, unencoded = features_for_run(recipe, task, splits, visits, runtime, sink)
        cache_lower_layers(recipe, task, splits, visits, layout := runtime.layout(recipe), sink, unencoded)
        spec = training_spec(recipe, task, splits, layout)
        spec = replace(spec, sweep_metric=settings.metric, unencoded=unencoded)
        if self.runtime.runs > 1 and recipe.eval.before and not checksums.read_json(spec.untuned):
            # Trials that start together would each score the untuned model. One that runs alone does it for the rest.
            tally = judge_split(recipe, task, splits, "validation", runtime, sink)
            checksums.write_json(spec.untuned, tally.outcome(task))
        begin(recipe, task, splits, schedule=self.folder.schedule())
        return Launch(trial, spec, runtime.worker_resources(), splits.counts())

    def _best(self) -> Scored:
        """The best trial may have had a model and data of its own."""
        task = (recipe := as_started(self.sweep.recipe_of(self.sweep.leaderboard()[0]))).make_task()
        splits = read_splits(task, recipe.data, self.runtime, lambda _: None, ["validation"])
        return Scored(task, splits.sets["validation"])

    def run(self, splits: Splits) -> None:
        from raytune_vlm.jobs.sweep.scheduler import run_trials

        settings, terminal = self.sweep.settings, self.terminal
        terminal.say(f"{settings.count} trials, {self.runtime.runs} at a time, for the best {settings.metric}.")

        def best() -> Scored | None:
            return self._best() if result["status"] == "finished" else None

        with recorded(self.folder, splits.counts(), best) as result, stop_on_signals(terminal) as stop:
            limit = threading.Timer(settings.time_limit or 1e9, stop.set)
            limit.daemon = True
            limit.start()
            try:
                run_trials(self.sweep, self._launch, self.runtime.runs, self.runtime.local, terminal, stop)
            finally:
                late = limit.finished.is_set()
                limit.cancel()
            result |= self.sweep.conclude()
            keys, metric, trials = list(settings.space), settings.metric, result["trials"]
            rows = [[t["id"], t["status"], t["metrics"].get(metric), *map(t["params"].get, keys)] for t in trials]
            terminal.end()
            terminal.table(["trial", "status", metric, *keys], rows)
            if self.sweep.has_work() and not (late and result["best"]):
                result["status"] = "interrupted"
            elif result["best"]:
                result["status"] = "finished"
                terminal.say(f"Best: {result['best']['id']}; its recipe is {self.folder.path('best.yaml')}")
            else:
                raise RunError("no trial finished; each one's reason is in result.json")
