"""The cached output of frozen lower layers."""

import pytest
from pytest import approx

import raytune_vlm
from raytune_vlm.jobs.prepare import lower_layers
from raytune_vlm.tasks.chat.task import ChatTask
from raytune_vlm.training.loop import Signal
from tests.harness import fit, make_loop, said, stop_at
from tests.objectives.conftest import with_feedback

FROZEN = "model.freeze_layers=2", "eval.generate=false"


class OwnModel(ChatTask):
    def build(self, placement):
        return super().build(placement)


def counted(recipe, *overrides, **hooks):
    """The losses, the scores, and how often the lowest layer and the lowest that trains were computed."""
    loop, passes = make_loop(recipe, *FROZEN, *overrides, **hooks), [0, 0]
    layers = loop.engine.model.lm.decoder.layers
    for at, layer in enumerate((layers[0], layers[2])):
        layer.input_layernorm.register_forward_hook(lambda *_, at=at: passes.__setitem__(at, passes[at] + 1))
    result = loop.fit()
    return result["after"], passes


@pytest.fixture
def own(recipe_for, tmp_path):
    def make(kind):
        recipe = recipe_for(kind)
        return recipe | {"data": recipe["data"] | {"cache": str(tmp_path / "cache")}, "output": str(tmp_path / "run")}

    return make


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", "fast.shared_prefix=false fast.packing=false"),
        ("llama", "lora.rank=0 model.parts.embeddings=frozen train.precision=bf16"),
        ("smolvlm", "scale.gradient_checkpointing=true lora.dropout=0.2"),
        ("qwen3vl", ""),
        ("gemma3", "eval.generate=true"),
    ],
)
def test_the_cache_changes_no_result(own, kind, more):
    recipe, options = own(kind), (*FROZEN, *more.split())
    plain, cold, warm = (fit(recipe, *options, f"fast.lower_layers={on}") for on in ("false", "true", "true"))
    assert "2 frozen layer(s) is cached" in said(cold.events) and "frozen layer" not in said(plain.events)
    close = 3e-2 if "bf16" in more else 2e-5
    for run in (cold, warm):
        assert run.curve() == approx(plain.curve(), abs=close)
        assert run.curve("grad_norm") == approx(plain.curve("grad_norm"), rel=10 * close)
        assert run.result["after"] == approx(plain.result["after"], abs=close)


def test_they_run_once_over_epochs_and_runs_and_again_where_the_cache_is_damaged(own, tmp_path):
    recipe, options = own("smolvlm"), ["fast.fused_layers=false", "eval.before=false"]
    first, (lowest, trained) = counted(recipe, *options)
    assert 0 < 2 * lowest == trained
    assert counted(recipe, *options, f"output={tmp_path}/other", "lora.rank=2")[1] == [0, trained]
    for blob in tmp_path.glob("cache/layers-v1/*/blobs/*.bin"):
        blob.write_bytes(bytes(blob.stat().st_size))
    assert counted(recipe, *options, f"output={tmp_path}/third") == (approx(first), [lowest, trained])
    assert "layers" in {one["kind"] for one in raytune_vlm.cache(recipe["data"]["cache"])["entries"]}
    raytune_vlm.cache(recipe["data"]["cache"], max_size="0")
    assert not list(tmp_path.glob("cache/layers-v1/*/blobs/*"))


def test_runs_with_other_lower_layers_share_nothing(own, tmp_path):
    recipe = own("llama")
    for options in (FROZEN, ["lora.last=14"], [*FROZEN, "model.quantization=nf4"], ["lora.regex=.*layers.2.*q_proj"]):
        fit(recipe, *options, "train.max_steps=1", "fast.lower_layers=true", "data.validation=[]")
    assert len(list(tmp_path.glob("cache/layers-v1/*"))) == 3


def test_a_resumed_preference_run_ends_where_a_plain_one_does(own):
    recipe = own("llama")
    recipe["data"] |= {"train": [with_feedback(recipe["data"]["train"][0], "preference")], "validation": []}
    options = *FROZEN, "objective=dpo"
    stopped = fit(recipe, *options, signal=stop_at(2))
    resumed = fit(recipe, *options, f"output={stopped.folder}", signal=lambda: Signal.NONE)
    assert "is cached" in said(resumed.events) and stopped.result["status"] == "interrupted"
    assert resumed.curve() == approx(fit(recipe, *options, "fast.lower_layers=false").curve(), abs=2e-5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("train.epochs=1", "each sample is seen only once"),
        ("model.parts.embeddings=full", "the embeddings train"),
        ("model.parts.projector=full", "the projector part trains"),
        ("train.precision=bf16", "outside fp32"),
        (f"task={__name__}:OwnModel", "this task builds a model of its own"),
        ("scale.zero=3", "under ZeRO-3"),
    ],
)
def test_a_run_says_why_it_keeps_none(own, tmp_path, change, reason):
    make_loop(own("smolvlm"), *FROZEN, change, events=(events := []))
    assert f"2 frozen layer(s) is not cached: {reason}" in said(events)


def test_room_on_the_disk_counts_what_is_cached_already(own, monkeypatch):
    recipe = own("llama")
    with monkeypatch.context() as full:
        full.setattr(lower_layers, "free_bytes", lambda folder: 20_000)
        assert "which the disk of data.cache lacks" in said(fit(recipe, *FROZEN).events)
    fit(recipe, *FROZEN)
    monkeypatch.setattr(lower_layers, "free_bytes", lambda folder: 20_000)
    assert "is cached" in said(fit(recipe, *FROZEN).events)
