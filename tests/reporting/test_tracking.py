"""Trackers follow a run's folder."""

import http.server
import threading

import mlflow
import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytune_vlm
from raytune_vlm.events import WarningEvent
from raytune_vlm.reporting import tracking
from raytune_vlm.reporting.settings import TrackingSettings
from tests.harness import fit
from tests.oracle import Oracle

pytestmark = pytest.mark.slow


def deliver(run, events=None, **settings):
    return tracking.Follower(
        TrackingSettings(**settings), str(run.folder), ([] if events is None else events).append
    ).finish()


class Broken(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(500)


def test_a_server_that_answers_500_gets_a_warning_and_the_backlog_comes_later(recipe, monkeypatch):
    run, events = fit(recipe), []
    monkeypatch.setattr(tracking, "_LAST_TRIES", 2)
    with http.server.HTTPServer(("127.0.0.1", 0), Broken) as server, monkeypatch.context() as patch:
        threading.Thread(target=server.serve_forever).start()
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{server.server_port}")
        state = deliver(run, events)
        server.shutdown()
    assert not state["delivered"] and "hunter2" not in str(state)
    assert [type(event) for event in events] == [WarningEvent] * 2
    first, second = deliver(run, experiment="mine", name="named"), deliver(run, experiment="mine")
    client = mlflow.MlflowClient(first["uri"])
    assert first == second and client.get_run(first["run_id"]).info.run_name == "named"
    assert client.get_run(first["run_id"]).info.experiment_id == client.get_experiment_by_name("mine").experiment_id
    assert [point.value for point in client.get_metric_history(first["run_id"], "loss")] == run.curve()


def test_tensorboard_and_wandb(recipe, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = fit(recipe)
    assert deliver(run, mlflow=False, tensorboard=True, wandb=True) == {"delivered": True}
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == approx(run.curve())
    assert [event.step for event in events.Scalars("validation/anls")] == [0, 3, 6]
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for loss in run.curve())
    assert not (tmp_path / "mlflow.db").exists()


def test_trackers_get_every_so_many_steps_and_tensorboard_a_folder_of_its_own(recipe, tmp_path):
    run = fit(recipe)
    state = deliver(run, every=2, name="mine", tensorboard=True, tensorboard_folder=tmp_path / "logs")
    events = EventAccumulator(str(tmp_path / "logs/mine")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [2, 4, 6]
    assert [event.step for event in events.Scalars("validation/loss")] == [0, 3, 6]
    points = mlflow.MlflowClient(state["uri"]).get_metric_history(state["run_id"], "loss")
    assert [point.value for point in points] == run.curve()[1::2] and not (run.folder / "tensorboard").exists()


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_is_registered_and_loads_back(recipe, tmp_path, monkeypatch, merge):
    need_validation = "train.best_metric=loss", "eval.train_samples=2", "tune.space.train.lr={choice: [0.01]}"
    run, oracle = fit(recipe, *need_validation), Oracle(recipe)
    raytune_vlm.export(run.folder, tmp_path / "out", merge=merge, register="reader")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    model = mlflow.pyfunc.load_model("models:/reader/1")
    record = oracle.records["validation-0"]
    row = {"prompt": record["messages"][0]["content"][1]["text"], "images": [str(oracle.folder / record["images"][0])]}
    assert model.predict([row]) == [one["prediction"] for one in run.predictions() if one["id"] == "validation-0"]
    assert not list(tmp_path.rglob("*.pkl"))
