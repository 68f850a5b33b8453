"""Workers that are forked from a process which has imported their libraries."""

import json
import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from raytune_vlm.jobs.ray import fork_server
from raytune_vlm.jobs.ray.runtime import Runtime, model_environment
from raytune_vlm.training.settings import ScaleSettings

WORKER = """
import json, os, signal, sys
loaded = "numpy" in sys.modules
import numpy
found = [sys.argv[1:], os.getcwd(), os.environ.get("OWN"), os.environ.get("EARLY"), sys.stdin.read()]
found.append(list(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
print(json.dumps({"found": found, "loaded": loaded, "parent": os.getppid(), "draw": numpy.random.random()}))
"""


def launch(folder, *flags, **context):
    (script := folder / "worker.py").write_text(WORKER)
    given = "--serialized-runtime-env-context=" + json.dumps({"env_vars": {"OWN": "1"}, **context})
    command = [sys.executable, fork_server.__file__, *flags, script, "--port=1", "--language=PYTHON", given]
    done = subprocess.run(command, cwd=folder, input="typed", capture_output=True, text=True, check=True, timeout=120)
    return json.loads(done.stdout)


@pytest.fixture
def address(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv(fork_server.ADDRESS, f"{folder}/socket")
        yield f"{folder}/socket"


def test_a_forked_worker_finds_what_a_new_one_would(address, tmp_path):
    with fork_server.serving(address, ["numpy.random"], {"EARLY": "1"}) as server:
        first, second = launch(tmp_path), launch(tmp_path)
        flagged, prefixed = launch(tmp_path, "-s"), launch(tmp_path, command_prefix=["true", "&&"])
        tuned = launch(tmp_path, env_vars={"MALLOC_ARENA_MAX": "3"})
    assert first["loaded"] and first["parent"] == second["parent"] == server and first["draw"] != second["draw"]
    assert first["found"] == flagged["found"] == [["--port=1"], str(tmp_path), "1", None, "typed", []]
    assert not (flagged["loaded"] or prefixed["loaded"] or tuned["loaded"] or psutil.pid_exists(server))


def test_without_a_server_ray_starts_the_worker(address, tmp_path):
    with fork_server.serving(address, ["no_such_module"], {}):
        assert not launch(tmp_path)["loaded"]


@pytest.mark.ray
def test_a_private_instance_forks_its_workers_and_they_end_with_it():
    import ray

    def about():
        from ray._raylet import AuthenticationMode, get_authentication_mode

        blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        guarded = get_authentication_mode() == AuthenticationMode.TOKEN
        return "deepspeed" in sys.modules, blocked, guarded, os.environ["HOME"]

    with Runtime(ScaleSettings()) as runtime:
        runtime.expect_model(training=True)
        runtime.start()
        usual, for_models = (ray.remote(about).options(runtime_env=one).remote() for one in ({}, model_environment()))
        assert ray.get(usual) == ray.get(for_models) == (True, True, True, os.environ["HOME"])
        family = psutil.Process().children(recursive=True)
        ours = [one for one in family if any("fork_server" in word or "ray::" in word for word in one.cmdline())]
    assert len(ours) >= 5 and all(one.status() == "zombie" for one in psutil.wait_procs(ours, 20)[1])
