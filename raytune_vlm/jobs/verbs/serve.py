"""The verb `serve`."""

import re
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.inference.server import access
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.ray.shared_paths import require_shared
from raytune_vlm.jobs.run.answer import recipe_to_predict
from raytune_vlm.jobs.run.names import by_name, listed
from raytune_vlm.recipe import Recipe, RecipeLike
from raytune_vlm.reporting.terminal import Terminal, quiet
from raytune_vlm.training.settings import ScaleSettings

_APPLICATION = "raytune-vlm"


def _require_free(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise UserError("--port must be from 1 to 65535")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}; see --port and --host") from None


@contextmanager
def _until_signalled() -> Iterator[None]:
    """SIGTERM ends the block as Ctrl-C does."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _deploy(runtime: Runtime, recipes: Mapping[str, Recipe], digest: str | None, replicas: int) -> Any:
    """Serve reports a failed start only as the text of a traceback."""
    from ray import serve

    from raytune_vlm.jobs.serving import bound

    each = runtime.worker_resources()
    application = bound(
        recipes, digest, replicas, int(each["CPU"]), int(each.get("GPU", 0)), max_constructor_retry_count=1
    )
    try:
        return serve.run(application, name=_APPLICATION, logging_config={"enable_access_log": False})
    except RuntimeError as error:
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        if ours := re.findall(r"errors\.UserError: (.*)", text):
            raise UserError(ours[-1]) from None
        raise RunError(f"the server did not start: {text.strip().splitlines()[-1]}") from None


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _drain(daemons: Sequence[psutil.Process]) -> None:
    """A SIGTERM to the whole process group ends a private Ray too, and then no answer to the deletion would come."""
    from ray import serve

    (deleting := threading.Thread(target=serve.delete, args=[_APPLICATION], daemon=True)).start()
    while deleting.is_alive() and all(map(_runs, daemons)):
        deleting.join(0.2)


def _serve(
    runtime: Runtime, recipes: Mapping[str, Recipe], digest: str | None, host: str, port: int, terminal: Terminal
) -> None:
    from ray import serve

    from raytune_vlm.jobs.serving import DRAIN_SECONDS

    replicas = runtime.scale.most
    if not runtime.local:
        for recipe in recipes.values():
            require_shared({key: path for key, path in recipe.paths().items() if key.startswith("model.")}, (), False)
    elif (room := runtime.room()) < replicas:
        raise UserError(f"--replicas: each takes a GPU, and this machine has {room}")
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
    held = _deploy(runtime, recipes, digest, replicas).weight_bytes.remote().result()
    daemons = list(filter(_runs, psutil.Process().children()))
    with suppress(KeyboardInterrupt):
        terminal.say(f"The weights take {held / 2**20:,.0f} MiB{' in each replica' * (replicas > 1)}.")
        address = f"[{host}]" if ":" in host else host
        terminal.say(f"Serving at http://{address}:{port}/v1, {'with' if digest else 'without'} a key.")
        while True:
            time.sleep(1)
    terminal.say(f"Stopping. Open requests get {DRAIN_SECONDS} s to finish; a second signal drops them.")
    _drain(daemons)


def serve(
    runs: RecipeLike | Sequence[RecipeLike],
    overrides: Iterable[str] = (),
    port: int = 8000,
    host: str = "127.0.0.1",
    replicas: int = 1,
) -> None:
    """Answer OpenAI's API under /v1 until Ctrl-C or SIGTERM. Call it on the main thread.

    Each of `runs` is a finished run's folder, an export or a recipe. `overrides` apply to them all.
    """
    changes, digest = list(overrides), access.key_digest(host)
    recipes = {name: recipe_to_predict(run, changes) for name, run in by_name(listed(runs)).items()}
    if replicas < 1:
        raise UserError("--replicas must be 1 or more")
    scales = [recipe.scale for recipe in recipes.values()]
    scale = ScaleSettings(workers=replicas, device="cpu" if all(one.device == "cpu" for one in scales) else "auto")
    with quiet() as (terminal, log), Runtime(scale) as runtime, _until_signalled():
        if runtime.local:
            _require_free(host, port)
        else:
            runtime.scale = scale.model_copy(
                update={"cpus_per_worker": max(one.cpus_per_worker or 1 for one in scales)}
            )
        terminal.say(f"Loading {', '.join(recipes)}. The log is {log.path} until the server stops.")
        runtime.start()
        try:
            with _until_signalled():  # again, since Ray has put in a handler of its own
                _serve(runtime, recipes, digest, host, port, terminal)
        finally:
            if not runtime.local:  # a cluster would keep it
                from ray.serve import delete

                delete(_APPLICATION, _blocking=False)
