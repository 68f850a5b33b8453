"""Runs the loop on a TorchTrainer's workers, and carries events and the request to stop between them and us."""

import tempfile
import threading
import time
import uuid
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer

from raytune_vlm import storage
from raytune_vlm.errors import RunError
from raytune_vlm.events import Sink, WarningEvent
from raytune_vlm.jobs.ray.mailbox import Mailbox, OutcomeEvent, StartEvent
from raytune_vlm.jobs.ray.runtime import model_environment, this_node
from raytune_vlm.jobs.ray.spec import TrainingSpec
from raytune_vlm.jobs.ray.worker import NoDatasets, ProcessGroup, run_worker

_PENDING_SECONDS = 60


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        usual = super()._create_default_callbacks()
        return [NoDatasets() if type(one).__name__ == "DatasetsCallback" else one for one in usual]


class _Alone(_Trainer):
    """For the only run of a private instance, which needs no process to free its workers if its driver dies."""

    def _create_default_callbacks(self) -> list[Any]:
        return [one for one in super()._create_default_callbacks() if "PlacementGroupCleaner" not in type(one).__name__]


def fit(
    spec: TrainingSpec, resources: dict[str, float], one_machine: bool, sink: Sink, stop: threading.Event
) -> dict[str, Any]:
    """Train until the loop returns, restarting workers that die. Setting `stop` checkpoints and ends it early."""
    alone = one_machine and ray.get_runtime_context().get_actor_id() is None  # a sweep's trials are actors
    mailbox = ray.remote(num_cpus=0, label_selector=this_node())(Mailbox).remote()
    threads = int(resources["CPU"])
    with tempfile.TemporaryDirectory() as scratch:
        # Ray Train keeps a little of its own; our checkpoints, not its, decide where to resume.
        filesystem, path = storage.locate(scratch if one_machine else storage.join(spec.output, "ray"))
        trainer = (_Alone if alone else _Trainer)(
            run_worker,
            train_loop_config={"spec": spec, "mailbox": mailbox, "threads": threads, "one_machine": one_machine},
            torch_config=ProcessGroup(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=spec.scale.workers, use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                name=uuid.uuid4().hex[:12],
                storage_path=path,
                storage_filesystem=filesystem,
                worker_runtime_env=model_environment(),
                failure_config=ray.train.FailureConfig(max_failures=spec.scale.max_restarts),
            ),
        )
        try:
            return _watch(_in_thread(trainer.fit), mailbox, sink, stop)
        finally:
            ray.kill(mailbox)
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


def _watch(fitting: Future[Any], mailbox: Any, sink: Sink, stop: threading.Event) -> dict[str, Any]:
    attempts, asked = 0, 0.0
    outcome: Any = None
    while True:
        ended = fitting.done()
        if stop.is_set():
            mailbox.stop.remote()
            asked = asked or time.monotonic()
            if not attempts and time.monotonic() - asked > _PENDING_SECONDS:  # still waiting for nodes
                return {"status": "interrupted"}
        for event in ray.get(mailbox.take.remote(0.3)):
            if isinstance(event, OutcomeEvent):
                outcome = outcome or event.outcome
            elif not isinstance(event, StartEvent):
                sink(event)
            elif (attempts := attempts + 1) > 1:
                sink(WarningEvent(f"Restarting with {event.workers} worker(s)."))
        if ended and outcome is None:
            reason = str(fitting.exception()).strip().splitlines()[-1]
            raise RunError(f"the workers failed {max(attempts, 1)} time(s), last with: {reason}")
        if ended and isinstance(outcome, Exception):
            raise outcome
        if ended:
            return outcome
