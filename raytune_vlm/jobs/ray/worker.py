"""The code that runs on a TorchTrainer's workers. Ray Train's controller imports it too, so torch is imported late."""

import functools
import gc
import os
import socket
import sys
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import WorkerGroupCallback

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.ray.datasets import OUT_OF_MEMORY, stream_steps, wake_loaders
from raytune_vlm.jobs.ray.feeder import Feeder
from raytune_vlm.jobs.ray.mailbox import OutcomeEvent, StartEvent
from raytune_vlm.jobs.ray.spec import TrainingSpec
from raytune_vlm.tasks.steps import StepMaker

_PATIENCE = timedelta(minutes=30)  # for a rank that is still downloading the model, or saving
_stores: list[Any] = []  # kept for as long as the worker lives


def _open_store() -> tuple[str, int]:
    """At the node's own address, which is loopback on a laptop. Left alone, torch would listen everywhere."""
    from torch.distributed import TCPStore

    host = ray.util.get_node_ip_address()
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, handle = server.getsockname()[1], server.detach()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, timeout=_PATIENCE, master_listen_fd=handle)
    _stores.append(store)
    return host, port


class _Backend(Backend):
    share_cuda_visible_devices = True  # so that NCCL can reach a node's other GPUs directly


@dataclass
class ProcessGroup(BackendConfig):
    """Stands in for Ray's TorchConfig: `run_worker` joins the process group itself."""

    backend: str = ""  # TorchTrainer fills it in

    @property
    def backend_cls(self) -> type:
        return _Backend


class NoDatasets(WorkerGroupCallback):
    """Each worker builds its own, so Ray Train need not start an actor to hand them out."""

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[None]]:
        return {"dataset_shard_provider": [None] * len(workers)}


def _join(gpu: bool) -> Any:
    """Join the other ranks, and return the device that Ray gave this one."""
    import torch
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device

    from raytune_vlm.models.gpu import use_gpu

    context, device = ray.train.get_context(), get_device()
    if gpu and device.type == "cpu":  # Ray's answer where CUDA cannot start
        use_gpu(torch.device("cuda"))
    rank, world = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if gpu:
        torch.cuda.set_device(device)
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():  # gloo goes by the host's name, which is often 127.0.1.1
        if any(one.address == address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    meeting = broadcast_from_rank_zero(None if rank else _open_store())
    store = torch.distributed.TCPStore(*meeting, timeout=_PATIENCE)
    backend = "nccl" if gpu else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_PATIENCE)
    return device


def run_worker(config: dict[str, Any]) -> None:
    mailbox, context, number, device = config["mailbox"], ray.train.get_context(), 0, None
    os.environ["DS_ACCELERATOR"] = "cuda" if config["gpu"] else "cpu"
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # DeepSpeed compiles CPU Adam with our ninja
    while run := ray.get(mailbox.next_run.remote(number)):
        number, (stored,), last = run
        if context.get_world_rank() == 0:
            mailbox.put.remote(StartEvent(context.get_world_size()))
        stream = _stream(spec := ray.get(stored), config)
        outcome: Any
        try:
            device = device or _start(config)
            outcome = _fit(spec, device, stream, mailbox)
        except (UserError, RunError) as error:  # trying again would only repeat these
            outcome = error
        failed = isinstance(outcome, Exception)
        if not (last or failed or _are_all_empty()):
            ray.get(mailbox.close.remote())
        if context.get_world_rank() == 0 or failed:
            ray.get(mailbox.put.remote(OutcomeEvent(outcome)))
        if failed and context.get_world_size() > 1:
            raise outcome  # other ranks may be waiting for this one; Ray Train ends them


def _stream(spec: TrainingSpec, config: dict[str, Any]) -> Any:
    if not (loaders := spec.scale.loaders or (2 if config["gpu"] else 0 if config["one_machine"] else 1)):
        return Feeder()
    if not spec.unencoded:  # or no step can be made yet
        context = ray.train.get_context()
        maker = StepMaker(spec.task, spec.plan, context.get_world_rank(), context.get_world_size(), 1024, training=True)
        threading.Thread(target=wake_loaders, args=(maker,), daemon=True).start()
    return functools.partial(stream_steps, loaders=loaders)


def _start(config: dict[str, Any]) -> Any:
    gc.disable()  # imports make a million objects and no garbage; frozen, they slow no later collection either
    import peft  # noqa: F401
    import torch

    import raytune_vlm.training.loop  # noqa: F401

    gc.freeze()
    gc.enable()
    torch.set_num_threads(config["threads"])
    return _join(config["gpu"])


def _fit(spec: TrainingSpec, device: Any, stream: Any, mailbox: Any) -> dict[str, Any]:
    import torch

    from raytune_vlm.models.resident import RESIDENT
    from raytune_vlm.tasks.language import LanguageTask
    from raytune_vlm.training.loop import Signal

    shares = isinstance(spec.task, LanguageTask) and not spec.task.changes_the_model()
    RESIDENT.keep_for(spec.task.model_key() if shares else "")
    stopped, handled = mailbox.until_stopped.remote(), [None]

    def stopping() -> bool:
        return bool(ray.wait([stopped], timeout=0)[0])

    def signal() -> Signal:
        notice = ray.train.get_preemption_info()
        is_new, handled[0] = notice is not None and notice != handled[0], notice
        return Signal.STOP if stopping() else Signal.SAVE if is_new else Signal.NONE

    try:
        return spec.fit(device, mailbox.put.remote, stopping, stream=stream, signal=signal)
    except torch.OutOfMemoryError:
        raise RunError(OUT_OF_MEMORY) from None


def _are_all_empty() -> bool:
    """Whether every rank has let go of all but the base model, so that the next run has the memory of new workers."""
    import torch

    from raytune_vlm.models.resident import RESIDENT

    torch.compiler.reset()
    gc.collect()
    left = (one for one in gc.get_objects() if issubclass(type(one), torch.nn.Parameter) and not one.is_meta)
    own = set(map(id, left)) <= set(map(id, RESIDENT.parameters()))
    torch.cuda.empty_cache()
    torch.distributed.all_gather_object(each := [own] * torch.distributed.get_world_size(), own)
    return all(each)
