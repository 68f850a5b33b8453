"""What `check` says of a run before it starts."""

import json
from pathlib import Path

import pytest
from pytest import approx

import raytune_vlm
from raytune_vlm.models.footprint import FILL
from tests.harness import fit


def size_of(folder, pattern):
    return sum(file.stat().st_size for file in Path(folder).glob(pattern))


def test_the_estimates_are_what_the_run_then_takes(recipe, tmp_path, capfd):
    recipe["data"]["cache"] = str(tmp_path / "cache")
    found, run = raytune_vlm.check(recipe), fit(recipe)
    assert found["steps"] == run.result["steps"] and found["overlap"] == {"validation": 0, "test": 0}
    assert found["tokens"] == sum(run.curve("tokens")) + sum(run.curve("samples"))  # a last token is only a target
    assert found["cache_bytes"]["shards"] == size_of(tmp_path, "cache/shards-v1/*.parquet")
    assert found["cache_bytes"]["features"] == approx(size_of(tmp_path, "cache/features-v2/*/blobs/*.bin"), rel=0.2)
    parameters, memory = list(run.loop.engine.model.parameters()), found["memory"]
    assert memory["trainable"] == sum(one.numel() for one in parameters if one.requires_grad)
    assert memory["bytes"]["weights"] == sum(one.nbytes for one in parameters)
    moments = [value for state in run.loop.engine.optimizer.state.values() for value in state.values() if value.ndim]
    assert memory["bytes"]["gradients and optimizer"] == 1.5 * sum(one.nbytes for one in moments)
    assert "A worker needs about" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "part", "factor"),
    [
        (["scale.workers=4", "scale.zero=3"], "weights", 0.25),
        (["train.precision=bf16"], "weights", 0.5),
        (["scale.device=gpu", "scale.offload_optimizer=true"], "gradients and optimizer", 0),
        (["train.ema=0.9"], "gradients and optimizer", 4 / 3),
        (["scale.micro_batch_tokens=600"], "activations", 2),
    ],
)
def test_memory_follows_the_settings(recipe, overrides, part, factor):
    plain, changed = (
        raytune_vlm.check(recipe, ["scale.micro_batch_tokens=300", *some])["memory"]["bytes"]
        for some in ([], overrides)
    )
    assert changed[part] == approx(factor * plain[part], abs=1)


def test_an_image_in_training_and_validation_is_warned_of_under_any_name(recipe, tmp_path, capfd):
    folder = Path(recipe["data"]["train"][0]["path"]).parent
    (tmp_path / "copy.png").write_bytes((folder / "train-103.png").read_bytes())
    images = ["copy.png", "copy.png", str(folder / "validation-0.png")]
    (tmp_path / "v.json").write_text(json.dumps([{"image": one, "question": "a", "answer": "b"} for one in images]))
    found = raytune_vlm.check(recipe, [f"data.validation=[{{path: {tmp_path}/v.json, format: qa}}]"])
    assert found["overlap"]["validation"] == 2 and "2 of 3 validation samples share" in capfd.readouterr().out
    held = raytune_vlm.check(recipe, ["data.validation=[]", "data.validation_share=0.3"])
    assert held["records"]["validation"] and not held["overlap"]["validation"]


@pytest.mark.parametrize(("device", "answers"), [("cpu", 7), ("gpu", 1 / FILL)])
def test_long_answers_are_counted_where_they_are_generated(recipe, device, answers):
    def needs(*overrides):
        return sum(raytune_vlm.check(recipe, [f"scale.device={device}", *overrides])["memory"]["bytes"].values())

    a_token = 3 * 2 * 16 * (4 if device == "cpu" else 2)  # three layers' keys and values
    assert needs("eval.max_new_tokens=90000") - needs("eval.max_new_tokens=80000") == approx(10000 * a_token * answers)
    assert needs("eval.max_new_tokens=90000", "eval.generate=false") == needs("eval.generate=false")
