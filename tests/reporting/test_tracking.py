"""Trackers follow a run's folder."""

import http.server
import json
import shutil
import threading
from contextlib import suppress

import mlflow
import pytest
import sqlalchemy
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytune_vlm
from raytune_vlm.events import WarningEvent
from raytune_vlm.reporting import tracking
from raytune_vlm.reporting.mlflow_sync import mlflow_key
from raytune_vlm.reporting.settings import TrackingSettings
from tests.harness import fit
from tests.oracle import Oracle

pytestmark = pytest.mark.slow


def deliver(run, events=None, **settings):
    return tracking.Follower(
        TrackingSettings(**settings), str(run.folder), ([] if events is None else events).append
    ).finish()


def test_a_database_in_the_output_holds_the_whole_run(recipe):
    state = deliver(run := fit(recipe), mlflow_in_output=True)
    assert state["uri"] == str(run.folder / "mlflow.db") and not (run.folder.parent / "mlflow.db").exists()
    client = mlflow.MlflowClient(f"sqlite:///{state['uri']}")
    assert client.get_run(state["run_id"]).info.status == "FINISHED"
    assert [point.value for point in client.get_metric_history(state["run_id"], "loss")] == run.curve()


@pytest.mark.parametrize("named", [False, True])
def test_a_driver_that_dies_while_the_tables_are_made_leaves_no_half_database(recipe, tmp_path, monkeypatch, named):
    def die(connection, cursor, statement, *_):
        if "CREATE TABLE datasets" in statement:  # made, but its migration is not yet recorded
            raise SystemExit

    if named:
        monkeypatch.chdir(tmp_path)  # where MLflow then puts the artifacts
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other/runs.db")
    run = fit(recipe)
    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", die)
    try:
        assert deliver(run)["run_id"] is None
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "after_cursor_execute", die)
    assert not list(tmp_path.rglob("*.db"))
    state = deliver(run)
    assert mlflow.MlflowClient(state["uri"]).get_run(state["run_id"]).info.status == "FINISHED"


class Broken(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(500)


def test_a_server_that_answers_500_gets_a_warning_and_the_backlog_comes_later(recipe, monkeypatch):
    run, events = fit(recipe), []
    monkeypatch.setattr(tracking, "_LAST_TRIES", 2)
    with http.server.HTTPServer(("127.0.0.1", 0), Broken) as server, monkeypatch.context() as patch:
        threading.Thread(target=server.serve_forever).start()
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:{'hunter2' * 40}@127.0.0.1:{server.server_port}")
        state = deliver(run, events)
        server.shutdown()
    assert not state["delivered"] and "hunter2" not in str([state, events])
    assert [type(event) for event in events] == [WarningEvent] * 2
    first, second = deliver(run, experiment="mine", name="named"), deliver(run, experiment="mine")
    client = mlflow.MlflowClient(first["uri"])
    assert first == second and client.get_run(first["run_id"]).info.run_name == "named"
    assert client.get_run(first["run_id"]).info.experiment_id == client.get_experiment_by_name("mine").experiment_id
    assert [point.value for point in client.get_metric_history(first["run_id"], "loss")] == run.curve()


def test_a_server_that_drips_its_answer_does_not_hold_the_end_of_a_run(recipe, monkeypatch):
    run, events, over = fit(recipe, "train.max_steps=1", "data.validation=[]"), [], threading.Event()

    class Dripping(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
            with suppress(OSError):
                while not over.wait(0.05):
                    self.wfile.write(b" ")

    monkeypatch.setattr(tracking, "_PATIENCE_SECONDS", 0.5)
    with http.server.HTTPServer(("127.0.0.1", 0), Dripping) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        state = deliver(run, events)
        over.set()
    assert not state["delivered"] and "no answer in" in events[0].text and "again" in events[1].text


def test_the_database_lies_beside_the_run_whatever_the_folders_name(recipe, tmp_path):
    run = fit(recipe, "train.max_steps=1", "data.validation=[]")
    run.folder = shutil.move(run.folder, (home := tmp_path / "my%20runs, what? #1") / "run")
    assert deliver(run)["delivered"] and list(tmp_path.iterdir()) == [home]
    assert (home / "mlflow.db").exists() and list(home.glob("mlartifacts/*/artifacts/recipe.yaml"))


def test_mlflow_goes_on_after_its_run_or_experiment_is_deleted(recipe, monkeypatch):
    run, events = fit(recipe), []
    result = (run.folder / "result.json").read_text()
    follower = tracking.Follower(TrackingSettings(experiment="mine"), str(run.folder), events.append)
    client = mlflow.MlflowClient(follower.finish()["uri"])
    monkeypatch.setattr(tracking.time, "sleep", lambda seconds: None)

    def delivered(state):
        assert state["delivered"]
        assert [point.value for point in client.get_metric_history(state["run_id"], "loss")] == run.curve()
        info = client.get_run(state["run_id"]).info
        return info.lifecycle_stage, client.get_experiment(info.experiment_id).name, state.get("experiment")

    def resumed(steps):
        (run.folder / "result.json").write_text(json.dumps(json.loads(result) | {"steps": steps}))
        return follower.finish()

    client.delete_run(follower.mlflow.where()["run_id"])
    assert delivered(resumed(7)) == ("active", "mine", None)
    client.delete_experiment(client.get_experiment_by_name("mine").experiment_id)
    assert delivered(resumed(8)) == ("active", "mine-2", "mine-2")
    client.delete_experiment(client.get_experiment_by_name("mine-2").experiment_id)
    events.clear()
    assert delivered(deliver(run, events, experiment="mine")) == ("active", "mine-3", "mine-3") and not events


def test_mlflow_takes_any_key_and_keeps_them_apart(recipe):
    names = ["CTRL+C", "CTRL*C", "CTRL_C", "a//b", "a/../b", "/a", "a/", "..a", ".", "a\n", "x" * 300, "x" * 301]
    run, values = fit(recipe), {name: at for at, name in enumerate(names)}
    with (run.folder / "recipe.yaml").open("a") as file:
        file.writelines(f"{json.dumps(name)}: {at}\n" for name, at in values.items())
    with (run.folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 7, "time": 1, "loss": 0, **values}), file=file)
    (run.folder / "result.json").write_text(json.dumps(run.result | {"after": values}))
    state = deliver(run)
    data = mlflow.MlflowClient(state["uri"]).get_run(state["run_id"]).data
    assert state["delivered"] and data.params["CTRL_C"] == "2" and mlflow_key("CTRL+C").startswith("CTRL_C-")
    for name, at in values.items():
        assert int(data.params[key := mlflow_key(name)]) == data.metrics[key] == at
        assert data.metrics[mlflow_key(f"after/{name}")] == at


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
