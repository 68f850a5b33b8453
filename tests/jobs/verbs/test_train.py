"""The `train` command on real Ray, DeepSpeed and MLflow."""

import ipaddress
import json
import os
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest
import yaml
from mlflow import MlflowClient
from pytest import approx

from raytune_vlm import load_recipe
from tests import tiny
from tests.harness import assert_ends, command, finish, fit, read_run, start_command, write_recipe
from tests.oracle import Oracle
from tests.pausing import Pauses
from tests.training.test_guarantees import assert_matches

pytestmark = pytest.mark.ray


def sockets_of(process):
    with suppress(psutil.NoSuchProcess):  # Ray ends idle workers at any time
        return process.net_connections()
    return []


@pytest.fixture(scope="module")
def trained(recipe_for, tmp_path_factory):
    """A run on two workers from a cold cache, and what was seen while it waited at step 2."""
    folder, recipe = tmp_path_factory.mktemp("trained"), recipe_for()
    recipe["data"]["cache"], recipe["output"] = "cache", "runs/two"
    pauses = Pauses(folder, "step-2")
    arguments = "train", write_recipe(recipe, folder / "recipe.yaml"), "scale.workers=2", *pauses.overrides
    process = start_command(*arguments)
    pauses.reached("step-2", process)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    seen = {
        "sockets": [s for member in family for s in sockets_of(member)],
        "second": command(*arguments, status=2),
    }
    pauses.release("step-2")
    seen["output"] = finish(process)
    assert_ends(family)
    return read_run(folder / "runs/two"), arguments, seen


def test_two_workers_equal_a_plain_loop(trained, recipe):
    run, oracle = trained[0], Oracle(recipe).add_lora(recipe["lora"])
    oracle.losses, oracle.norms = oracle.train(fit(recipe).loop.plan, run.curve("lr"), eps=1e-4)
    assert_matches(run, oracle)
    assert list(run.folder.parents[1].glob("cache/features-v2/*/blobs/*.bin"))


def test_the_run_folder_and_the_terminal(trained):
    run, _, seen = trained
    files = "adapter checkpoints metrics.jsonl predictions.jsonl recipe.yaml rejects.jsonl"
    files += " report.html result.json run.json train.log untuned_predictions.jsonl"
    assert sorted(file.name for file in run.folder.iterdir()) == files.split()
    assert run.result["records"] == {"train": 22, "validation": 7, "test": 0, "rejected": 0}
    assert (run.result["status"], run.result["steps"], run.curve("step")[0]) == ("finished", 6, 0)
    assert yaml.safe_load((run.folder / "recipe.yaml").read_text())["train"]["max_grad_norm"] == 1
    assert len(seen["output"].splitlines()) < 25 and "exact_match" in seen["output"] and "pid=" not in seen["output"]


def test_mlflow_has_the_run(trained):
    run = trained[0]
    client, run_id = MlflowClient(run.result["tracking"]["uri"]), run.result["tracking"]["run_id"]
    stored = client.get_run(run_id)
    assert (stored.info.status, stored.data.params["lora.rank"]) == ("FINISHED", "4")
    assert [point.value for point in client.get_metric_history(run_id, "loss")] == run.curve()
    assert stored.data.metrics["after/loss"] == run.result["after"]["loss"]
    assert "adapter/adapter_model.safetensors" in [file.path for file in client.list_artifacts(run_id, "adapter")]


def test_the_private_instance_stays_on_loopback(trained):
    sockets = trained[2]["sockets"]
    addresses = [ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end]
    assert len(addresses) > 10 and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)


def test_the_private_instance_leaves_rays_usual_ports_free(trained):
    ports = {one.laddr.port for one in trained[2]["sockets"] if one.status == psutil.CONN_LISTEN}
    assert len(ports) > 5 and not ports & {6379, 8265, 10001, 44217, 44227, 52365}


def test_a_second_process_a_finished_run_and_another_recipe(trained):
    run, arguments, seen = trained
    files = {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file()}
    assert "is in use by process" in seen["second"]
    assert "already finished" in command(*arguments)
    assert "train.lr: was 0.005, now 0.01" in command(*arguments, "train.lr=0.01", status=2)
    assert files == {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file()}


def test_evaluate_and_predict_repeat_the_runs_scores(trained, tmp_path):
    run = trained[0]
    output = command("evaluate", run.folder, "scale.workers=2", "--output", tmp_path / "scored.jsonl")
    assert f"{run.result['after']['loss']:.4g}" in output
    assert (tmp_path / "scored.jsonl").read_text() == (run.folder / "predictions.jsonl").read_text()
    earlier = run.lines("validation")[-2]
    scored = command("evaluate", run.folder, "scale.workers=1", "--step", earlier["step"])
    assert f"{earlier['validation']['loss']:.4g}" in scored and f"{run.result['after']['loss']:.4g}" not in scored
    source = run.folder.joinpath("recipe.yaml").read_text()
    validation = yaml.safe_load(source)["data"]["validation"][0]["path"]
    with open(validation) as file:
        unanswered = [(record := json.loads(line)) | {"messages": record["messages"][:-1]} for line in file]
    (tmp_path / "new.json").write_text(json.dumps(unanswered))
    new = f"data.validation=[{{path: {tmp_path}/new.json, format: messages, images: {os.path.dirname(validation)}}}]"
    limited = shutil.copytree(run.folder, tmp_path / "limited")  # `predict` takes every sample all the same
    (limited / "recipe.yaml").write_text(source.replace("max_samples: null", "max_samples: 2", 1))
    assert load_recipe(limited / "recipe.yaml").eval.max_samples == 2
    command("predict", limited, new, "--split", "validation", "scale.workers=1", "--output", tmp_path / "new.jsonl")
    predicted = [json.loads(line) for line in (tmp_path / "new.jsonl").read_text().splitlines()]
    assert predicted == [one | {"target": None} for one in run.predictions()]


def test_too_many_rejects_stop_the_job_before_training(recipe, tmp_path):
    file = tiny.write_chats(tmp_path, "bad", 5)
    (tmp_path / "bad-1.png").unlink()
    recipe = write_recipe(recipe, tmp_path / "r.yaml")
    assert "1 of 5 records are unusable" in command("train", recipe, f"data.train.0.path={file}", status=2)
    assert [file.name for file in (tmp_path / "run").iterdir()] == ["rejects.jsonl"]
    assert json.loads((tmp_path / "run/rejects.jsonl").read_text())["record"] == 4
    assert "1 record(s) rejected" in command("check", recipe, f"data.train.0.path={file}", "data.max_rejected=0.2")


def test_kills_mid_epoch_and_during_a_save_change_nothing(recipe, tmp_path):
    options = "lora.dropout=0.2", "train.epochs=6", "train.checkpoint_every=3", "train.ema=0.5"
    pauses = Pauses(tmp_path, "step-5", "save-9", "step-11", "save-15")
    arguments = "train", write_recipe(recipe, tmp_path / "r.yaml"), *options, *pauses.overrides
    process = start_command(*arguments)
    for place in ("step-5", "save-9"):
        os.kill(pauses.reached(place, process), signal.SIGKILL)
    for place in ("step-11", "save-15"):
        pauses.reached(place, process)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        output = finish(process, status=-9)
        assert_ends(family)
        assert place != "step-11" or output.count("Restarting") == 2
        process = start_command(*arguments)
    assert "Resuming from step 12" in finish(process)
    run, whole = read_run(tmp_path / "run"), fit(recipe, *options)
    assert run.curve() == approx(whole.curve(), abs=1e-5)
    assert run.result["after"] == approx(whole.result["after"], abs=1e-5)
    client = MlflowClient(run.result["tracking"]["uri"])
    (stored,) = client.search_runs([client.get_experiment_by_name("raytune_vlm").experiment_id])
    assert [point.step for point in client.get_metric_history(stored.info.run_id, "loss")] == list(range(1, 19))


def test_signals_checkpoint_and_the_layout_may_change(recipe, tmp_path):
    pauses, file = Pauses(tmp_path, "step-2", "step-4"), write_recipe(recipe, tmp_path / "r.yaml")
    two, one = ("scale.workers=2", "scale.zero=3"), ("scale.workers=1", "scale.zero=1")
    for layout, step, number in [(two, 2, signal.SIGINT), (one, 4, signal.SIGTERM)]:
        process = start_command("train", file, *pauses.overrides, *layout, start_new_session=True)
        pauses.reached(f"step-{step}", process)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        for member in family if number == signal.SIGTERM else ():  # Slurm and systemd reach other groups too
            with suppress(psutil.NoSuchProcess):
                member.terminate()
        time.sleep(3)
        pauses.release(f"step-{step}")
        assert f"Interrupted at step {step}" in finish(process, status=1)
        assert read_run(tmp_path / "run").result["status"] == "interrupted" and not list(tmp_path.glob("run/lease-*"))
        assert_ends(family)
    assert "Resuming from step 4" in command("train", file, *pauses.overrides, *two)
    assert read_run(tmp_path / "run").curve() == approx(fit(recipe).curve(), abs=1e-4)
