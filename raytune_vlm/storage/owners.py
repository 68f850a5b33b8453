"""Names the process behind a lease or a claim, and tells whether it is still there."""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}


def is_here(owner: Mapping[str, Any]) -> bool:
    return bool(owner["host"] == socket.gethostname())


def is_alive(owner: Mapping[str, Any]) -> bool:
    """Of another host's process, only the time at which its word `expires` can tell."""
    if not is_here(owner):
        return bool(time.time() <= owner["expires"])
    try:
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
