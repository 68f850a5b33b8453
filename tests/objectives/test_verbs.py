"""The objectives as recipes, and through the verbs on Ray."""

import pytest
from pytest import approx

import raytune_vlm
from raytune_vlm import UserError, load_recipe
from tests.gui_data import SHORT, write_showui
from tests.harness import fit, read_run, ready_for
from tests.objectives.conftest import GRPO, chained


def test_a_setting_can_be_given_or_searched_where_the_recipe_has_only_the_name(recipe_of):
    recipe = recipe_of("dpo") | {"objective": "DPO"}
    assert load_recipe(recipe, ["objective.beta=0.3"]).objective.beta == 0.3
    assert load_recipe(recipe, ["objective=simpo", "objective.gamma=1"]).objective.gamma == 1
    searched = load_recipe(recipe, ["tune.space.objective.beta={grid: [0.2, 0.4]}", "tune.metric=reward_accuracy"])
    assert [one.objective.beta for one in searched.variants()] == [0.2, 0.4]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("dpo", "objective=sft", "Set `objective` to dpo or simpo or orpo"),
        ("dpo", "objective=kto", "needs answers labelled good or bad"),
        ("kto", "objective=dpo", "Set `objective` to kto"),
        ("grpo", "objective=dpo", "Set `objective` to sft or grpo"),
        ("dpo", "objective=dop", "did you mean 'dpo'"),
        ("dpo", "objective.rollouts=4", "objective: unknown key 'rollouts'"),
        ("dpo", "objective.beta=0", "objective.beta: Input should be greater than 0"),
        ("dpo", "objective.label_smoothing=0.1", "needs loss_type: robust"),
        ("dpo", "train.phases=[{objective: orpo}]", "no phase uses it"),
        ("grpo", "objective=grpo", "objective.rewards: is required"),
        ("grpo", "train.best_metric=reward_accuracy", "no metric 'reward_accuracy'"),
    ],
)
def test_a_recipe_that_cannot_work_says_what_to_set(recipe_of, name, overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe(recipe_of(name), [overrides])


def test_one_reward_can_choose_the_best_weights_and_a_penalty_is_best_when_low(recipe_of):
    recipe = load_recipe(recipe_of("grpo"), ["objective.rewards=[exact_match, {function: anls, weight: -1}]"])
    assert [recipe.direction(f"reward_{name}", "tune.metric") for name in ("exact_match", "anls")] == ["max", "min"]


def test_a_graph_has_only_its_own_loss():
    with pytest.raises(UserError, match="dpo is for `chat`, `gui`"):
        load_recipe({"task": "graph", "model": {}, "data": {}, "objective": "dpo"})


def test_a_run_does_not_resume_under_another_objective(recipe_of):
    run = fit(recipe := recipe_of("grpo", "llama"), "objective=sft", "train.max_steps=1")
    with pytest.raises(UserError, match=r"objective\.name: was 'sft', now 'grpo'"):
        ready_for(recipe, "train.max_steps=1", f"output={run.folder}").require_same_run()


def test_plain_answers_can_validate_a_preference_run(recipe_of):
    answers = recipe_of("grpo", "llama")
    recipe = recipe_of("dpo", "llama")
    recipe["data"]["validation"] = answers["data"]["validation"]
    before = fit(recipe, "train.max_steps=1").result["before"]
    assert before == approx(fit(answers, "objective=sft", "train.max_steps=1").result["before"])


@pytest.mark.slow
def test_grpo_on_cropped_screens_with_selected_tokens_is_the_same_in_any_micro_batches(model, tmp_path, recipe_for):
    recipe = {
        "task": "gui",
        "model": {"name": model("qwen2vl")},
        "data": {"train": [write_showui(tmp_path, "train", 3)], "cache": str(tmp_path / "cache")},
        "gui": {"prompts": SHORT, "crop": [0.6, 1], "selection": {"ratio": 0.5}},
        "objective": GRPO | {"beta": 0.1, "rewards": [*GRPO["rewards"], "click"]},
        "train": {"max_steps": 2, "global_batch_size": 3, "lr": 1e-2, "eps": 1e-4},
        "output": str(tmp_path / "run"),
    }
    whole, apart = fit(recipe), fit(recipe, "scale.micro_batch_tokens=1")
    assert whole.curve("reward") == apart.curve("reward") and all(whole.curve("grad_norm"))
    assert whole.curve("grad_norm") == approx(apart.curve("grad_norm"), rel=1e-3)


@pytest.mark.ray
def test_evaluate_compares_with_the_reference_that_the_run_had(recipe_of):
    run = fit(chained(recipe_of, {"name": "dpo"}))
    assert raytune_vlm.evaluate(run.folder) == approx(run.result["after"], abs=1e-5)
    assert abs(run.result["after"]["reward_margin"]) > 1e-3


@pytest.mark.ray
def test_dpo_and_grpo_are_swept(recipe_of, tmp_path):
    recipe = chained(recipe_of, GRPO) | {"output": str(tmp_path / "sweep")}
    recipe["train"]["phases"][0] = {"sources": ["p"], "objective": "dpo"}
    space = {"train.phases.0.objective.beta": {"grid": [0.3]}, "train.phases.1.objective.rollouts": {"grid": [3]}}
    result = raytune_vlm.tune(recipe | {"tune": {"space": space, "metric": "reward"}, "tracking": {"mlflow": False}})
    alone = fit(recipe, *(f"{key}={values['grid'][0]}" for key, values in space.items()))
    trial = read_run(tmp_path / "sweep/trials/trial-0000")
    assert trial.curve() == approx(alone.curve(), abs=1e-5) and trial.curve("reward") == alone.curve("reward")
    assert result["after"]["reward"] == alone.result["after"]["reward"]
