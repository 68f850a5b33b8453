"""Speed, layout and interruption change no result under any objective, rollouts included."""

import functools
import json
import math
import shutil

import pytest
import torch
from pytest import approx

from raytune_vlm.training.updates.preference import Preference
from tests.harness import fit, on_two_ranks, read_run, stop_at
from tests.objectives.conftest import GRPO, OBJECTIVES, chained

OFF = [f"fast.{path}=false" for path in ("features", "shared_prefix", "packing", "label_logits", "fused_layers")]


@pytest.fixture(scope="module")
def plain(recipe_of):
    return functools.cache(lambda name, kind="smolvlm": fit(recipe_of(name, kind)))


def assert_same(run, other):
    for key in ("loss", "grad_norm", "reward", "reward_chosen", "kl"):
        assert run.curve(key) == approx(other.curve(key), abs=5e-5, rel=2e-4), key
    assert run.result["after"] == approx(other.result["after"], abs=5e-5, rel=2e-4)
    torch.testing.assert_close(run.weights(), other.weights(), atol=2e-4, rtol=1e-3)


def apart(folder):
    """Overrides for a run that shares no cached reference."""
    return f"output={folder}/run", f"data.cache={folder}/cache"


@pytest.mark.parametrize("name", ["dpo", "orpo", "kto"])
def test_a_preference_objective_learns_to_avoid_the_rejected_answers(plain, name):
    before, after = (plain(name).result[stage] for stage in ("before", "after"))
    assert after["loss"] < before["loss"] and after["reward_margin"] > before["reward_margin"]
    if name != "orpo":
        assert (before["reward_accuracy"], before["reward_margin"]) == (0, 0) and after["reward_accuracy"] > 0.5
        assert before["loss"] == approx(0.5 if name == "kto" else math.log(2) + 0.2 * before["nll"])


def test_grpo_raises_its_reward(recipe_of):
    run = fit(recipe_of("grpo", "llama"), "train.epochs=8", "eval.every_epochs=8", "lora.rank=0")
    rewards = run.curve("reward")
    assert sum(rewards[-4:]) > 1.3 * sum(rewards[:4]) and run.curve("reward_vowels") == rewards
    assert run.result["after"]["reward"] == approx(sum(one["reward"] for one in run.predictions()) / 7)
    assert sorted(file.name for file in (run.folder / "rollouts").iterdir()) == [
        f"step-{step:08d}.jsonl" for step in (1, 10, 16)
    ]


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.slow
def test_the_fast_paths_change_no_result(recipe_of, plain, name, tmp_path):
    assert_same(fit(recipe_of(name), *OFF, *apart(tmp_path)), plain(name))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("kto", "qwen2vl"), ("grpo-kl", "gpt2"), ("dpo", "tiny_towers.llavanext"), ("grpo", "tiny_decoders.qwen35")],
)
@pytest.mark.slow
def test_the_size_of_a_micro_batch_changes_no_result(recipe_of, name, kind, tmp_path):
    recipe, short = recipe_of(name, kind), ["train.max_steps=2", "eval.before=false", "eval.max_samples=3"]
    assert_same(fit(recipe, *short, "scale.micro_batch_tokens=1", *apart(tmp_path)), fit(recipe, *short))


TWO = {"dpo": 3, "kto": 2, "grpo": 2, "grpo-kl": 3}  # and the ZeRO stage


@pytest.fixture(scope="module")
def two_ranks(recipe_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    jobs = [(recipe_of(name), [*apart(folder / name), f"scale.zero={zero}"], 3) for name, zero in TWO.items()]
    on_two_ranks(folder, jobs)
    return folder


@pytest.mark.parametrize("name", TWO)
@pytest.mark.slow
@pytest.mark.xdist_group("objectives on two ranks")
def test_a_run_resumes_to_the_same_curve_at_another_worker_count(two_ranks, recipe_of, plain, name):
    assert read_run(two_ranks / name / "run").result["status"] == "interrupted"
    shutil.rmtree(two_ranks / name / "cache/references-v1", ignore_errors=name.startswith("grpo"))
    assert_same(fit(recipe_of(name), *apart(two_ranks / name)), plain(name))


@pytest.fixture
def reference_rows(monkeypatch):
    """The key of each row that a reference is run on."""
    keys, scored = [], Preference._scored

    def noting(self, step, batches):
        keys.extend(row["key"] for batch in batches for row in batch.info["rows"])
        return scored(self, step, batches)

    monkeypatch.setattr(Preference, "_scored", noting)
    return keys


def test_the_reference_runs_once_for_all_epochs_and_trials(recipe_of, plain, reference_rows, tmp_path):
    recipe, cache = recipe_of("dpo", "llama"), f"data.cache={tmp_path}"
    first = fit(recipe, cache)
    assert len(reference_rows) == 2 * first.loop.plan.sets[0].count  # validation takes the untuned model's own
    reference_rows.clear()
    fit(recipe, cache, "objective.beta=0.1", "lora.rank=2", "train.seed=1", "train.global_batch_size=9")
    assert not reference_rows
    damaged = max(tmp_path.glob("references-v1/*/*/*.json"), key=lambda file: file.stat().st_size)
    damaged.write_text(json.dumps(dict.fromkeys(json.loads(damaged.read_text()), -1.0)))
    assert fit(recipe, cache).curve() == first.curve() and reference_rows


@pytest.mark.parametrize("last", [{"name": "dpo"}, GRPO | {"beta": 0.1}], ids=["dpo", "grpo"])
@pytest.mark.slow
def test_a_phase_compares_with_the_model_that_it_started_from(recipe_of, last, tmp_path):
    recipe, best = chained(recipe_of, last), "train.best_metric=loss"
    whole = fit(recipe, best)
    fourth, fifth = whole.lines()[3:5]
    gauge = "reward_chosen" if last["name"] == "dpo" else "kl"
    assert fourth[gauge] == approx(0, abs=1e-6) and abs(fifth[gauge]) > 1e-4 and gauge not in whole.lines()[2]
    assert whole.result["best_step"] > 3
    assert fit(recipe, best, *apart(tmp_path), signal=stop_at(5)).result["status"] == "interrupted"
    shutil.rmtree(tmp_path / "cache")
    assert_same(fit(recipe, best, *apart(tmp_path)), whole)


def constant(completions, **_):
    return [1.0] * len(completions)


@pytest.mark.parametrize("beta", [0, 0.1])
def test_without_kl_a_group_with_no_spread_is_not_trained_on(recipe_of, beta):
    objective = GRPO | {"rewards": [f"{__name__}:constant"], "beta": beta}
    (line,) = fit(recipe_of(objective, "llama"), "train.max_steps=1", "data.validation=[]").lines()
    assert (line["zero_spread"], line["reward"], bool(line["tokens"])) == (1, 1, bool(beta))
