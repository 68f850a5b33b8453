"""Runs the loop on a TorchTrainer's workers, and carries events and the request to stop between them and us."""

import tempfile
import threading
import time
import uuid
from concurrent.futures import Future, wait
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer

from raytune_vlm import storage
from raytune_vlm.errors import RunError
from raytune_vlm.events import Sink, WarningEvent
from raytune_vlm.jobs.ray.mailbox import OutcomeEvent, StartEvent, WorkerMailbox
from raytune_vlm.jobs.ray.runtime import model_environment, this_node
from raytune_vlm.jobs.ray.spec import TrainingSpec
from raytune_vlm.jobs.ray.worker import NoDatasets, ProcessGroup, run_worker

_PENDING_SECONDS = 60
_MOST_RUNS = 32  # on the same workers, since each leaves them a process group


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        usual = super()._create_default_callbacks()
        return [NoDatasets() if type(one).__name__ == "DatasetsCallback" else one for one in usual]


class _Alone(_Trainer):
    """For the only run of a private instance, which needs no process to free its workers if its driver dies."""

    def _create_default_callbacks(self) -> list[Any]:
        return [one for one in super()._create_default_callbacks() if "PlacementGroupCleaner" not in type(one).__name__]


class Workers:
    """A TorchTrainer's workers, which start with their first run and may be given more."""

    def __init__(self, spec: TrainingSpec, resources: dict[str, float], one_machine: bool, scratch: str) -> None:
        """Ray Train keeps a little of its own in `scratch`; our checkpoints, not its, decide where to resume."""
        self._shape, self._runs, self._last = _shape(spec, resources), 0, False
        self._mailbox = ray.remote(num_cpus=0, label_selector=this_node())(WorkerMailbox).remote()
        alone = one_machine and ray.get_runtime_context().get_actor_id() is None  # a sweep's trials are actors
        filesystem, path = storage.locate(scratch)
        gpu, threads = "GPU" in resources, int(resources["CPU"])
        trainer = (_Alone if alone else _Trainer)(
            run_worker,
            train_loop_config={"mailbox": self._mailbox, "gpu": gpu, "threads": threads, "one_machine": one_machine},
            torch_config=ProcessGroup(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=spec.scale.workers, use_gpu=gpu, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                name=uuid.uuid4().hex[:12],
                storage_path=path,
                storage_filesystem=filesystem,
                worker_runtime_env=model_environment(),
                failure_config=ray.train.FailureConfig(max_failures=spec.scale.max_restarts),
            ),
        )
        self._fitting = _in_thread(trainer.fit)

    def take(self, spec: TrainingSpec, resources: dict[str, float], last: bool = False) -> bool:
        """Give them a run, unless they have ended or it needs others."""
        if self._runs and (self._fitting.done() or self._shape != _shape(spec, resources)):
            return False
        self._runs += 1
        self._last = last or self._runs == _MOST_RUNS
        return bool(ray.get(self._mailbox.begin.remote([ray.put(spec)], self._last)))

    def watch(self, sink: Sink, stop: threading.Event) -> dict[str, Any]:
        """Until the loop returns, restarting workers that die. Setting `stop` checkpoints and ends it early."""
        attempts, asked = 0, 0.0
        outcome: Any = None
        while True:
            ended = self._fitting.done()
            if stop.is_set():
                ray.get(self._mailbox.stop.remote())
                asked = asked or time.monotonic()
                if not attempts and time.monotonic() - asked > _PENDING_SECONDS:  # still waiting for nodes
                    ray.get(self._mailbox.close.remote())
                    return {"status": "interrupted"}
            for event in ray.get(self._mailbox.take.remote(0.3)):
                if isinstance(event, OutcomeEvent):
                    outcome = outcome or event.outcome
                elif not isinstance(event, StartEvent):
                    sink(event)
                elif (attempts := attempts + 1) > 1:
                    sink(WarningEvent(f"Restarting with {event.workers} worker(s)."))
                    self._last = True  # the next run is owed all its restarts
                    self._mailbox.close.remote()
            if ended and outcome is None:
                reason = str(self._fitting.exception()).strip().splitlines()[-1]
                raise RunError(f"the workers failed {max(attempts, 1)} time(s), last with: {reason}")
            if ended and isinstance(outcome, Exception):
                raise outcome
            if ended or (isinstance(outcome, dict) and not self._last):
                return outcome

    def dismiss(self) -> None:
        """Between runs. Returns once their resources are free."""
        self._mailbox.close.remote()
        wait([self._fitting], _PENDING_SECONDS)
        self.kill()

    def kill(self) -> None:
        ray.kill(self._mailbox)


def _shape(spec: TrainingSpec, resources: dict[str, float]) -> object:
    """ZeRO-3 replaces torch's `linear` for good."""
    return resources, spec.scale.workers, spec.scale.max_restarts, spec.layout.zero == 3


def fit(
    spec: TrainingSpec, resources: dict[str, float], one_machine: bool, sink: Sink, stop: threading.Event
) -> dict[str, Any]:
    """One run, on workers of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        workers = Workers(spec, resources, one_machine, scratch if one_machine else storage.join(spec.output, "ray"))
        try:
            workers.take(spec, resources, last=True)
            return workers.watch(sink, stop)
        finally:
            workers.kill()
            storage.delete(storage.join(spec.output, "ray"))


def _in_thread(function: Any) -> Future[Any]:
    """On the main thread, `fit` would take over Ctrl-C and abort without a checkpoint."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
