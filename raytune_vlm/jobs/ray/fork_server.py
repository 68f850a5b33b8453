"""Imports once what a private instance's worker processes need, and forks each of them from there.

Ray starts a worker by running this file in place of its own launcher. That process hands its arguments to the server,
and waits. The file is also the server's program, so it imports nothing of the package, and little else.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

ADDRESS = "RAYTUNE_VLM_FORK_SERVER"  # the variable that names the server's socket
_READ_AT_START = ("MALLOC_", "GLIBC_", "LD_")  # variables that a forked process cannot be given
_CONTEXT = "--serialized-runtime-env-context="


@contextmanager
def serving(address: str, modules: Sequence[str], variables: Mapping[str, str]) -> Iterator[int]:
    """Yields the server's process id. Requests wait until it has imported the modules, under these variables."""
    # Ray sets the same for a worker before that imports a library with threads, which would not survive a fork.
    environment = {**os.environ, **variables, "OMP_NUM_THREADS": "1"}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        given = json.dumps([listener.fileno(), sys.path, modules])
        streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", __file__, "--serve", given]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment, **streams)
    with server:
        try:
            yield server.pid
        finally:
            server.kill()


def _serve(descriptor: int, path: list[str], modules: list[str]) -> dict[str, Any]:
    """Returns only in a forked process, with its request. The server ends when the driver's pipe to it closes."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # those are for the driver
    own, before, sys.path = sys.path, dict(os.environ), list(path)
    gc.disable()  # imports make a million objects and no garbage; frozen, they slow no later collection either
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    sys.path = own + [one for one in sys.path if one not in path]  # libraries add folders of their own
    set_by_imports = {name: value for name, value in os.environ.items() if before.get(name) != value}
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as asking:
                if not os.fork():
                    return _take_over(asking, set_by_imports)
    os._exit(0)


def _take_over(asking: socket.socket, set_by_imports: Mapping[str, str]) -> dict[str, Any]:
    """Become the process that Ray started, as far as a worker can tell."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(socket.recv_fds(asking, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with asking.makefile("rb") as stream:
        request: dict[str, Any] = json.load(stream)
    variables = request["variables"]
    if any(os.environ.get(name) != variables[name] for name in variables if name.startswith(_READ_AT_START)):
        os._exit(0)
    asking.send(b".")
    asking.detach()  # it stays open for as long as this process lives
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update({**set_by_imports, **variables})
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()  # or every worker would draw the same
    return request


def _ask(arguments: list[str]) -> bool:
    """Returns when the worker has ended; or False, at once, if the server cannot start it."""
    given = next((one.removeprefix(_CONTEXT) for one in arguments if one.startswith(_CONTEXT)), "")
    context = json.loads(given or "{}")
    request = {
        "arguments": [one for one in arguments if not one.startswith((_CONTEXT, "--language="))],
        "variables": {**os.environ, **context.get("env_vars", {})},
        "folder": os.getcwd(),
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    }
    plain = not context.get("command_prefix") and context.get("py_executable", sys.executable) == sys.executable
    if not plain or not arguments[0].endswith(".py"):  # it is to run under another interpreter, or with its flags
        return False
    with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        server.connect(os.environ[ADDRESS])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(request).encode())
        server.shutdown(socket.SHUT_WR)
        return bool(server.recv(1)) and not server.recv(1)
    return False


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        sys.argv = _serve(*json.loads(sys.argv[2]))["arguments"]
        runpy.run_path(sys.argv[0], run_name="__main__")
    elif not _ask(sys.argv[1:]):
        os.execv(sys.executable, [sys.executable, "-m", "ray._private.workers.setup_worker", *sys.argv[1:]])
