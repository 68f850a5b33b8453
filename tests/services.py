"""Real servers on loopback: a two-node Ray cluster, S3 and MLflow."""

import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import psutil

from raytune_vlm.jobs.ray import reaper
from raytune_vlm.jobs.ray.runtime import OFFLINE_RAY, private_home

# The `ray` command. The variable that keeps nodes on 127.0.0.1 also makes it refuse a second node, and without the
# variable it swaps 127.0.0.1 for the machine's outside address. So allow the node, and pin the address.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "127.0.0.1"
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, what, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.3)


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


class Service:
    def __init__(self, command, log, environment=None):
        with open(log, "a") as out:
            self.process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, env=environment)

    def stop(self):
        """Only the process that was started, and its descendants."""
        with suppress(psutil.NoSuchProcess):
            reaper.end(reaper.family_of({psutil.Process(self.process.pid)}))
        self.process.wait()


def start_s3(folder):
    port = free_port()
    server = Service([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], folder / "s3.log")
    wait_until(lambda: answers(f"http://127.0.0.1:{port}"), "S3")
    urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")).close()
    return server, s3_variables(port)


def s3_variables(port):
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "never-in-a-log", "AWS_DEFAULT_REGION": "us-east-1"}
    return {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true", **keys}


class Mlflow:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        stores = (
            f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db",
            f"--artifacts-destination={self.folder}/artifacts",
        )
        command = [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--host=127.0.0.1",
            f"--port={self.port}",
            "--workers=1",
            *stores,
        ]
        environment = {**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.server = Service(command, self.folder / "mlflow.log", environment)
        wait_until(lambda: answers(f"{self.uri}/health"), "MLflow")

    def stop(self):
        self.server.stop()


class Cluster:
    """A head and a second node from `ray start`, with one CPU each and token authentication."""

    def __init__(self, folder, variables):
        self.folder, self.address, self.dashboard = folder, f"127.0.0.1:{free_port()}", free_port()
        self.url = f"http://127.0.0.1:{self.dashboard}"
        self.environment = {
            **os.environ,
            **OFFLINE_RAY,
            **variables,
            "HOME": private_home(str(folder)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "150",  # on a busy machine
            "RAY_agent_register_timeout_ms": "150000",
            "RAY_health_check_period_ms": "1000",
            "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
        }
        self.nodes = []

    def start(self):
        self.start_head()
        self.add_node()

    def start_head(self):
        folder = self.folder
        self.head_only = folder / "head-only"
        self.head_only.mkdir()
        head = (
            "--head",
            f"--port={self.address.split(':')[1]}",
            f"--dashboard-port={self.dashboard}",
            f"--temp-dir={folder}/r",
        )
        self.head = self._node(
            "head", [], *head, "--dashboard-host=127.0.0.1", f"--ray-client-server-port={free_port()}"
        )

    def add_node(self):
        # Where the kernel allows it, the second node gets a folder hidden from it, as a disk of another machine is.
        hide = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.head_only]
        self.hides = sys.platform == "linux" and not subprocess.run([*hide, "true"], capture_output=True).returncode
        self.second = self._node("second", hide if self.hides else [], f"--address={self.address}")

    def _node(self, name, prefix, *options):
        ports = f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"
        sizes = "--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000"
        command = [
            *prefix,
            sys.executable,
            "-c",
            RAY_ON_LOOPBACK,
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
            *ports,
            *sizes,
            *options,
        ]
        log = self.folder / f"{name}.log"
        self.nodes.append(node := Service(command, log, {**self.environment, "PYTHONUNBUFFERED": "1"}))
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.process.poll() is not None, name)
        assert node.process.poll() is None, log.read_text()
        return node

    def ray(self, *arguments, **options):
        command = ["ray", *map(str, arguments)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=self.environment, **options
        )

    def stop(self):
        for node in reversed(self.nodes):
            node.stop()
