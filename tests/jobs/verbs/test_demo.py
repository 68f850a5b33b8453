"""The demos of objectives, with a tiny model and the loop in this process."""

import json
import sys

import pytest

import raytune_vlm
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.gui.demo import LABELS, write_quarters
from tests.harness import fit


@pytest.fixture
def demo(recipe_for, home, tmp_path, monkeypatch):
    def train(file, overrides):
        return fit(load_recipe(file, overrides).to_dict())

    def run(*overrides, **choice):
        small = [f"model.name={recipe_for()['model']['name']}", f"data.cache={home}/cache", "eval.max_samples=4"]
        return raytune_vlm.demo(None, [*small, "eval.max_new_tokens=2", *overrides], **choice)

    monkeypatch.setattr(sys.modules[raytune_vlm.demo.__module__], "train", train)
    monkeypatch.chdir(tmp_path)
    return run


def test_the_dpo_demos_rejected_answers_are_of_other_screens(demo, tmp_path):
    run = demo("train.max_steps=2", objective="dpo")
    assert run.result["before"]["reward_margin"] == 0 != run.result["after"]["reward_margin"]
    pairs = json.loads((tmp_path / "runs/demo-dpo/data/validation-pairs.json").read_text())
    right = {(one["prompt"], one["chosen"]) for one in pairs}
    assert len(pairs) == 48
    assert all(one["chosen"] != one["rejected"] and (one["prompt"], one["rejected"]) in right for one in pairs)
    with pytest.raises(raytune_vlm.UserError, match="holds another demo"):
        raytune_vlm.demo("runs/demo-dpo")


def test_the_grpo_demo_is_scored_after_each_of_its_phases(demo):
    run = demo("train.phases.0.max_steps=2", "train.phases.1.max_steps=1", objective="grpo")
    assert [line["step"] for line in run.lines("reward")] == [3]
    assert [line["step"] for line in run.lines("validation")][-2:] == [2, 3]
    assert "click_accuracy" in run.result["after"]


def test_the_orders_left_for_a_test_set_are_on_no_screen(tmp_path):
    left = {tuple(LABELS[at] for at in order) for order in write_quarters(tmp_path)}
    screens = [screen for file in tmp_path.glob("metadata/*.json") for screen in json.loads(file.read_text())]
    drawn = {tuple(one["instruction"] for one in screen["element"]) for screen in screens}
    assert left and not left & drawn and len(left | drawn) == 6 * 5 * 4 * 3


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"objective": "ppo"}, "no demo of the objective 'ppo'; try --task chat --objective dpo, or --task gui"),
        ({"objective": "dpo", "task": "gui"}, "the task 'gui' has no demo of the objective 'dpo'"),
        ({"objective": "dpo", "sweep": True}, "leave out --objective"),
    ],
)
def test_a_demo_that_does_not_exist_writes_nothing(tmp_path, choice, message):
    with pytest.raises(raytune_vlm.UserError, match=message):
        raytune_vlm.demo(tmp_path / "demo", **choice)
    assert not (tmp_path / "demo").exists()
