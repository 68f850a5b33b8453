"""Runs a sweep's trials under Ray Tune. They drive the TorchTrainer that `train` does, and pass its workers on."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher
from ray.tune.trainable import wrap_function

from raytune_vlm import storage
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.events import EvaluationEvent, Event, Sink, TrialEndEvent
from raytune_vlm.jobs.ray.mailbox import Mailbox
from raytune_vlm.jobs.ray.runtime import environment, this_node
from raytune_vlm.jobs.ray.spec import TrainingSpec
from raytune_vlm.jobs.run.lifecycle import recorded
from raytune_vlm.jobs.sweep.trials import ENDED, Sweep, Trial
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.tasks.language import LanguageTask

if TYPE_CHECKING:
    from raytune_vlm.jobs.ray.trainer import Workers

_STOP_MARK = "stopped-by-asha"
_resident: list["Workers"] = []  # in a trial's process, which Tune reuses


@dataclass(frozen=True)
class Launch:
    """All that a trial's process needs. Its shards exist already."""

    trial: Trial
    spec: TrainingSpec
    resources: dict[str, float]
    records: dict[str, int]


def _dismiss_workers() -> None:
    if _resident:
        _resident.pop().dismiss()


def _workers_for(launch: Launch, one_machine: bool, scratch: str) -> "Workers":
    """Those of this process's last trial, if they can take it. They have begun on it."""
    from raytune_vlm.jobs.ray.trainer import Workers

    if _resident and not _resident[0].take(launch.spec, launch.resources):
        _dismiss_workers()
    if not _resident:
        _resident.append(Workers(launch.spec, launch.resources, one_machine, scratch))
        _resident[0].take(launch.spec, launch.resources)
    return _resident[0]


def _run_trial(config: dict[str, Any], board: Any, sweep: Sweep, one_machine: bool, scratch: str) -> None:
    launch: Launch = ray.get(ray.get(board.fetch.remote(config["id"]))[0])
    trial, stop = launch.trial, threading.Event()
    steps = [line["step"] for line in trial.evaluations()]
    mark = trial.folder.path(_STOP_MARK)
    board.until_stopped.remote().future().add_done_callback(lambda _: stop.set())

    def sink(event: Event) -> None:
        board.put.remote(replace(event, trial=trial.id))
        if isinstance(event, EvaluationEvent) and 0 < event.step < event.total:
            steps.append(event.step)
            rounds = sum(step <= event.step for step in set(steps))
            tune.report({"round": rounds, "score": sweep.score(event.validation)})  # returns once ASHA has decided
            if storage.exists(mark):
                stop.set()

    if storage.exists(mark):
        stop.set()
    scored = Scored(launch.spec.task, launch.spec.splits["validation"], launch.spec.splits["train"])
    # A failed trial is in its result.json, and is no failure of the sweep.
    with suppress(RunError, UserError), recorded(trial.folder, launch.records, lambda: scored) as result:
        workers = _workers_for(launch, one_machine, scratch)
        if isinstance(task := launch.spec.task, LanguageTask):
            _ = task.tokeniser  # for the report; loaded at the end, it would keep the workers waiting
        result |= workers.watch(sink, stop)
        if result["status"] == "interrupted" and storage.exists(mark):
            result["status"] = "stopped"


def _trainable(*given: Any) -> type:
    class Trainable(wrap_function(lambda config: _run_trial(config, *given))):  # type: ignore[misc]
        def cleanup(self) -> None:
            """Tune calls it when it has no more trials for this process."""
            _dismiss_workers()
            super().cleanup()

    return Trainable


class _Asha(ASHAScheduler):
    """Asks a trial to stop instead of killing it, so that it leaves its workers usable and records how it ended."""

    def __init__(self, sweep: Sweep) -> None:
        rungs = {"grace_period": sweep.settings.grace, "reduction_factor": sweep.settings.reduction, "max_t": 1 << 20}
        super().__init__(time_attr="round", metric="score", mode="min", stop_last_trials=False, **rungs)
        self._trials = sweep.folder.path("trials")
        for trial in (trial for trial in sweep.trials() if trial.status() in ENDED):
            self.on_trial_add(None, earlier := SimpleNamespace(trial_id=trial.id))
            for rounds, line in enumerate(trial.evaluations(), 1):
                super().on_trial_result(None, earlier, {"round": rounds, "score": sweep.score(line["validation"])})

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if super().on_trial_result(controller, trial, result) == self.STOP:
            storage.write(storage.join(self._trials, trial.config["id"], _STOP_MARK), b"")
        return self.CONTINUE


class _Trials(Searcher):
    """Hands Tune the unfinished trials, then new ones."""

    def __init__(self, sweep: Sweep, ready: Callable[[Trial], Launch], board: Any, sink: Sink, stop: threading.Event):
        super().__init__()
        self.sweep, self.ready, self.board, self.sink, self.stop = sweep, ready, board, sink, stop
        self._waiting = [trial for trial in sweep.trials() if trial.status() not in ENDED]
        self._made = len(sweep.trials())
        self._running: dict[str, Trial] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher now and then, and nothing ever loads that

    def suggest(self, trial_id: str) -> Any:
        while not self.stop.is_set() and (self._waiting or self._made < self.sweep.settings.count):
            if not self._waiting:
                self._waiting.append(self.sweep.draft(self._made))
                self.sweep.record(self._waiting[0])
                self._made += 1
            trial = self._waiting.pop(0)
            try:
                ray.get(self.board.hold.remote(trial.id, [ray.put(self.ready(trial))]))
            except (UserError, RunError) as error:
                self._ended(trial, str(error))
                continue
            self._running[trial_id] = trial
            return {"id": trial.id}
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._ended(self._running.pop(trial_id), "its process failed; see the sweep's train.log" if error else None)

    def _ended(self, trial: Trial, error: str | None) -> None:
        if error and trial.status() not in ENDED:
            trial.folder.write_result({"status": "failed", "steps": 0, "error": error})
        reason = trial.summary().get("error")
        text = f"{trial.status()}{f': {reason}' if reason else ''}"
        self.board.put.remote(TrialEndEvent(text, trial=trial.id))


def run_trials(
    sweep: Sweep, ready: Callable[[Trial], Launch], at_once: int, local: bool, sink: Sink, stop: threading.Event
) -> None:
    """Returns when no trial is left or, once `stop` is set, when the running ones have checkpointed."""
    board = ray.remote(num_cpus=0, label_selector=this_node())(Mailbox).remote()
    done = threading.Event()

    def relay() -> None:
        last = False
        while not last:
            last = done.is_set()
            if stop.is_set():
                board.stop.remote()
            for event in ray.get(board.take.remote(0.3)):
                sink(event)

    # Trials' drivers stay on the head, which is not preempted, and take none of the workers' CPUs.
    on_head = tune.PlacementGroupFactory([{"node:__internal_head__": 0.001}])
    unwanted = ("SIGINT_HANDLER", "AUTO_CALLBACK_LOGGERS", "STRICT_METRIC_CHECKING")
    quiet = {f"TUNE_DISABLE_{what}": "1" for what in unwanted}
    (relaying := threading.Thread(target=relay, daemon=True)).start()
    with tempfile.TemporaryDirectory() as scratch, environment(quiet | {"RAY_AIR_NEW_OUTPUT": "0"}):
        shared = storage.join(scratch, "train") if local else sweep.folder.path("ray")
        trainable = tune.with_resources(_trainable(board, sweep, local, shared), on_head)
        settings = tune.TuneConfig(
            search_alg=_Trials(sweep, ready, board, sink, stop),
            scheduler=_Asha(sweep) if sweep.settings.scheduler == "asha" else None,
            num_samples=-1,
            max_concurrent_trials=at_once,
            reuse_actors=True,
        )
        retried = tune.FailureConfig(max_failures=1)
        run = tune.RunConfig(name="sweep", storage_path=scratch, verbose=0, failure_config=retried)
        try:
            tune.Tuner(trainable, tune_config=settings, run_config=run).fit()
        finally:
            done.set()
            relaying.join()
            ray.kill(board)
            storage.delete(shared)
