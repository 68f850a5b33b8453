"""The recipes in pipelines/ run, with a tiny model and a little data in place of their own. Those of chat run here."""

import json
import shutil

import pytest

from raytune_vlm import collect
from raytune_vlm.jobs.sweep.trials import Sweep
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.chat.demo import write_screens
from raytune_vlm.tasks.gui import demo as gui_demo
from tests import tiny
from tests.harness import ROOT, fit
from tests.tasks.chat.test_formats import REVIEW
from tests.tasks.document import test_training as test_document
from tests.tasks.graph import test_recipes as test_graph_recipes
from tests.tasks.gui import test_training as test_gui_training

pytestmark = pytest.mark.slow

PIPELINES = ROOT / "pipelines"


@pytest.fixture
def shipped(recipe_for, model, tmp_path):
    """A copy of the file, so that its own relative paths lead to the stand-in data."""

    def load(name, kind, *overrides):
        (file := tmp_path / f"{name}.yaml").write_text((PIPELINES / f"{name}.yaml").read_text())
        places = f"model.name={model(kind)}", f"data.cache={tmp_path}/cache", f"output={tmp_path}/run"
        return load_recipe(file, [*places, "eval.max_new_tokens=2", *overrides])

    return load


def test_visual_chat(shipped, tmp_path):
    write_screens(tmp_path / "data", "train", 5)
    run = fit(shipped("visual-chat", "smolvlm").to_dict())
    assert run.curve("samples") == [16] * 3 and len(run.predictions()) == 4
    assert run.result["after"]["loss"] < run.result["before"]["loss"]


def test_preference_tuning(shipped, tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    with open(tmp_path / "data/pairs.jsonl", "w") as file:
        for n in range(10):
            tiny.picture(tmp_path / f"data/images/{n}.png", n)
            print(json.dumps({"image": f"{n}.png", "prompt": "what", "chosen": "red", "rejected": "blue"}), file=file)
    run = fit(shipped("preference-tuning", "smolvlm").to_dict())
    assert (run.result["before"]["reward_accuracy"], run.result["after"]["reward_accuracy"]) == (0, 1)


def test_gui_reinforcement(shipped, tmp_path):
    screens = gui_demo.write_screens(tmp_path / "data/ShowUI-desktop", "hf_train", 1)
    changes = ["model.processor={max_pixels: 9408, min_pixels: 3136}", "train.phases.1.max_steps=1"]
    changes += [f"data.validation=[{{path: {screens}, format: showui}}]", "train.phases.1.objective.max_new_tokens=2"]
    run = fit(shipped("gui-reinforcement", "qwen2vl", *changes).to_dict())
    assert [line["step"] for line in run.lines("reward")] == [2] and "click_accuracy" in run.result["after"]


def test_gui_pages(shipped, tmp_path):
    screens = gui_demo.write_screens(tmp_path / "data", "train", 1)
    places = [f"data.{split}.0.path={screens}" for split in ("train", "validation", "test")]
    places.append(f"data.train.1.path={screens}")
    run = fit(shipped("gui-pages", "smolvlm", *places, "train.warmup_steps=0").to_dict())
    assert run.result["test"]["loss"] < run.result["before"]["loss"]


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver on PATH")
def test_gui_miniwob(shipped, tmp_path):
    collect(tmp_path / "data/miniwob", miniwob=["click-test"], episodes=2, hold_out=0.4)
    few = "train.epochs=1", "eval.before=false", "gui.miniwob.episodes=1", "gui.miniwob.browsers=1"
    run = fit(shipped("gui-miniwob", "smolvlm", *few).to_dict())
    assert sum(name.startswith("success_") for name in run.result["after"]) == 12
    assert run.result["after"]["episodes_unusable"] == 1  # two tokens are too few


FAMILIES = {"qwen3-vl": "qwen3vl", "internvl": "tiny_towers.internvl", "gemma3": "tiny_decoders.gemma3"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_recipe(shipped, tmp_path, name):
    write_screens(tmp_path / "data", "train", 3)
    run = fit(shipped(name, FAMILIES[name]).to_dict())
    assert run.loop.plan.sets[0].features and run.result["after"]["loss"] < run.result["before"]["loss"]


def test_qwen_vl_on_8_gpus(shipped, tmp_path):
    places = []
    for split in ("train", "validation"):
        write_screens(tmp_path / "data", split, 1)
        places += [f"data.{split}.0.path={tmp_path}/data/{split}.json", f"data.{split}.0.images={tmp_path}/data/images"]
    run = fit(shipped("qwen-vl-8-gpus", "qwen3vl", *places, "scale={workers: 1}").to_dict())
    assert run.result["after"]["loss"] < run.result["before"]["loss"]


def test_paper_reviews(shipped, tmp_path):
    papers = [{"Title": f"T{n}", "Abstract": f"A{n}", "Text": "red " * n, "Reviews": [REVIEW] * 2} for n in range(4)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/papers.jsonl").write_text("".join(json.dumps(paper) + "\n" for paper in papers))
    run = fit(shipped("paper-reviews", "llama").to_dict())
    assert (run.curve("samples"), run.curve("lr")) == ([6], [2e-5])
    assert run.result["after"].keys() == {"loss"} and run.result["after"]["loss"] < run.result["before"]["loss"]


def test_receipts(shipped, tmp_path):
    (tmp_path / "data").mkdir()
    with open(tmp_path / "data/receipts.jsonl", "w") as file:
        for n in range(5):
            tiny.picture(tmp_path / f"data/{n}.png", n)
            answer = {"total": f"{n}.50", "company": "A & B", "date": "09/01/2019", "address": "NO.2, JALAN 3/2"}
            print(json.dumps({"image": f"{n}.png", "answer": answer}), file=file)
    recipe = shipped("receipts", "smolvlm", "model.processor.size.longest_edge=64", "train.epochs=2")
    run = fit(recipe.to_dict())
    assert run.predictions()[0]["target"].startswith('{"company": "A & B", "date"')
    assert run.result["after"]["json_valid"] == run.result["after"]["field_f1_total"] == 0  # two tokens are too few
    assert run.result["after"]["loss"] < run.result["before"]["loss"]


def test_the_sweeps_trials(shipped, tmp_path):
    write_screens(tmp_path / "data", "train", 3)
    sweep = Sweep(shipped("sweep", "smolvlm"))
    for trial in map(sweep.draft, range(sweep.settings.count)):
        sweep.record(trial)
        run = fit(sweep.recipe_of(trial).to_dict(), f"output={trial.folder.uri}")
        assert run.curve("lr")[0] == trial.params["train.lr"]
        assert {min(tensor.shape) for tensor in run.weights().values()} == {trial.params["lora.rank"]}
    result = sweep.conclude()
    assert len({trial["metrics"]["loss"] for trial in result["trials"]}) == 6
    assert sweep.settings.metric in result["best"]["metrics"]


def test_every_recipe_is_run_by_some_test():
    def cases(test):
        return next(mark.args[1] for mark in test.pytestmark if mark.name == "parametrize")

    run = {"visual-chat", "paper-reviews", "preference-tuning", "receipts", "sweep", "gui-reinforcement", *FAMILIES}
    run |= {"qwen-vl-8-gpus", "gui-pages", "gui-miniwob"}
    run |= {file.stem for file in cases(test_graph_recipes.test_each_ready_recipe_trains)}
    for task, tests in (("gui", test_gui_training), ("document", test_document)):
        run |= {f"{task}-{name}" for name in cases(tests.test_the_shipped_recipes_train_with_small_stand_ins)}
    assert {file.stem for file in PIPELINES.iterdir() if not file.name.startswith(".")} == run
