"""What the report, the card and the terminal show of objectives and their rollouts."""

import io

import pytest
from pytest import approx

from raytune_vlm import storage
from raytune_vlm.events import ProgressEvent
from raytune_vlm.recipe import load_recipe
from raytune_vlm.reporting.card import write_card
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.report import write_report
from raytune_vlm.reporting.terminal import Terminal
from raytune_vlm.tasks.steps import drawn_sample
from raytune_vlm.training.folder import RunFolder
from tests.browser import HOSTILE, shares
from tests.gui_data import SHORT, steps_of, write_showui
from tests.harness import ready_for

pytestmark = pytest.mark.slow


@pytest.fixture
def screens(recipe_for, tmp_path):
    recipe, source = recipe_for("qwen2vl"), write_showui(tmp_path, "train", 3) | {"turns": 2}
    return recipe | {
        "task": "gui",
        "objective": {"name": "grpo", "rewards": ["click", "distance"], "rollouts": 4, "max_new_tokens": 4},
        "data": recipe["data"] | {"train": [source], "validation": [source]},
        "gui": {"prompts": SHORT, "crop": [1.3, 1.9], "coordinates": "relative"},
        "train": recipe["train"] | {"global_batch_size": 1},
        "output": str(tmp_path / "run"),
    }


def keep(ready, folder, step, texts, **changes):
    plan = ready.plan()
    sample = drawn_sample(plan, draw := plan.draws(step)[0], step)
    reference = ready.task.reference(ready.task.chats([sample], True)[0].row)
    paid = {"reward": 1.5, "rewards": {"click": 1, "distance": None}, "cut_off": False, "extras": {HOSTILE: HOSTILE}}
    rollouts = [{"text": text, "advantage": at - 1, **paid} for at, text in enumerate(texts)]
    line = {"step": step, "id": sample.row["id"], "place": draw[:3], "seed": sample.seed, "reference": reference}
    storage.write_lines(folder.path("rollouts", f"step-{step:08d}.jsonl"), [line | {"rollouts": rollouts, **changes}])
    return reference


def test_each_rollout_s_click_is_drawn_on_the_screenshot_of_its_visit(screens, visit):
    ready, folder = ready_for(screens), RunFolder(screens["output"])
    texts = ["[0.25, 0.5]", HOSTILE[:20], "<think>1</think>[0.75, 0.1]", "(0.25, 0.5)"]
    boxes = [keep(ready, folder, step, texts)["box"] for step in (1, 2, 3, 4, 6)]
    keep(ready, folder, 5, texts * 5, id=HOSTILE)
    write_report(folder, {"status": "interrupted", "steps": 5}, Scored(ready.task, [], ready.sets["train"]))
    page = visit(folder.path("report.html"))
    assert "Interrupted after 5 steps of GRPO (rewards: click, distance)." in page.inner_text("body")
    assert page.locator("h2").all_inner_texts() == [f"Rollouts of step {step}" for step in (1, 3, 5)]
    *placed, moved = page.locator(".group").all()
    for card, box in zip(placed, boxes[::2], strict=False):
        picture, clicks = card.locator(".picture > svg"), card.locator(".point.prediction")
        assert shares(card.locator(".box.target path"), picture) == approx(box, abs=0.02)
        assert "112 by 84" not in card.inner_text() and "84 by 112" not in card.inner_text()
        assert clicks.locator("text").all_text_contents() == ["1,4", "3"]
        left, top, right, bottom = shares(clicks.last.locator("circle"), picture)
        assert [left + right, top + bottom] == approx([1.5, 0.2], abs=0.02)
        assert card.locator(".rollouts .passage").all_inner_texts() == texts
        assert f"click: 1 · distance: - · {HOSTILE}: {HOSTILE}" in card.inner_text()
    assert not moved.locator("image").count() and "The first 16 of 20 rollouts" in moved.inner_text()


def test_the_untuned_click_is_drawn_beside_the_tuned_one(screens, visit):
    ready, folder = ready_for(screens), RunFolder(screens["output"])
    samples = steps_of(ready, training=False, split="validation")[0].samples
    for name, click in {"predictions.jsonl": "[0.25, 0.5]", "untuned_predictions.jsonl": "[0.75, 0.1]"}.items():
        storage.write_lines(folder.path(name), [one | {"prediction": click} for one in samples])
    write_report(folder, {"status": "finished", "steps": 5}, Scored(ready.task, ready.sets["validation"]))
    card = visit(folder.path("report.html")).locator(".card").first
    for role, place in {"prediction": [0.25, 0.5], "untuned": [0.75, 0.1]}.items():
        left, top, right, bottom = shares(card.locator(f".point.{role} circle"), card.locator(".picture > svg"))
        assert [(left + right) / 2, (top + bottom) / 2] == approx(place, abs=0.01)


def test_the_card_names_each_phase_s_objective(screens, tmp_path):
    recipe = load_recipe(screens, ["train.phases=[{objective: sft}, {objective: sft}, {}]"])
    write_card(str(tmp_path), recipe.to_dict(), 3, {}, [], recipe.objectives())
    card = (tmp_path / "README.md").read_text()
    assert "| `objective` | SFT, then GRPO (rewards: click, distance) |" in card
    assert "| `objective.rollouts` | 4 |" in card


def test_progress_shows_the_reward_where_there_is_one():
    terminal = Terminal(stream := io.StringIO())
    terminal(ProgressEvent("Training", 1, 9, 1e-9, reward=0.0))
    assert stream.getvalue() == "Training: 1/9, reward 0\n"
