"""Speed and layout change no result, every sample is scored once, and what is saved is what was trained."""

import functools

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from pytest import approx

from tests.harness import fit, on_two_ranks, read_run, said, stop_at
from tests.oracle import Oracle

GENERIC = "tiny_towers.llavanext"
FAMILIES = ["qwen25vl", "qwen3vl", "llava", "phi3v", GENERIC]
KINDS = ["smolvlm", "qwen2vl", "llama", "gpt2", *FAMILIES]
PATHS = ["features", "shared_prefix", "packing", "label_logits", "fused_layers"]
VALIDATION = [f"validation-{n}" for n in range(7)]


@pytest.fixture(scope="module")
def plain(recipe_for):
    """The default run of a model, and the oracle after the same steps."""

    @functools.cache
    def make(kind):
        recipe = recipe_for(kind)
        run, oracle = fit(recipe), Oracle(recipe).add_lora(recipe["lora"])
        oracle.before = oracle.mean_loss(VALIDATION).item()
        oracle.losses, oracle.norms = oracle.train(run.loop.plan, run.curve("lr"), eps=1e-4)
        return run, oracle

    return make


def assert_matches(run, oracle):
    assert run.curve() == approx(oracle.losses, abs=2e-5)
    assert run.curve("grad_norm") == approx(oracle.norms, rel=1e-4)
    expected = get_peft_model_state_dict(oracle.model)
    torch.testing.assert_close(run.weights(), expected, atol=2e-5, rtol=1e-3)
    assert run.result["after"]["loss"] == approx(oracle.mean_loss(VALIDATION).item(), abs=2e-5)
    assert [one["id"] for one in run.predictions()] == VALIDATION
    assert {one["id"]: one["prediction"] for one in run.predictions()} == {n: oracle.answer(n, 4) for n in VALIDATION}


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_run_equals_a_plain_loop(plain, kind):
    run, oracle = plain(kind)
    assert_matches(run, oracle)
    assert run.result["before"]["loss"] == approx(oracle.before, abs=2e-5)
    assert run.result["after"]["loss"] < run.result["before"]["loss"]


@pytest.mark.parametrize("off", [[path] for path in PATHS] + [PATHS], ids=[*PATHS, "all"])
@pytest.mark.parametrize("kind", ["smolvlm", "qwen2vl"])
@pytest.mark.slow
def test_each_fast_path_can_be_switched_off(recipe_for, plain, kind, off):
    assert_matches(fit(recipe_for(kind), *(f"fast.{path}=false" for path in off)), plain(kind)[1])


@pytest.mark.parametrize("kind", FAMILIES[:-1])
@pytest.mark.slow
def test_a_family_gives_the_same_without_its_fast_paths(recipe_for, plain, kind):
    assert_matches(fit(recipe_for(kind), *(f"fast.{path}=false" for path in PATHS)), plain(kind)[1])


@pytest.mark.slow
def test_phi_takes_the_plain_path_where_its_rotary_scaling_could_change(recipe_for, plain):
    run = fit(recipe_for("phi3v"), "chat.max_length=5000")
    assert "rotary scaling changes at 4096" in said(run.events)
    assert_matches(run, plain("phi3v")[1])


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.slow
def test_a_family_resumes_where_it_stopped(recipe_for, plain, kind, tmp_path):
    settings = recipe_for(kind), f"output={tmp_path}/run", "scale.gradient_checkpointing=true"
    assert fit(*settings, signal=stop_at(2)).result["status"] == "interrupted"
    assert_matches(fit(*settings), plain(kind)[1])


@pytest.mark.parametrize(
    "layout",
    [
        "scale.zero=1",
        "scale.zero=2",
        "scale.zero=3",
        "scale.micro_batch_tokens=1",
        "scale.micro_batch_tokens=150",
        "scale.gradient_checkpointing=true",
        "scale.gradient_checkpointing=true scale.zero=3",
        "scale.offload_optimizer=true",
        "scale.offload_optimizer=true scale.offload_parameters=true",
        "model.attention=eager",
    ],
)
@pytest.mark.slow
def test_layout_on_one_worker_changes_no_result(recipe, plain, layout):
    assert_matches(fit(recipe, *layout.split()), plain("smolvlm")[1])


@pytest.mark.slow
def test_a_decoder_that_cannot_be_packed_says_so(plain):
    assert "are off" in said(plain("gpt2")[0].events)
    assert "image features, packing" in said(plain(GENERIC)[0].events)


TWO = {
    "zero0": ("smolvlm", ["scale.zero=0"]),
    "zero1": ("llama", ["scale.zero=1"]),
    "zero2": ("qwen2vl", ["scale.zero=2", "scale.micro_batch_tokens=100"]),
    "zero3": ("smolvlm", ["scale.zero=3", "scale.micro_batch_tokens=100", "fast.features=false"]),
    "zero3-tied": ("qwen2vl", ["scale.zero=3", "fast.features=false"]),
    "zero3-unpacked": ("gpt2", ["scale.zero=3"]),
    **{kind: (kind, ["scale.zero=3", "fast.features=false"]) for kind in FAMILIES[:-1]},
    "generic": (GENERIC, ["scale.zero=2"]),
}
# One sample a step leaves a rank with nothing, and the other with an image or without one.
LONELY = ["train.global_batch_size=1", "train.max_steps=8", "model.parts={vision: lora, projector: full}"]
LONELY += ["train.part_norms=true", "eval.train_samples=1"]


@pytest.fixture(scope="module")
def two_ranks(recipe_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    jobs = TWO | {f"lonely{zero}": ("smolvlm", [*LONELY, f"scale.zero={zero}"]) for zero in (2, 3)}
    jobs["lonely-plain"] = GENERIC, [*LONELY, "scale.zero=2"]
    on_two_ranks(
        folder, [(recipe_for(kind), [*more, f"output={folder / n}"], None) for n, (kind, more) in jobs.items()]
    )
    return folder


@pytest.mark.parametrize("name", TWO)
@pytest.mark.slow
@pytest.mark.xdist_group("two ranks")
def test_two_ranks_change_no_result(two_ranks, plain, name):
    assert_matches(read_run(two_ranks / name), plain(TWO[name][0])[1])


@pytest.mark.parametrize(("kind", "name"), [("smolvlm", "lonely2"), ("smolvlm", "lonely3"), (GENERIC, "lonely-plain")])
@pytest.mark.slow
@pytest.mark.xdist_group("two ranks")
def test_fewer_samples_than_ranks_with_a_training_tower(two_ranks, recipe_for, kind, name):
    alone, together = fit(recipe_for(kind), *LONELY), read_run(two_ranks / name)
    assert together.curve() == approx(alone.curve(), abs=2e-5)
    for part in ("language", "projector", "vision"):
        assert together.curve(f"grad_norm_{part}") == approx(alone.curve(f"grad_norm_{part}"), rel=1e-3, abs=1e-6)
    assert together.curve("train")[-1] == approx(alone.curve("train")[-1], abs=2e-5)
    torch.testing.assert_close(together.weights(), alone.weights(), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "parts"),
    [(kind, "{}") for kind in KINDS]
    + [("smolvlm", "{vision: lora, projector: full}"), ("qwen2vl", "{embeddings: full, projector: full}")]
    + [
        ("qwen3vl", "{projector: full}"),
        ("llava", "{vision: full}"),
        ("gemma3", "{vision: lora, projector: full}"),
        ("phi3v", "{vision: lora, projector: full}"),
    ],
)
@pytest.mark.slow
def test_plain_peft_loads_the_adapter_and_so_does_a_merge(recipe_for, kind, parts):
    recipe = recipe_for(kind)
    assert_peft_loads(fit(recipe, f"model.parts={parts}"), Oracle(recipe))


def assert_peft_loads(run, oracle):
    inputs = oracle.inputs("validation-0")
    trained = run.loop.engine.model.net
    trained.set_attn_implementation("sdpa")
    expected = trained(**inputs).logits
    assert not torch.allclose(oracle.model(**inputs).logits, expected, atol=1e-2)
    oracle.model = PeftModel.from_pretrained(oracle.model, run.folder / "adapter")
    torch.testing.assert_close(oracle.model(**inputs).logits, expected, atol=1e-5, rtol=1e-4)
    assert oracle.mean_loss(VALIDATION).item() == approx(run.result["after"]["loss"], abs=2e-5)
    torch.testing.assert_close(oracle.model.merge_and_unload()(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
