"""`ray job submit` on a two-node cluster, with everything on S3 and a real MLflow server.

The tests run in order, because the last one takes the second node away.
"""

import json
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from mlflow import MlflowClient
from pytest import approx

from raytune_vlm import storage
from raytune_vlm.training.journal import read_metrics
from tests import services
from tests.harness import ROOT, finish, fit
from tests.pausing import Pauses

pytestmark = [pytest.mark.ray, pytest.mark.cluster]
# Two nodes on one machine unpack a job's files into the same folder, the second deleting it under a running driver.
UNPACK_EVERYWHERE = (
    "import ray; ray.init(); task = ray.remote(lambda: 0); "
    "ray.get([task.options(label_selector={'ray.io/node-id': node['NodeID']}).remote() for node in ray.nodes()])"
)


@pytest.fixture(scope="module")
def site(recipe_for, home):
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rv")))  # short, for Ray's sockets
        s3, variables = services.start_s3(folder)
        stack.callback(s3.stop)
        for name, value in variables.items():
            patch.setenv(name, value)
        (mlflow := services.Mlflow(folder)).start()
        stack.callback(mlflow.stop)
        cluster = services.Cluster(folder, variables | {"MLFLOW_TRACKING_URI": mlflow.uri, "PYTHONPATH": ""})
        stack.callback(cluster.stop)
        cluster.start()
        recipe = recipe_for()
        storage.copy_folder(str(home / "pictures"), "s3://bucket/data")
        storage.copy_folder(recipe["model"]["name"], "s3://bucket/model")
        recipe["model"]["name"] = "model"
        recipe["data"] = {
            split: [{"path": f"data/{split}.*l", "format": "messages"}] for split in ("train", "validation")
        }
        recipe["data"]["cache"] = "cache"
        storage.write("s3://bucket/recipe.yaml", yaml.safe_dump(recipe).encode())

        start = "job", "submit", f"--address={cluster.url}", "--runtime-env=cluster/runtime-env.yaml"
        finish(cluster.ray(*start, "--", "python", "-c", UNPACK_EVERYWHERE, cwd=ROOT))

        def submit(verb, name, *overrides):
            ours = "python", "-m", "raytune_vlm", verb, "s3://bucket/recipe.yaml", f"output=s3://bucket/{name}"
            return cluster.ray(*start, f"--submission-id={name}", "--", *ours, *overrides, cwd=ROOT)

        yield SimpleNamespace(cluster=cluster, mlflow=mlflow, submit=submit, client=MlflowClient(mlflow.uri))


def result_of(name):
    return storage.read_json(f"s3://bucket/{name}/result.json")


def losses(name):
    return [line["loss"] for line in read_metrics(f"s3://bucket/{name}") if "loss" in line]


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [("a", "output=runs/x", "Ray deletes when the job ends"), ("b", "scale.workers=3", "there is room for 2")],
)
def test_a_job_that_cannot_work_fails_with_the_fix(site, name, override, message):
    assert message in finish(site.submit("train", name, override), status=1)


def test_a_node_local_path_is_refused(site):
    if not site.cluster.hides:
        pytest.skip("hiding a folder from one node needs a mount namespace")
    output = finish(site.submit("train", "local", f"data.cache={site.cluster.head_only}/cache"), status=1)
    assert "data.cache" in output and "on this node only" in output and "s3://" in output


def test_a_sweep_of_two_worker_trials_in_which_asha_stops_one(site):
    space = "tune.space={train.lr: {grid: [2e-2, 1e-6]}}", "train.min_lr=0", "train.epochs=10", "eval.generate=false"
    output = finish(site.submit("tune", "sweep", "scale.workers=2", *space), timeout=400)
    result = result_of("sweep")
    assert [(trial["status"], trial["params"]["train.lr"]) for trial in result["trials"]] == [
        ("finished", 2e-2),
        ("stopped", 1e-6),
    ]
    assert result["trials"][1]["steps"] < 30 and storage.exists("s3://bucket/sweep/adapter/adapter_model.safetensors")
    assert "trial-0001: stopped" in output and "pid=" not in output
    parent = site.client.get_run(result["tracking"]["run_id"])
    children = site.client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert {run.info.run_name: run.info.status for run in children} == {
        "trial-0000": "FINISHED",
        "trial-0001": "KILLED",
    }
    assert all(
        run.data.tags["raytune_vlm.data_fingerprint"] and run.data.tags["raytune_vlm.code_version"] for run in children
    )


def test_an_elastic_run_outlives_a_job_stop_a_preemption_and_an_mlflow_outage(site, recipe, tmp_path):
    cluster, pauses = site.cluster, Pauses(tmp_path, "step-1", "step-2", "step-4", "step-6")
    arguments = "output=s3://bucket/elastic", "scale.workers=[1,2]", *pauses.overrides
    job = site.submit("train", "first", *arguments)
    pauses.reached("step-1", job)
    stopping = cluster.ray("job", "stop", f"--address={cluster.url}", "first")
    services.wait_until(
        lambda: "Stopping after" in finish(cluster.ray("job", "logs", f"--address={cluster.url}", "first")), "SIGTERM"
    )
    time.sleep(1)
    pauses.release("step-1")
    finish(stopping), finish(job)
    assert (result_of("elastic")["status"], result_of("elastic")["steps"]) == ("interrupted", 1)

    site.mlflow.stop()
    job = site.submit("train", "second", *arguments)
    pauses.reached("step-2", job)
    nodes = json.loads(finish(cluster.ray("list", "nodes", f"--address={cluster.url}", "--format=json")))
    second = next(node["node_id"] for node in nodes if not node["is_head_node"])
    reason = "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=120"
    finish(cluster.ray("drain-node", f"--address={cluster.address}", f"--node-id={second}", *reason))
    time.sleep(5)
    pauses.release("step-2")
    pauses.reached("step-4", job)
    assert storage.exists("s3://bucket/elastic/checkpoints/step-00000002/manifest.json")
    cluster.second.stop()
    pauses.release("step-4")
    pauses.reached("step-6", job)
    site.mlflow.start()
    pauses.release("step-6")
    output = finish(job)
    assert all(text in output for text in ("Restarting with 1 worker", "Resuming from step 3", "MLflow is not taking"))
    assert losses("elastic") == approx(fit(recipe).curve(), abs=1e-4)
    history = site.client.get_metric_history(result_of("elastic")["tracking"]["run_id"], "loss")
    assert [point.value for point in history] == approx(losses("elastic"), abs=1e-4)
    files = [f"s3://bucket/elastic/{name}" for name in storage.listing("s3://bucket/elastic", recursive=True)]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in storage.read(file) for file in files)
