"""Search spaces, and sweeps on a private Ray instance."""

from collections import Counter

import psutil
import pytest
from mlflow import MlflowClient
from pytest import approx

from raytune_vlm import UserError, check, load_recipe
from raytune_vlm.jobs.sweep.trials import Sweep
from raytune_vlm.search import TuneSettings
from raytune_vlm.training.journal import read_metrics
from tests.harness import assert_ends, command, finish, fit, read_run, start_command, write_recipe
from tests.pausing import Pauses
from tests.services import wait_until

SPACE = {
    "a": {"choice": [[1], [2]]},
    "b": {"uniform": [-1, 1]},
    "c": {"loguniform": [1e-4, 1]},
    "d": {"integer": [1, 3]},
}


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_draws_are_seeded_and_cover_their_ranges(search):
    settings = TuneSettings(space=SPACE, search=search)
    drawn = [settings.params(number) for number in range(40)]
    assert drawn[7] == settings.params(7) != TuneSettings(space=SPACE, search=search, seed=100).params(7)
    assert {(one["a"][0], one["d"]) for one in drawn} == {(a, d) for a in (1, 2) for d in (1, 2, 3)}
    assert all(-1 <= one["b"] <= 1 and 1e-4 <= one["c"] <= 1 for one in drawn)
    assert 12 < sum(one["c"] < 1e-2 for one in drawn) < 28


def test_a_grid_has_every_combination_once():
    settings = TuneSettings(space={"a": {"choice": ["xy", "z"]}, "d": SPACE["d"]}, search="grid", trials=50)
    assert Counter(str(settings.params(n)) for n in range(settings.count)) == Counter(
        str({"a": a, "d": d}) for a in ("xy", "z") for d in (1, 2, 3)
    )
    assert TuneSettings(space={"a": {"grid": [1, 2, 3]}, "b": SPACE["b"]}).count == 3


@pytest.mark.parametrize(("metric", "best"), [("loss", 1e-4), ("anls", 1e-1)])
def test_optuna_follows_the_metrics_direction(recipe, metric, best):
    space = "tune.space.train.lr={loguniform: [1e-4, 1e-1]}", "train.min_lr=0"
    sweep = Sweep(load_recipe(recipe, [*space, "tune.search=optuna", f"tune.metric={metric}"]))
    for number in range(25):
        sweep.record(trial := sweep.draft(number))
        trial.folder.write_result({"status": "finished", "after": {metric: trial.params["train.lr"]}})
    late = sorted(trial.params["train.lr"] for trial in sweep.trials()[15:])
    assert 0.2 < late[5] / best < 5 and 0.5 < sweep.leaderboard()[0].params["train.lr"] / best < 2


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{train.lrr: {choice: [1]}}", "did you mean 'lr'"),
        ("{lora.rank: {choice: [4, -1]}}", "lora.rank cannot be -1"),
        ("{lora.rank: {uniform: [4, 8]}}", "whole numbers"),
        ("{train.lr: {loguniform: [0, 1]}}", "above 0"),
        ("{train.lr: {normal: [0, 1]}}", "unknown key 'normal'"),
        ("{output: {choice: [a]}}", "cannot be searched"),
        ("{lora.targets: {choice: [[q_proj], [nothing]]}}", "no linear"),
        ("{train.precision: {grid: [fp32, fp16]}}", "needs a GPU"),
    ],
)
def test_a_space_is_checked_before_anything_starts(recipe, space, message):
    with pytest.raises(UserError, match=message):
        check(recipe, [f"tune.space={space}"])


@pytest.mark.ray
def test_a_sweep_survives_a_diverged_trial_and_a_kill(recipe, tmp_path):
    pauses, out = Pauses(tmp_path, "step-2", "step-8"), tmp_path / "run"
    changes = {"lr": 1e-3}, {"lr": 2e-3}, {"lr": 1e30}, {"epochs": 3}
    space, recipe["lora"]["dropout"] = {"train": {"grid": [recipe["train"] | change for change in changes]}}, 0.1
    recipe["data"]["cache"], recipe["tune"] = "cache", {"space": space, "scheduler": "none"}
    arguments = "tune", write_recipe(recipe, tmp_path / "r.yaml"), *pauses.overrides
    process = start_command(*arguments)
    worker = pauses.reached("step-2", process, timeout=300)
    (pauses.folder / "step-1").touch()
    pauses.release("step-2")
    assert pauses.reached("step-1", process) == worker  # in the second trial
    pauses.release("step-1")
    pauses.reached("step-8", process, timeout=300)  # only the last trial gets so far
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert "trial-0002: failed: the loss or its gradient is not finite" in finish(process, status=-9)
    assert_ends(family)
    first = (out / "trials/trial-0000/metrics.jsonl").read_text()
    output = command(*arguments)
    assert "trial-0000: " not in output and (out / "trials/trial-0000/metrics.jsonl").read_text() == first
    result = read_run(out).result
    assert [(t["id"][-1], t["status"]) for t in result["trials"]] == [
        ("3", "finished"),
        ("1", "finished"),
        ("0", "finished"),
        ("2", "failed"),
    ]
    alone = fit(recipe, "train.lr=2e-3", f"data.cache={tmp_path}/alone")
    assert read_run(out / "trials/trial-0001").curve() == approx(alone.curve(), abs=1e-5)
    assert len(list(tmp_path.glob("cache/scores-v2/*"))) == len(list(tmp_path.glob("cache/features-v2/*"))) == 1
    best = fit(load_recipe(out / "best.yaml", ["task=chat", "chat={}"]).to_dict())
    assert best.result["after"] == approx(result["best"]["metrics"], abs=1e-5)
    assert read_run(out).weights().keys() == best.weights().keys()
    client = MlflowClient(result["tracking"]["uri"])
    runs = client.search_runs([client.get_run(result["tracking"]["run_id"]).info.experiment_id])
    assert sorted((run.info.run_name, run.info.status) for run in runs) == [
        ("run", "FINISHED"),
        ("trial-0000", "FINISHED"),
        ("trial-0001", "FINISHED"),
        ("trial-0002", "FAILED"),
        ("trial-0003", "FINISHED"),
    ]
    assert "already finished" in command(*arguments)
    for run in runs:
        assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]
    for folder, heading in ((out, "Leaderboard"), (out / "trials/trial-0000", "Where the time went")):
        page = (folder / "report.html").read_text()
        assert heading in page and "<image href=" in page


@pytest.mark.ray
def test_trials_run_at_once_and_stop_on_a_signal_or_at_the_time_limit(recipe_for, tmp_path):
    recipe = recipe_for("llama") | {"output": str(tmp_path / "run")}
    recipe["tune"] = {"space": {"train.max_steps": {"grid": [10**6, 1]}}, "concurrency": 2, "scheduler": "none"}
    recipe["eval"]["every"] = 10**6
    process = start_command("tune", file := write_recipe(recipe, tmp_path / "r.yaml"))
    endless, short = (tmp_path / "run/trials" / name for name in ("trial-0000", "trial-0001"))
    wait_until(lambda: (short / "result.json").exists() and len(read_metrics(str(endless))) > 1, "both trials", 300)
    process.terminate()
    assert "Interrupted" in finish(process, status=1)
    assert list(endless.glob("checkpoints/*/manifest.json"))
    command("tune", file, "tune.time_limit=1e-9")
    result = read_run(tmp_path / "run").result
    assert [(t["id"], t["status"]) for t in result["trials"]] == [
        (short.name, "finished"),
        (endless.name, "interrupted"),
    ]
    assert (result["status"], result["best"]["id"]) == ("finished", short.name)
