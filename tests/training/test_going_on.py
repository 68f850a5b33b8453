"""A run that is lengthened, overwritten, damaged or taken over, through the frame that `train` puts around it."""

import json
import shutil
import socket
import time
from contextlib import suppress

import mlflow
import psutil
import pytest
import torch
from pytest import approx

from raytune_vlm import RunError, UserError, load_recipe, storage
from raytune_vlm.jobs.run.lifecycle import recorded, require_same_settings, run_in_folder, training_spec
from raytune_vlm.jobs.run.saved import as_started
from raytune_vlm.lm.model import LanguageModel
from raytune_vlm.training import leases
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import Journal, Tail, read_metrics
from raytune_vlm.training.loop import Signal
from tests.harness import ROOT, Laptop, fit, read_run, ready_for, said
from tests.objectives.conftest import GRPO, chained, recipe_of  # noqa: F401
from tests.services import wait_until


class Roomy(Laptop):
    def require_room(self):
        pass


def train(recipe, *overrides, overwrite=False, **hooks):
    """`train`, with the loop in this process."""
    loaded = load_recipe(recipe, ["tracking.mlflow=false", *overrides])
    with suppress(UserError):  # `train` has Ray read the data, unless it is in the cache
        ready_for(loaded, f"output={loaded.output}-unused")

    def body(task, splits, terminal):
        with recorded(RunFolder(loaded.output), splits.counts()) as result:
            spec = training_spec(loaded, task, splits, loaded.layout("cpu"))
            result |= spec.loop(torch.device("cpu"), terminal, **hooks).fit()

    run_in_folder(loaded, Roomy(loaded.scale), body, overwrite=overwrite)
    return read_run(loaded.output)


@pytest.fixture
def recipe(recipe_for, tmp_path):
    recipe = recipe_for("llama")
    recipe["train"] |= {"epochs": 1, "min_lr": 0}
    return recipe | {"eval": {"generate": False}, "output": str(tmp_path / "run")}


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_finished_run_goes_on_along_the_longer_schedule(recipe, capfd):
    first = train(recipe, "tracking.mlflow=true").curve()
    run = train(recipe, "train.epochs=2", "eval.every=2", "tracking.mlflow=true")
    assert "6 steps instead of 3, and keeps its optimizer. From step 4 " in (output := capfd.readouterr().out)
    assert "schedule: 0.0025, after 0.001667." in output
    assert run.curve()[:3] == first and (run.result["steps"], run.result["resumed_from"]) == (6, 3)
    assert run.curve("lr") == approx([5e-3 * share for share in (1, 2 / 3, 1 / 3, 3 / 6, 2 / 6, 1 / 6)])
    assert [line["step"] for line in run.lines("validation")] == [0, 3, 4, 6]
    client, run_id = mlflow.MlflowClient(run.result["tracking"]["uri"]), run.result["tracking"]["run_id"]
    assert [point.value for point in client.get_metric_history(run_id, "loss")] == run.curve()
    assert client.get_run(run_id).data.tags["raytune_vlm.now.train.epochs"] == "2"
    before = files_of(run.folder)
    train(recipe, "train.max_steps=6")
    assert "leaves the run at 6 steps" in capfd.readouterr().out
    for change, words in [("train.epochs=1", "only be lengthened"), ("train.seed=1", "a different run")]:
        with pytest.raises(UserError, match=rf"(?s){words}.*was .*model\.init_from=.*--overwrite"):
            train(recipe, change)
    for change in ("train.epochs=3", "eval.every=1"):
        with pytest.raises(UserError, match=change.partition("=")[0]):
            require_same_settings(load_recipe(recipe, ["train.epochs=2", "eval.every=2", change]), sweep=True)
    assert files_of(run.folder) == before
    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(UserError, match="no longer has the checkpoint of step 6"):
        train(recipe, "train.epochs=3")


@pytest.mark.parametrize("last", [{"name": "dpo"}, GRPO | {"beta": 0.1}], ids=["dpo", "grpo"])
def test_at_a_constant_rate_a_lengthened_last_phase_equals_a_longer_run(recipe_of, last, tmp_path):  # noqa: F811
    recipe = chained(recipe_of, last) | {"output": str(tmp_path / "run"), "eval": {"generate": False, "before": False}}
    recipe["train"] |= {"schedule": "constant", "max_steps": 1, "global_batch_size": 4}
    assert train(recipe).result["steps"] == 2
    with pytest.raises(UserError, match=r"is past train\.phases\.0"):
        train(recipe, "train.max_steps=2")
    run, whole = train(recipe, longer := "train.phases.1.max_steps=3"), fit(recipe, longer)
    assert run.curve() == whole.curve() and run.result["after"] == whole.result["after"]
    torch.testing.assert_close(run.weights(), whole.weights(), atol=0, rtol=0)


def test_a_run_that_stopped_early_is_not_lengthened(recipe):
    patient = "train.lr=1e-30", "train.best_metric=loss", "train.early_stopping=1", "eval.every=1"
    assert train(recipe, *patient).result["steps"] == 2
    with pytest.raises(UserError, match=r"ended at step 2 by train\.early_stopping"):
        train(recipe, *patient, "train.epochs=2")


@pytest.mark.usefixtures("recipe_for")
def test_a_stored_run_goes_on_and_keeps_its_decay_to_zero(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1")
    rates = train(as_started(load_recipe(folder / "recipe.yaml")), "train.max_steps=11").curve("lr")
    assert rates[2:] == approx([5e-4 * left for left in range(8, -1, -1)])


def test_overwrite_deletes_only_what_the_run_wrote_and_never_what_the_next_needs(recipe, tmp_path):
    folder = train(recipe, "lora.rank=0", "eval={keep_predictions: true, max_new_tokens: 1}").folder
    mine = [folder / name for name in ("notes.txt", "checkpoints/mine/a", "adapter/a", "trials/trial-0000/a")]
    for file in [*mine, folder / "trials/trial-0000/result.json", folder / "trials/trial-0001/params.json"]:
        storage.write(str(file), b"{}")
    (tmp_path / "link").symlink_to(folder)
    before, scored = files_of(folder), f"{{path: {folder}/predictions.jsonl, format: qa}}"
    for needed in (f"model.init_from={folder}", f"model.name={tmp_path}/link/model", f"data.test.0={scored}"):
        with pytest.raises(UserError, match="--overwrite would delete"):
            train(recipe, needed, overwrite=True)
    with RunFolder(str(folder)).lease(), pytest.raises(UserError, match="in use by process"):
        train(recipe, overwrite=True)
    with pytest.raises(UserError, match="missing"):
        train(recipe, f"data.train.0.path={tmp_path}/missing.jsonl", overwrite=True)
    assert files_of(folder) == before
    (folder / "run.json").write_text('{"vers')
    with pytest.raises(UserError, match=r"run\.json is damaged.*--overwrite"):
        train(recipe)
    run = train(recipe, "train.max_steps=1", overwrite=True)
    assert len(run.curve()) == 1 and "resumed_from" not in run.result and all(file.exists() for file in mine)
    gone = "model", "predictions", "predictions.jsonl", "checkpoints/step-00000003", "trials/trial-0001"
    assert not any((folder / name).exists() for name in (*gone, "trials/trial-0000/result.json"))
    (folder / "run.json").unlink()
    with pytest.raises(UserError, match="not a run's folder"):
        train(recipe, overwrite=True)


@pytest.mark.parametrize("more", [[], ["data.validation=[]"]])
def test_a_run_that_diverges_on_its_last_step_fails(recipe, tmp_path, more):
    with pytest.raises(RunError, match=r"not finite \(NaN\) after step 1"):
        train(recipe, "train.lr=1e30", "train.max_steps=1", *more)
    assert read_run(tmp_path / "run").result["status"] == "failed" and not (tmp_path / "run/adapter").exists()


def test_zeros_in_the_metrics_and_a_failed_save_of_the_weights_lose_no_training(recipe, tmp_path, monkeypatch):
    def full(*_):
        raise Exception("No space left on device (os error 28)")  # as tokenizers does

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"saving the weights .*No space"):
        patch.setattr(LanguageModel, "save", full)
        train(recipe)
    curve, file = read_run(tmp_path / "run").curve(), tmp_path / "run/metrics.jsonl"
    lines = file.read_bytes().splitlines(True)
    file.write_bytes(b"".join([lines[0], lines[1][:9].ljust(len(lines[1]), b"\0"), *lines[2:], b"\0\0\0{\xff\n7\n"]))
    run = fit(recipe, f"output={tmp_path}/run")
    assert "lacks 1 step(s)" in said(run.events) and run.curve() == curve[1:] and run.weights()
    assert b"\0" not in file.read_bytes()


def test_metrics_are_written_once_and_read_once(tmp_path):
    journal, tail, file = Journal(str(tmp_path), 0, True), Tail(str(tmp_path), 1), tmp_path / "metrics.jsonl"

    def news():
        lines, from_first = tail.read()
        return [line["step"] for line in lines], from_first

    assert news() == ([], True)
    with file.open("rb") as same_file:
        for step in (1, 2, 3):
            journal.add({"step": step, "loss": 1})
            journal.flush()
            assert news() == ([step], step == 1) and news() == ([], False) and same_file.readline()
    journal = Journal(str(tmp_path), 1, True)
    for step in (2, 3, 4):
        journal.add({"step": step, "loss": 2})
    with file.open("a") as torn:
        torn.write('{"step": 5')
    assert news() == ([1, 2, 3, 4], True) and news() == ([], False)


def test_a_paused_process_on_this_host_keeps_its_folder(tmp_path):
    me = psutil.Process()
    paused = {"host": socket.gethostname(), "pid": me.pid, "started": me.create_time(), "expires": time.time() - 999}
    (tmp_path / "lease-paused.json").write_text(json.dumps(paused))
    with pytest.raises(UserError, match="seems to be paused"), RunFolder(str(tmp_path)).lease():
        pass


def test_a_holder_that_wakes_beside_another_claim_gives_its_own_up(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.06)
    with RunFolder(str(tmp_path)).lease():
        (tmp_path / "lease-other.json").write_text("{}")
        monkeypatch.setattr(leases, "LEASE_SECONDS", -1)  # each renewal is now late
        wait_until(lambda: not storage.exists(leases.lease_over(str(tmp_path))), "the lease to go")


def test_a_run_that_was_taken_over_writes_no_checkpoint_or_result(recipe, tmp_path):
    def taken_over():
        if len(read_metrics(recipe["output"])) == 3:
            next(tmp_path.glob("run/lease-*")).unlink()  # as a process on another host does once it has expired
        return Signal.NONE

    with pytest.raises(RunError, match="another process has taken"):
        train(recipe, "train.checkpoint_every=2", signal=taken_over)
    assert [file.name for file in tmp_path.glob("run/checkpoints/*")] == ["step-00000002"]
    assert not (tmp_path / "run/result.json").exists()
