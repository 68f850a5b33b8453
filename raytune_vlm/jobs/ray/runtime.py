"""Joins the Ray cluster that a job was submitted to, or starts a private instance on this machine."""

import copy
import functools
import glob
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import psutil

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.ray import cards, fork_server, reaper
from raytune_vlm.jobs.ray.cards import gpu_has_bf16 as gpu_has_bf16
from raytune_vlm.jobs.ray.shared_paths import require_shared
from raytune_vlm.models.settings import Device
from raytune_vlm.recipe import Recipe
from raytune_vlm.training.layout import Layout
from raytune_vlm.training.settings import ScaleSettings

_LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
OFFLINE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
# Nobody reads a private instance's metrics or sends it a notice, and on a laptop they take cores from training.
_IDLE_RAY = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
# Ray's workers otherwise run at niceness 15, where any other program, Ray's own daemons too, stalls a training step.
_FAIR_SHARE = {"RAY_worker_niceness": "0"}
_FREE_PORTS = {"DASHBOARD_METRIC_PORT": "0"}
_TOKEN = secrets.token_hex(32)  # one a process, because Ray keeps the first it reads
_WORKER_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "RAY_COLOR_PREFIX": "0",
    "TOKENIZERS_PARALLELISM": "false",
}
# glibc otherwise hands each large tensor back to the kernel, and every step pays to fault it in again.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_FOR_ANY_WORKER = ("raytune_vlm.jobs.ray.worker", "ray.train.v2.api.data_parallel_trainer")
_FOR_A_MODEL = ("raytune_vlm.training.evaluation", "raytune_vlm.lm.packed")
_FOR_TRAINING = ("ray.train.torch", "raytune_vlm.training.loop")


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def private_home(folder: str) -> str:
    """Without this file in its home, Ray's head asks the cloud metadata addresses where it is running."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    return folder


@contextmanager
def _lean_node(dashboard: bool, forking: bool) -> Iterator[None]:
    """What `ray.init` has no arguments for: no autoscaler, our launcher, and ports that the user's own Ray is not on.

    Without a dashboard, the process that serves one would only be there to report usage.
    """
    from ray._private import node, parameter

    usual, start_dashboard = parameter.RayParams, node.Node.start_api_server
    launcher = fork_server.__file__ if forking else None
    ours = functools.partial(usual, dashboard_agent_listen_port=0, no_monitor=True, setup_worker_path=launcher)
    parameter.RayParams = ours  # type: ignore[assignment, misc]
    if not dashboard:
        node.Node.start_api_server = lambda self, **_: setattr(self, "_webui_url", "")  # type: ignore[method-assign]
    try:
        with environment(_FREE_PORTS):
            yield
    finally:
        parameter.RayParams, node.Node.start_api_server = usual, start_dashboard  # type: ignore[misc, method-assign]


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Processes started in the block, and theirs, have SIGTERM blocked.

    Slurm, systemd and `timeout` send it to every process of a job, and the driver needs Ray to save and stop.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Runtime:
    """Ray starts when it is first needed, and stops on leaving the `with` block if it was started here."""

    def __init__(self, scale: ScaleSettings, runs: int = 1, dashboard: bool = False) -> None:
        self.scale, self.runs, self._dashboard = scale, runs, dashboard
        self._stack = ExitStack()
        self.started = False
        self._server = 0  # the process id of the fork server
        self._asked: dict[str, cards.Card | UserError] = {}
        self.local = os.environ.get("RAY_ADDRESS", "local") in ("", "local") and not _already_connected()

    def __enter__(self) -> Self:
        private = OFFLINE_RAY | _IDLE_RAY | _FAIR_SHARE if self.local else {}
        self._stack.enter_context(environment({"HF_HUB_DISABLE_TELEMETRY": "1", **private}))
        return self

    def __exit__(self, *error: Any) -> None:
        self.stop()

    def stop(self) -> None:
        self._stack.close()

    def start(self) -> None:
        if self.started:
            return
        if self.local:  # also where the caller has no `with` block, so that no private instance reports its usage
            self._stack.enter_context(environment(OFFLINE_RAY))
            self._preload()
        import ray

        variables = _unless_set(_WORKER_DEFAULTS)
        handler = signal.getsignal(signal.SIGTERM)
        if self.local:
            with _lean_node(self._dashboard, bool(self._server)), _deaf_to_sigterm():
                self._start_here(variables)
        elif not ray.is_initialized():
            ray.init(runtime_env={"env_vars": {k: v for k, v in variables.items() if k not in os.environ}})
            self._stack.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():  # Ray's own handler treats SIGTERM as a crash
            signal.signal(signal.SIGTERM, handler if callable(handler) else lambda *_: sys.exit(1))
        self.started = True

    def expect_model(self, training: bool = False) -> None:
        """Have a private instance's workers import their libraries from now on, beside whatever the driver does.

        Not where there is a GPU, since importing them may start CUDA, which does not survive a fork.
        """
        if self.local and not _has_gpu_driver():
            self._preload(*_FOR_TRAINING * training, *_FOR_A_MODEL, DS_ACCELERATOR="cpu", **_unless_set(ALLOCATOR))

    def _preload(self, *modules: str, **variables: str) -> None:
        address = os.path.join(self._scratch, "fork")
        if not self._server and sys.platform == "linux" and len(os.fsencode(address)) < 100:  # a socket's limit
            variables |= OFFLINE_RAY | _unless_set(_WORKER_DEFAULTS)
            self._server = self._stack.enter_context(fork_server.serving(address, _FOR_ANY_WORKER + modules, variables))
            self._stack.enter_context(environment({fork_server.ADDRESS: address}))

    @functools.cached_property
    def _scratch(self) -> str:
        return self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rv-", ignore_cleanup_errors=True))

    def _start_here(self, variables: dict[str, str]) -> None:
        import ray
        from ray._private import ray_constants

        # Ray reads its variable for this once, and the caller may have imported it already.
        self._stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        scratch, variables["HOME"] = self._scratch, os.path.expanduser("~")
        # Ray's sockets live in its folder, and a socket's path is limited to about 100 characters.
        logs = {"_temp_dir": scratch} if len(scratch) < 36 and "RAY_TMPDIR" not in os.environ else {}
        if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():  # Ray would look in two different homes
            self._stack.enter_context(environment({"RAY_AUTH_TOKEN": _TOKEN}))
        self._stack.callback(ray.shutdown)
        earlier = {one for one in psutil.Process().children() if one.pid != self._server}
        with environment({"HOME": private_home(scratch), "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                address="local",
                num_cpus=max(cores(), self.runs * self.scale.most * self.cpus_per_worker()),
                object_store_memory=min(psutil.virtual_memory().total // 10, 4 << 30),
                include_dashboard=self._dashboard,
                dashboard_host="127.0.0.1",
                dashboard_port=0,
                runtime_env={"env_vars": variables},
                **logs,
            )
        daemons = set(psutil.Process().children()) - earlier
        self._stack.enter_context(reaper.watched(daemons, scratch))
        self._stack.callback(_shut_down, daemons)

    def scaled(self, scale: ScaleSettings) -> "Runtime":
        """The same Ray, for a trial with a scale of its own."""
        self.start()
        other = copy.copy(self)
        other.scale = scale
        return other

    def resources(self) -> dict[str, float]:
        import ray

        self.start()
        return ray.cluster_resources()

    def device(self) -> Device:
        if self.scale.device != "auto":
            return self.scale.device
        if self.local and not _has_gpu_driver():
            return "cpu"  # known without starting Ray
        if self.resources().get("GPU"):
            return "gpu"
        if self.local and cards.installed():
            raise UserError("this machine's NVIDIA driver does not answer; see `nvidia-smi`, or set scale.device=cpu")
        return "cpu"

    def card(self) -> cards.Card:
        """Asks a GPU once, waiting for one if the cluster has yet to scale up. Raises UserError if it is unusable."""
        if "card" not in self._asked:
            self._asked["card"] = self._probe()
        if isinstance(found := self._asked["card"], UserError):
            raise found
        return found

    def _probe(self) -> cards.Card | UserError:
        import ray

        self.require_room()
        return ray.get(ray.remote(num_cpus=0, num_gpus=1)(cards.probe).remote())

    def has_bf16(self) -> bool:
        return self.card().has_bf16

    def layout(self, recipe: Recipe) -> Layout:
        if (device := self.device()) == "cpu":
            return recipe.layout(device)
        train = recipe.train.model_copy(update={"precision": cards.precision(recipe, self.card())})
        return recipe.model_copy(update={"train": train}).layout(device)

    def cpus_per_worker(self) -> int:
        return self.scale.cpus_per_worker or (max(cores() // (self.scale.most * self.runs), 1) if self.local else 1)

    def worker_resources(self) -> dict[str, float]:
        return {"CPU": self.cpus_per_worker(), **({"GPU": 1} if self.device() == "gpu" else {})}

    def room(self) -> int:
        """How many workers fit on the nodes that are there now."""
        import ray

        self.start()
        needed = self.worker_resources()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return int(sum(min(node.get(name, 0) // amount for name, amount in needed.items()) for node in nodes))

    def require_room(self) -> None:
        fewest, room = self.scale.fewest, self.room()
        if room < fewest and (self.local or not _autoscales()):
            each = " and ".join(f"{amount} {name}" for name, amount in self.worker_resources().items())
            raise UserError(f"scale.workers: {fewest} worker(s) of {each} do not fit; there is room for {room}")

    def require_shared(self, recipe: Recipe, output: bool = False) -> None:
        """Refuse paths that other nodes cannot see, and written ones that would vanish with the job."""
        self.require_shared_paths({key: path for key, path in recipe.paths().items() if output or key != "output"})

    def require_shared_paths(self, paths: Mapping[str, str]) -> None:
        if not self.local:
            self.start()
            require_shared(paths, ("output", "data.cache"), _autoscales())


def _shut_down(daemons: set[psutil.Process]) -> None:
    """A worker that is already exiting when Ray stops can hang for good, so end what is left of our own instance."""
    import ray

    family, node = reaper.family_of(daemons), ray._private.worker._global_node
    for started in (one for some in node.all_processes.values() for one in some) if node else ():
        started.process.terminate = started.process.kill  # or Ray would wait for each to heed SIGTERM
    ray.shutdown()
    reaper.end(family)


def _has_gpu_driver() -> bool:
    return any(map(glob.glob, ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")))


def _unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _autoscales() -> bool:
    """Our KubeRay manifests set the variable; Ray's own cluster launcher leaves the file."""
    config = Path("~/ray_bootstrap_config.yaml").expanduser()
    return "RAYTUNE_VLM_AUTOSCALING" in os.environ or (config.exists() and "max_workers" in config.read_text())


def _already_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def model_environment() -> dict[str, Any]:
    """The runtime environment of a process that runs a model."""
    return {"env_vars": _unless_set(ALLOCATOR)}


def this_node() -> dict[str, str]:
    """A label selector for the node that this process is on."""
    import ray

    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def data_context() -> None:
    """Ray Data keeps its order and draws no bars of its own."""
    from ray.data import DataContext

    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
