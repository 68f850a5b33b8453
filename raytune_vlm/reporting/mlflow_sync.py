"""Copies run folders into MLflow.

The folder is the truth and MLflow follows it. How far a run was delivered is kept in MLflow itself, so an outage, a
retry or a resume leaves one run with each metric once.
"""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from raytune_vlm import release, storage
from raytune_vlm.credentials import without_secrets
from raytune_vlm.reporting.settings import TrackingSettings
from raytune_vlm.settings import fingerprint, flatten, parse_yaml
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import Tail, curves, line_order

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "stopped": "KILLED"}
_ARTIFACTS = ("recipe.yaml", "result.json", "report.html", "predictions.jsonl", "rejects.jsonl", "best.yaml")
_KEY_LENGTH = 250


def code_version() -> str:
    """The release, and a hash of the source that tells edits apart where there is no git."""
    root = os.path.dirname(os.path.dirname(__file__))
    source = [storage.digest(f"{root}/{name}") for name in storage.listing(root, True) if name.endswith(".py")]
    return f"{release.VERSION}+{fingerprint(source)[:10]}"


def mlflow_key(name: str) -> str:
    """A name that MLflow takes for a parameter or metric. One that had to change ends in a hash, and stays distinct."""
    clean = "/".join(part if part.strip(".") else "_" for part in re.sub(r"[^\w/.: -]", "_", name).split("/"))
    clean = re.sub(r"^\.\.", "_", clean)
    return name if clean == name and len(name) <= _KEY_LENGTH else f"{clean[: _KEY_LENGTH - 7]}-{fingerprint(name)[:6]}"


def _sqlite_file(uri: str) -> str | None:
    from sqlalchemy import make_url

    name = make_url(uri).database if uri.startswith("sqlite") else None
    return os.path.abspath(name) if name and name != ":memory:" and not name.startswith("file:") else None


def _create_database(file: str) -> None:
    """MLflow makes its tables over several seconds, and can never open a file whose maker was killed meanwhile."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as scratch:
        MlflowClient(uri := f"sqlite:///{scratch}/mlflow.db", uri)
        storage.copy(os.path.join(scratch, "mlflow.db"), file)


class MlflowSync:
    name = "MLflow"

    def __init__(self, settings: TrackingSettings, output: str, in_output: bool = False) -> None:
        """With `in_output` and no server, the database is temporary, and is copied to the output as each run ends."""
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # before MLflow is imported
        self.settings, self.output = settings, output
        self._home = storage.locate(storage.parent(output))[1] if storage.is_local(output) else storage.user_cache()
        self._embedded = not os.environ.get("MLFLOW_TRACKING_URI")
        self._copy = storage.join(output, "mlflow.db") if in_output and self._embedded else None
        if self._copy:  # a later start makes it anew from the folder
            self._scratch = tempfile.TemporaryDirectory()
            self._home = self._scratch.name
        quoted = self._home.replace("%", "%25").replace("?", "%3F")
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quoted}/mlflow.db"
        self.expect: Callable[[int], None] = lambda size: None
        self._tails: dict[str, Tail] = {}
        self.run_ids: dict[str, str] = {}
        self._delivered: dict[str, int] = {}
        self._client: Any = None
        self._experiment_name, self._code = settings.experiment, ""

    def _connect(self) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the follower retries, without blocking
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        from filelock import FileLock
        from mlflow import MlflowClient

        database = _sqlite_file(self.uri)
        os.makedirs(beside := os.path.dirname(database) if database else self._home, exist_ok=True)
        self.expect(0)
        lock = nullcontext() if self.uri.startswith("http") else FileLock(os.path.join(beside, ".mlflow.lock"))
        with lock:  # two new runs must not both create the tables
            if database and not os.path.exists(database):
                _create_database(database)
            client = MlflowClient(self.uri, self.uri)
            for number in itertools.count(1):  # a deleted experiment keeps its name, and is not ours to restore
                name = self.settings.experiment + f"-{number}" * (number > 1)
                if not (found := client.get_experiment_by_name(name)) or found.lifecycle_stage == "active":
                    break
            artifacts = Path(self._home, "mlartifacts").as_uri() if self._embedded else None
            self._experiment = found.experiment_id if found else client.create_experiment(name, artifacts)
        self._client, self._experiment_name, self._code = client, name, self._code or code_version()

    def _open(self, folder: RunFolder, record: dict[str, Any]) -> str:
        from mlflow.entities import Param

        client, top = self._client, folder.uri == self.output
        found = client.search_runs([self._experiment], f"tags.`raytune_vlm.id` = '{record['id']}'")
        tags = {
            "raytune_vlm.id": record["id"],
            "raytune_vlm.folder": folder.uri,
            "raytune_vlm.data_fingerprint": fingerprint({k: v for k, v in record["inputs"].items() if k != "model"}),
            "raytune_vlm.code_version": self._code,
            **({} if top else {"mlflow.parentRunId": self.run_ids[self.output]}),
        }
        name = (top and self.settings.name) or storage.name(folder.uri)
        run = found[0] if found else client.create_run(self._experiment, tags=tags, run_name=name)
        values = {mlflow_key(key): value for key, value in flatten_recipe(folder).items()}
        params = [Param(key, str(value)[:500]) for key, value in values.items() if key not in run.data.params]
        for start in range(0, len(params), 100):
            client.log_batch(run.info.run_id, params=params[start : start + 100])
        for key, value in values.items():  # MLflow never changes a parameter
            if run.data.params.get(key, text := str(value)[:500]) != text:
                client.set_tag(run.info.run_id, mlflow_key(f"raytune_vlm.now.{key}"), text)
        client.update_run(run.info.run_id, "RUNNING")
        self._delivered[folder.uri] = int(run.data.tags.get("raytune_vlm.delivered", -1))
        return run.info.run_id

    def sync(self, folder: RunFolder, record: dict[str, Any], result: dict[str, Any] | None) -> None:
        try:
            self._sync(folder, record, result)
        except Exception:  # the experiment or the run may have been deleted, so the next try looks for both again
            self._client, self._delivered = None, {}
            raise

    def _sync(self, folder: RunFolder, record: dict[str, Any], result: dict[str, Any] | None) -> None:
        if self._client is None:
            self._connect()
        from mlflow.entities import Metric, RunTag

        if folder.uri not in self._delivered:
            self.expect(0)
            self.run_ids[folder.uri] = self._open(folder, record)
            self._tails[folder.uri] = Tail(folder.uri, self.settings.every)
        run_id = self.run_ids[folder.uri]
        lines, _ = self._tails[folder.uri].read()
        lines = [line for line in lines if line_order(line) > self._delivered[folder.uri]]
        for start in range(0, len(lines), 50):
            self.expect(0)
            some = lines[start : start + 50]
            metrics = [
                Metric(mlflow_key(name), value, int(line["time"] * 1000), line["step"])
                for line in some
                for name, value in curves(line).items()
            ]
            self._client.log_batch(run_id, metrics, tags=[RunTag("raytune_vlm.delivered", str(line_order(some[-1])))])
            self._delivered[folder.uri] = line_order(some[-1])
        if result:
            self._close(folder, run_id, result)

    def _close(self, folder: RunFolder, run_id: str, result: dict[str, Any]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [
            Metric(mlflow_key(f"{stage}/{name}"), value, int(time.time() * 1000), result.get("steps", 0))
            for stage in ("before", "after", "test")
            for name, value in (result.get(stage) or {}).items()
            if value is not None
        ]
        self._client.log_batch(run_id, metrics, tags=[RunTag("raytune_vlm.status", result["status"])])
        if not self._copy:  # which lies among these files already
            self._log_files(folder, run_id, result)
        self._client.set_terminated(run_id, _STATUS[result["status"]])
        if self._copy:
            storage.copy(os.path.join(self._home, "mlflow.db"), self._copy)

    def _log_files(self, folder: RunFolder, run_id: str, result: dict[str, Any]) -> None:
        for name in _ARTIFACTS:
            if storage.exists(folder.path(name)):
                self.expect(len(content := storage.read(folder.path(name))))
                self._client.log_text(run_id, content.decode(), name)
        if result.get("weights") and folder.uri == self.output:
            files = storage.listing(uri := folder.path(result["weights"]), True)
            self.expect(sum(storage.info(storage.join(uri, name)).size for name in files))
            with storage.fetched(uri) as weights:
                self._client.log_artifacts(run_id, weights, result["weights"])
        self.expect(0)

    def where(self) -> dict[str, Any]:
        moved = {} if self._experiment_name == self.settings.experiment else {"experiment": self._experiment_name}
        return {"uri": without_secrets(self._copy or self.uri), "run_id": self.run_ids.get(self.output), **moved}


def flatten_recipe(folder: RunFolder) -> dict[str, Any]:
    return dict(flatten(parse_yaml(storage.read(folder.path("recipe.yaml")), "recipe.yaml")))
