"""What a killed driver leaves behind, on plain processes. The kill tests of `train` and `tune` check it on Ray."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.harness import assert_ends, running

pytestmark = pytest.mark.slow

# The daemon starts a worker when told to. Like Ray's, the worker has a group of its own.
DAEMON = """
import subprocess, time
input()
print(subprocess.Popen(["sleep", "90"], process_group=0).pid, flush=True)
time.sleep(90)
"""
DRIVER = f"""
import subprocess, sys, time, psutil
from raytune_vlm.jobs.ray.reaper import watched
daemon = subprocess.Popen([sys.executable, "-c", {DAEMON!r}])
with watched({{psutil.Process(daemon.pid)}}, sys.argv[1]):
    print(subprocess.Popen(["sleep", "90"], process_group=0).pid, flush=True)
    time.sleep(90)
"""


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_driver_takes_its_instance_along_and_nothing_else(kill, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    driver = subprocess.Popen([sys.executable, "-c", DRIVER, scratch], process_group=0, **pipes)
    bystander = psutil.Process(int(driver.stdout.readline()))
    print(file=driver.stdin, flush=True)
    worker = psutil.Process(int(driver.stdout.readline()))
    family = set(psutil.Process(driver.pid).children(recursive=True)) - {bystander}
    time.sleep(5)  # the watcher starts, and looks once a second
    assert worker in family and len(running(family)) == 3 and scratch.exists()
    kill(driver.pid, signal.SIGKILL)
    driver.wait()
    assert_ends(family)
    assert running([bystander]) and not scratch.exists()
    bystander.kill()
