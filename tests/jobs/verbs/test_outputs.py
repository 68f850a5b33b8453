"""Exports, single predictions and the terminal."""

import io
import shutil
from fractions import Fraction

import pytest
import torch
import transformers
from peft import PeftModel
from pytest import approx
from safetensors.torch import load_file

import raytune_vlm
from raytune_vlm.events import WarningEvent
from raytune_vlm.reporting.terminal import Terminal
from raytune_vlm.tasks.chat.demo import write_screens
from tests.harness import fit, ready_for
from tests.oracle import Oracle

VALIDATION = [f"validation-{n}" for n in range(7)]


@pytest.mark.parametrize(
    ("kind", "override", "merge"),
    [
        ("smolvlm", "model.parts.projector=full", False),
        ("smolvlm", "model.parts.projector=full", True),
        ("qwen2vl", "model.parts.embeddings=full", True),
        ("llama", "model.quantization=nf4", True),
        ("llama", "lora.rank=0", False),
    ],
)
def test_an_export_scores_as_the_run_did(recipe_for, tmp_path, kind, override, merge):
    recipe = recipe_for(kind)
    run = fit(recipe, override)
    assert raytune_vlm.export(run.folder, tmp_path / "out", merge=merge) < 1e-3
    if (tmp_path / "out/adapter_config.json").exists():
        assert not merge and transformers.AutoProcessor.from_pretrained(tmp_path / "out").chat_template
        oracle = Oracle(recipe)
        oracle.model = PeftModel.from_pretrained(oracle.model, tmp_path / "out")
    else:
        oracle = Oracle(recipe | {"model": {"name": str(tmp_path / "out")}})
    assert oracle.mean_loss(VALIDATION).item() == approx(run.result["after"]["loss"], abs=1e-4)
    with pytest.raises(raytune_vlm.UserError, match="not empty"):
        raytune_vlm.export(run.folder, tmp_path / "out")


def test_an_export_with_wrong_logits_is_not_written(recipe, tmp_path, monkeypatch):
    run = fit(recipe)
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda model: model.unload(), raising=False)
    with pytest.raises(raytune_vlm.RunError, match="logits differ"):
        raytune_vlm.export(run.folder, tmp_path / "out", merge=True)
    assert not (tmp_path / "out").exists()


def test_predict_takes_one_image_and_prompt(recipe):
    run, oracle = fit(recipe), Oracle(recipe)
    record = oracle.records["validation-0"]
    question = {"prompt": record["messages"][0]["content"][1]["text"], "images": [oracle.folder / record["images"][0]]}
    expected = next(one["prediction"] for one in run.predictions() if one["id"] == "validation-0")
    assert raytune_vlm.predict(run.folder, **question)[0]["prediction"] == expected
    with torch.no_grad():
        assert raytune_vlm.predict(recipe, **question)[0]["prediction"] == oracle.answer("validation-0", 4) != expected
    with pytest.raises(raytune_vlm.UserError, match="no such file"):
        raytune_vlm.predict(run.folder, prompt="what", images=["absent.png"])


def test_the_terminal_shows_no_markup_escape_or_password():
    Terminal(stream := io.StringIO())(WarningEvent("[bold]x[/] \x1b[2J http://me:hunter2@host"))
    assert stream.getvalue() == "Warning: [bold]x[/] ?[2J http://***@host\n"


def test_the_demos_screens_are_all_different_and_usable(recipe_for, tmp_path):
    for name in ("train", "validation"):
        write_screens(tmp_path, name, 5)
    assert len({file.read_bytes() for file in (tmp_path / "images").iterdir()}) == 10
    source = f"data.train=[{{path: {tmp_path}/train.json, format: llava, images: {tmp_path}/images}}]"
    assert ready_for(recipe_for(), source).counts() == {"train": 20, "validation": 7, "test": 0, "rejected": 0}


def test_weights_in_pytorchs_format_load_only_if_they_are_tensors(recipe_for, tmp_path):
    recipe = recipe_for("qwen2vl")
    folder = shutil.copytree(
        recipe["model"]["name"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    with pytest.raises(raytune_vlm.UserError, match=r"no \.safetensors weights"):
        ready_for(recipe, f"model.name={folder}")
    tensors = load_file(f"{recipe['model']['name']}/model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    assert fit(recipe, f"model.name={folder}").curve() == approx(fit(recipe).curve(), abs=1e-6)
    torch.save(tensors | {"more": Fraction(1, 2)}, folder / "pytorch_model.bin")
    with pytest.raises(raytune_vlm.UserError, match="more than tensors"):
        fit(recipe, f"model.name={folder}")
