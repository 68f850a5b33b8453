"""Runs the loop on a TorchTrainer's workers, and carries events and the request to stop between them and us."""

import functools
import os
import socket
import sys
import tempfile
import threading
import uuid
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from raytune_vlm import storage
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.mailbox import Mailbox
from raytune_vlm.jobs.pipelines import stream_steps
from raytune_vlm.jobs.runtime import model_environment, this_node
from raytune_vlm.jobs.work import Work
from raytune_vlm.training.journal import Sink

_stores: list[Any] = []  # kept for as long as the worker lives


def _open_store() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = server.getsockname()[1]
    _stores.append(dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()))
    return host, port


def _join(address: tuple[str, int], backend: str) -> None:
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    dist.init_process_group(backend, store=dist.TCPStore(*address), rank=rank, world_size=world)


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_join, worker_group.execute_single(0, _open_store), backend_config.backend)


class _OnNodeAddress(TorchConfig):
    """Ranks meet at rank 0's node address, which is loopback on a laptop. Left alone, torch listens everywhere."""

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Alone(TorchTrainer):
    """For the only run of a private instance, which needs no process to free its workers if its driver dies."""

    def _create_default_callbacks(self) -> list[Any]:
        return [one for one in super()._create_default_callbacks() if "PlacementGroupCleaner" not in type(one).__name__]


def _worker(config: dict[str, Any]) -> None:
    work, mailbox, gpu = config["work"], config["mailbox"], config["work"].layout.device == "gpu"
    os.environ["DS_ACCELERATOR"] = "cuda" if gpu else "cpu"
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # DeepSpeed compiles CPU Adam with our ninja
    torch.set_num_threads(config["threads"])
    rank, world = ray.train.get_context().get_world_rank(), ray.train.get_context().get_world_size()
    if ray.get(mailbox.has_outcome.remote()):  # restarted only so that every rank would end
        return
    if rank == 0:
        mailbox.put.remote({"kind": "started", "workers": world})
    from raytune_vlm.training.loop import Signal

    stopping, handled = mailbox.until_stopped.remote(), [None]

    def signal() -> Signal:
        notice = ray.train.get_preemption_info()
        is_new, handled[0] = notice is not None and notice != handled[0], notice
        return Signal.STOP if ray.wait([stopping], timeout=0)[0] else Signal.SAVE if is_new else Signal.NONE

    stream = functools.partial(stream_steps, loaders=work.scale.loaders or (2 if gpu else 1))
    try:
        outcome = work.loop(get_device(), mailbox.put.remote, stream=stream, signal=signal).fit()
    except torch.OutOfMemoryError:
        outcome = RunError("the GPU ran out of memory; lower scale.micro_batch_tokens or set gradient_checkpointing")
    except (UserError, RunError) as error:  # trying again would only repeat these
        outcome = error
    if rank == 0 or isinstance(outcome, Exception):
        ray.get(mailbox.put.remote({"kind": "outcome", "outcome": outcome}))
    if isinstance(outcome, Exception) and world > 1:
        raise outcome  # other ranks may be waiting for this one; Ray Train ends them


def fit(
    work: Work, resources: dict[str, float], one_machine: bool, sink: Sink, stop: threading.Event
) -> dict[str, Any]:
    """Train until the loop returns, restarting workers that die. Setting `stop` checkpoints and ends it early."""
    alone = one_machine and ray.get_runtime_context().get_actor_id() is None  # a sweep's trials are actors
    mailbox = ray.remote(num_cpus=0, label_selector=this_node())(Mailbox).remote()
    with tempfile.TemporaryDirectory() as scratch:
        # Ray Train keeps a little of its own; our checkpoints, not its, decide where to resume.
        filesystem, path = storage.locate(scratch if one_machine else storage.join(work.output, "ray"))
        trainer = (_Alone if alone else TorchTrainer)(
            _worker,
            train_loop_config={"work": work, "mailbox": mailbox, "threads": int(resources["CPU"])},
            torch_config=_OnNodeAddress(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=work.scale.workers, use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(
                name=uuid.uuid4().hex[:12],
                storage_path=path,
                storage_filesystem=filesystem,
                worker_runtime_env=model_environment(),
                failure_config=ray.train.FailureConfig(max_failures=work.scale.max_restarts),
            ),
        )
        try:
            return _watch(_in_thread(trainer.fit), mailbox, sink, stop)
        finally:
            ray.kill(mailbox)
            storage.delete(storage.join(work.output, "ray"))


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
    attempts = 0
    outcome: Any = None
    while True:
        ended = fitting.done()
        if stop.is_set():
            if not attempts:  # no worker has begun, so there is nothing to save
                return {"status": "interrupted"}
            mailbox.stop.remote()
        for event in ray.get(mailbox.take.remote(0.3)):
            if event["kind"] == "outcome":
                outcome = outcome or event["outcome"]
            elif event["kind"] != "started":
                sink(event)
            elif (attempts := attempts + 1) > 1:
                sink({"kind": "warning", "text": f"Restarting with {event['workers']} worker(s)."})
        if ended and outcome is None:
            reason = str(fitting.exception()).strip().splitlines()[-1]
            raise RunError(f"the workers failed {max(attempts, 1)} time(s), last with: {reason}")
        if ended and isinstance(outcome, Exception):
            raise outcome
        if ended:
            return outcome
