"""The package in examples/ works as docs/architecture.md says."""

import re

import pytest
from pytest import approx

from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.recipe import load_recipe
from tests.harness import ROOT, fit, stop_at

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(recipe_for, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    places = f"data.cache={tmp_path}/cache", f"output={tmp_path}/run"
    return lambda name, *overrides: load_recipe(EXAMPLES / f"{name}.yaml", [*places, *overrides]).to_dict()


def test_the_format(example, model):
    run = fit(example("glossary", f"model.name={model('llama')}", "eval.max_new_tokens=2"))
    assert sum(run.curve("samples")) == 2 * 10 and len(run.predictions()) == 6
    assert all(one["target"] in (EXAMPLES / "data/glossary.csv").read_text() for one in run.predictions())
    assert run.result["after"]["loss"] < run.result["before"]["loss"]


def test_the_reward(example, model):
    short = "eval.max_new_tokens=2", "objective.max_new_tokens=2", "train.max_steps=1"
    run = fit(example("rewarded", f"model.name={model('llama')}", *short))
    (line,) = run.lines("reward")
    assert line["reward"] == approx(line["reward_anls"] + line["reward_names_the_term"] / 2)
    assert [event.reward for event in run.events if getattr(event, "name", "") == "Training"] == [line["reward"]]
    assert '"words"' in (run.folder / "rollouts/step-00000001.jsonl").read_text()


def test_the_task_learns_and_its_weights_load_again(example):
    run = fit(example("languages"))
    assert run.result["before"]["accuracy"] < 0.6 and run.result["after"]["accuracy"] > 0.8
    again = fit(trained_recipe(run.folder)[0].to_dict(), signal=stop_at(0))
    assert again.result["before"] == approx(run.result["after"])


def test_the_task_keeps_its_curve_through_a_stop_and_a_change_of_layout(example):
    recipe = example("languages", "train.epochs=2")
    stopped = fit(recipe, "scale.zero=2", "scale.micro_batch_tokens=100", signal=stop_at(2))
    assert fit(recipe, f"output={stopped.folder}").curve() == approx(fit(recipe).curve(), abs=1e-4)


@pytest.mark.parametrize(("page", "count"), [("architecture", 7), ("reference/rewards", 2)])
def test_the_page_shows_the_examples_own_code(page, count):
    files = [file.read_text() for pattern in ("*.yaml", "*/*.py") for file in EXAMPLES.glob(pattern)]
    files += [
        file.read_text() for folder in ("objectives", "models/families") for file in ROOT.glob(f"*/{folder}/*.py")
    ]
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert len(blocks) == count and all(any(block in text for text in files) for block in blocks)
