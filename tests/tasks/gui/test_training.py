"""Token selection, and the five guarantees for the `gui` task."""

import functools
import json

import pytest
import torch
import transformers as tf
from peft import PeftModel
from PIL import Image
from pytest import approx

from raytune_vlm.data.images import as_file
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.run.answer import Answerer
from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.jobs.verbs.export import export
from raytune_vlm.lm import spec
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.gui.rows import graph_of
from raytune_vlm.tasks.gui.task import GuiTask
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Placement
from tests.gui_data import SHORT, screenshot, steps_of, write_showui
from tests.harness import ROOT, fit, on_two_ranks, read_run, ready_for, stop_at

pytestmark = pytest.mark.slow

SLOW = [f"fast.{path}=false" for path in ("features", "shared_prefix", "packing", "label_logits", "fused_layers")]
SELECT = "gui.selection={ratio: 0.5, layers: [[2, 3, 1]], in_evaluation: true}"
DRAWN = [
    "gui.selection={ratio: 0.5, layers: all, pick: random, in_evaluation: true}",
    "gui.crop=[0.6, 1.4]",
    "gui.image_position=random",
    "gui.tasks={text2point: 2, text2bbox: 1, point2text: 1, bbox2text: 1}",
]


@pytest.fixture(scope="module")
def gui_for(recipe_for, home):
    sources = {name: [write_showui(home / "gui", name, count)] for name, count in (("train", 7), ("validation", 3))}
    sources["train"].append(write_showui(home / "gui", "talks", 2) | {"turns": 3})

    def make(kind="qwen2vl"):
        recipe = recipe_for(kind)
        return recipe | {"task": "gui", "data": recipe["data"] | sources, "gui": {"prompts": SHORT}}

    return make


@pytest.fixture(scope="module")
def run_of(gui_for):
    return functools.cache(lambda *overrides: fit(gui_for(), *overrides))


def assert_same(run, other):
    assert run.curve() == approx(other.curve(), abs=2e-5)
    torch.testing.assert_close(run.weights(), other.weights(), atol=2e-5, rtol=1e-3)
    assert run.predictions() == other.predictions()
    assert run.result["after"] == approx(other.result["after"], abs=2e-5)


def stock_inputs(folder, home, one):
    """A validation sample as transformers' own processor makes it."""
    processor = tf.AutoProcessor.from_pretrained(folder)
    content = [{"type": "text", "text": "what is"}, {"type": "image"}, {"type": "text", "text": one["query"]}]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": one["target"]}]
    image = Image.open(home / f"gui/images/{one['id'].partition('#')[0]}.png")
    inputs = processor(text=processor.apply_chat_template(messages), images=[image], return_tensors="pt")
    count = len(processor.tokenizer(one["target"], add_special_tokens=False)["input_ids"]) + 1
    return inputs, count


@pytest.mark.parametrize("kind", ["qwen2vl", "qwen25vl", "qwen3vl", "llava", "smolvlm", "gemma3"])
def test_plain_peft_gives_the_loss_that_was_reported(gui_for, home, kind):
    recipe = gui_for(kind)
    run = fit(recipe, *(["gui.selection.ratio=0.5"] if "qwen" in kind else []))
    base = tf.AutoModelForImageTextToText.from_pretrained(recipe["model"]["name"])
    model, total, labels = PeftModel.from_pretrained(base, run.folder / "adapter"), 0, 0
    for one in run.predictions():
        inputs, count = stock_inputs(recipe["model"]["name"], home, one)
        logits, ids = model(**inputs).logits[0, -count - 2 : -2], inputs["input_ids"][0, -count - 1 : -1]
        total, labels = total + torch.nn.functional.cross_entropy(logits, ids, reduction="sum").item(), labels + count
    assert total / labels == approx(run.result["after"]["loss"], abs=2e-5)
    assert run.result["after"]["loss"] < run.result["before"]["loss"]
    records = json.loads((home / "gui/metadata/validation.json").read_text())
    assert len({one["id"] for one in run.predictions()}) == sum(len(record["element"]) for record in records)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen2vl", "qwen3vl"])
def test_a_flagged_layer_equals_that_layer_on_the_kept_tokens_alone(gui_for, kind):
    ready = ready_for(gui_for(kind), SELECT, "fast.label_logits=false")
    model = ready.task.build(Placement(torch.device("cpu"), "fp32")).eval()
    stock = tf.AutoModelForImageTextToText.from_pretrained(ready.recipe.model.name).model.language_model
    (batch,), seen = steps_of(ready, False, "validation")[0].batches, []
    model.lm.decoder.layers[1].register_forward_hook(lambda _, given, output: seen.extend([given[0][0], output[0]]))
    model(batch, Request())
    (before, after), kept = seen, set(batch.arrays["kept"].tolist())
    assert any(batch.info["reused"]) and len(kept) < len(before)
    for path in torch.from_numpy(batch.arrays["paths"]).split(batch.info["lengths"]):
        own, skipped = ([at for at in path.tolist() if (at in kept) == wanted] for wanted in (True, False))
        positions = stock.rotary_emb(before, torch.from_numpy(batch.arrays["positions"])[..., own])
        torch.testing.assert_close(after[own], stock.layers[1](before[None, own], position_embeddings=positions)[0])
        assert skipped and torch.equal(after[skipped], before[skipped])


def test_smolvlms_one_tile_is_thinned_where_it_is_flat(gui_for):
    tile = "model.processor={do_image_splitting: false}"
    ready, image = ready_for(gui_for("smolvlm"), tile, SELECT), Image.new("RGB", (64, 64), "white")
    image.paste("red", (44, 10, 52, 18))
    assert graph_of(ready.task.tokeniser, as_file(image), 1).tolist() == [0, 1, 0, 0]
    few = tile, "train.epochs=1"
    whole, thinned = fit(gui_for("smolvlm"), *few), fit(gui_for("smolvlm"), *few, SELECT, "gui.selection.threshold=99")
    assert thinned.curve() != whole.curve() and thinned.result["after"]["loss"] < thinned.result["before"]["loss"]


@torch.no_grad()
def test_generating_from_a_thinned_cache_equals_recomputing(gui_for):
    ready = ready_for(gui_for(), SELECT, "fast.packing=false", "fast.shared_prefix=false")
    model = ready.task.build(Placement(torch.device("cpu"), "fp32")).eval()
    batch, states = steps_of(ready, False, "validation")[0].batches[0], []
    model.lm.decoder.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state[0]))
    model(batch, Request(predict=True, max_new_tokens=2))
    at = batch.info["prompt_lengths"][0]
    batch.arrays["ids"][0, at] = model.net.lm_head(states[0][at - 1]).argmax()
    model(batch, Request())
    torch.testing.assert_close(states[1][0], states[2][at])


def test_a_ratio_that_drops_nothing_equals_no_selection(run_of):
    assert_same(run_of(SELECT, "gui.selection.ratio=0"), run_of())
    assert_same(run_of(SELECT, "gui.selection.ratio=0.001"), run_of())
    assert run_of(SELECT).curve() != approx(run_of().curve(), abs=1e-4)
    assert run_of(SELECT).curve() != run_of(SELECT, "gui.selection.components=random").curve()


def test_selection_is_off_in_evaluation_unless_asked(run_of):
    untuned = run_of().result["before"]["loss"]
    assert run_of(SELECT, "gui.selection.in_evaluation=false").result["before"]["loss"] == untuned
    assert run_of(SELECT).result["before"]["loss"] != untuned


@pytest.mark.parametrize("options", [[], [SELECT], DRAWN], ids=["plain", "selected", "drawn"])
def test_speed_changes_no_result(run_of, options):
    assert_same(run_of(*options, *SLOW), run_of(*options))


def test_small_packs_checkpointing_and_a_stop_change_no_result(gui_for, run_of, tmp_path):
    settings = *DRAWN, "scale.micro_batch_tokens=60", "scale.gradient_checkpointing=true", f"output={tmp_path}/run"
    assert fit(gui_for(), *settings, signal=stop_at(2)).result["status"] == "interrupted"
    assert_same(fit(gui_for(), *settings), run_of(*DRAWN))


def test_two_ranks_change_no_result(gui_for, run_of, tmp_path):
    on_two_ranks(tmp_path, [(gui_for(), [*DRAWN, "scale.zero=3", f"output={tmp_path}/run"], None)])
    assert_same(read_run(tmp_path / "run"), run_of(*DRAWN))


def test_the_convention_goes_with_the_weights(gui_for, run_of, home, tmp_path):
    run = run_of("gui.coordinates=thousandths", "gui.tasks={text2bbox: 1}")
    export(run.folder, tmp_path / "merged", merge=True)
    for start in (f"model.init_from={run.folder}", f"model.name={tmp_path}/merged"):
        assert ready_for(gui_for(), start).task.coordinates == "thousandths"
    first = run.predictions()[0]
    answer = Answerer(trained_recipe(run.folder)[0])(first["query"], [home / "gui/images/validation-0.png"])
    assert (answer["prediction"], answer["span"], answer["task"]) == (first["prediction"], [1000, 1000], "text2bbox")


@pytest.mark.parametrize(("kind", "message"), [("llama", "reads only text"), ("smolvlm", "needs a Qwen-VL model")])
def test_a_model_that_cannot_do_it_is_refused(gui_for, kind, message):
    with pytest.raises(UserError, match=message):
        ready_for(gui_for(kind), SELECT)


def test_a_processor_that_crops_is_refused(gui_for):
    with pytest.raises(UserError, match="cut the sides"):
        ready_for(gui_for("llava"), "model.processor={do_center_crop: true}")


@pytest.mark.parametrize("name", ["grounding", "navigation"])
def test_the_shipped_recipes_train_with_small_stand_ins(gui_for, home, tmp_path, name):
    screenshot(tmp_path / "a.png")
    spot = {"img_url": "a.png", "task": "go", "bbox": [1, 1, 50, 50], "split": "web", "data_type": "text"}
    step = {"img_url": "a", "task": "go", "domain": "general", "action_type_text": "press home", "step_history": []}
    (file := tmp_path / "data.json").write_text(json.dumps([spot if name == "grounding" else step]))
    train = home / "gui/metadata/train.json" if name == "grounding" else file
    changes = [f"model.name={gui_for()['model']['name']}", "model.processor={max_pixels: 9408, min_pixels: 3136}"]
    changes += [f"data.train.0.path={train}", f"data.validation.0.path={file}", f"data.cache={tmp_path}/cache"]
    changes += ["train.max_steps=2", "eval.max_new_tokens=2", f"output={tmp_path}/run"]
    result = fit(load_recipe(ROOT / f"pipelines/gui-{name}.yaml", changes).to_dict()).result
    assert result["best_step"] and ("screenspot" if name == "grounding" else "aitw") in result["after"]


def test_an_objective_that_the_data_cannot_yield_is_refused_before_training(gui_for):
    assert list(ready_for(gui_for()).task.metrics) == ["click_accuracy", "format_errors"]
    with pytest.raises(UserError, match="no 'box_iou'; choose from loss, click_accuracy"):
        ready_for(gui_for(), "train.best_metric=box_iou").plan()
    assert (
        "box_iou" in ready_for(gui_for(), "train.best_metric=box_iou", "data.validation.0.task=text2bbox").task.metrics
    )


def test_data_that_is_prepared_needs_no_processor(gui_for, monkeypatch):
    ready_for(gui_for())
    monkeypatch.setattr(spec, "_tokenisers", loaded := {})
    assert ready_for(gui_for()).counts()["train"] and not loaded


def test_the_demo_holds_out_whole_arrangements_of_buttons(model, tmp_path):
    (tmp_path / "demo.yaml").write_text(GuiTask.write_demo(tmp_path))
    ready = ready_for(tmp_path / "demo.yaml", f"model.name={model('smolvlm')}", f"data.cache={tmp_path}/cache")
    assert ready.counts()["validation"] == 48 and not ready.rejects
    train, held = (
        {tuple(one["instruction"] for one in screen["element"]) for screen in json.loads(file.read_text())}
        for file in sorted(tmp_path.glob("data/metadata/*.json"))
    )
    assert held and not train & held
