"""Ends a private Ray instance's processes with the driver that started them, even when the driver is killed.

The kernel does that for Ray's daemons only. Their agents stay for a minute, and a worker that hangs while exiting stays
for good. This file is also the program that watches, so it imports nothing of the package.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def family_of(members: set[psutil.Process]) -> set[psutil.Process]:
    """Those that still run, and their descendants. A `Process` is never mistaken for a later one with its id."""
    parents = {process: process.info["ppid"] for process in psutil.process_iter(["ppid"])}
    family: set[psutil.Process] = set()
    generation = {member for member in members if member.is_running()}
    while generation:
        family |= generation
        ids = {member.pid for member in generation}
        generation = {process for process, parent in parents.items() if parent in ids} - family
    return family


def end(family: set[psutil.Process]) -> None:
    for process in family:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def watched(daemons: set[psutil.Process], scratch: str) -> Iterator[None]:
    """If this process dies within the block, the daemons and all that they started end, and the folder is removed."""
    ids = [str(os.getpid()), *(str(daemon.pid) for daemon in daemons)]
    with subprocess.Popen(
        [sys.executable, "-P", __file__, scratch, *ids],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a signal to the driver's group must not reach it
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _watch(scratch: str, driver: int, *daemons: int) -> None:
    """An orphan no longer shows whose it was, so the family is noted while the driver lives."""
    family = {process for process in psutil.process_iter() if process.pid in daemons}
    seen: list[int] = []
    while os.getppid() == driver:
        if (ids := psutil.pids()) != seen:  # listing them is far cheaper than asking each for its parent
            seen, family = ids, family_of(family)
        time.sleep(1)
    end(family_of(family))
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1], *map(int, sys.argv[2:]))
