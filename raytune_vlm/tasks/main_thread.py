"""Runs a function on a main thread. Ray trains on another, where no alarm can be set, and math-verify sets one."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from raytune_vlm.errors import UserError

T = TypeVar("T")
_lock = threading.Lock()


@functools.cache
def _helper() -> tuple[subprocess.Popen[bytes], Connection]:
    """It lives as long as this process does, so a function keeps its state."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno()), str(os.getpid())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment), ours


def on_main_thread(work: Callable[[], T], what: str) -> T:
    """Here if this is one, and otherwise in a helper process, to which `work` is pickled."""
    if threading.current_thread() is threading.main_thread():
        return work()
    with _lock:
        process, connection = _helper()
        try:
            connection.send(work)
            result: T | UserError = connection.recv()
        except (EOFError, ConnectionError):
            _helper.cache_clear()
            raise UserError(f"{what} ended its process, with status {process.wait()}") from None
    if isinstance(result, UserError):
        raise result
    return result


def _serve(connection: Connection, parent: psutil.Process) -> None:
    def follow() -> None:
        parent.wait()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C lets the step finish
    signal.signal(signal.SIGTERM, lambda *_: None)  # so does this, which still ends the programs that a function starts
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    threading.Thread(target=follow, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while work := connection.recv():
            try:
                connection.send(work())
            except UserError as error:
                connection.send(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), psutil.Process(int(sys.argv[2])))
