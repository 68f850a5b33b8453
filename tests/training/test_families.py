"""The guarantees, for mixtures of experts, InternVL and LLaVA-OneVision."""

import functools

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from PIL import Image
from pytest import approx

from tests.harness import fit, on_two_ranks, read_run, ready_for, said
from tests.oracle import Oracle

pytestmark = pytest.mark.slow

VALIDATION = [f"validation-{n}" for n in range(7)]
SHORT = "train.max_steps=3"
ROUTED = "lora.targets=[q_proj, experts, gate]"
CASES = {
    "qwen3moe-routed": ("qwen3moe", [ROUTED]),
    "qwen3vlmoe": ("qwen3vlmoe", []),
    "balanced-routed": ("balanced", [ROUTED]),
    "internvl": ("internvl", []),
    "onevision": ("onevision", []),
}


class WholeSample(Oracle):
    """Gives the processor a sample's images as one list, as its `apply_chat_template` does."""

    def inputs(self, name, turns=None, prompt=False):
        record = self.records[name]
        text = self.processor.apply_chat_template(
            record["messages"][:turns], add_generation_prompt=prompt, tokenize=False
        )
        images = [Image.open(self.folder / file) for file in record["images"]]
        return self.processor(text=text, return_tensors="pt", **({"images": [images]} if images else {}))

    def mean_loss(self, names):
        config = self.model.config.get_text_config()
        if not getattr(config, "output_router_logits", False):
            return super().mean_loss(names)
        return super().mean_loss(names) + config.router_aux_loss_coef * sum(map(self.balance, names)) / len(names)

    def balance(self, name):
        """Without the last end token and its line break, which predict nothing."""
        given = {
            key: value if "pixel" in key or "grid" in key else value[:, :-2] for key, value in self.inputs(name).items()
        }
        return self.model(**given).aux_loss

    def add_routed_lora(self, lora):
        routed = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
        config = LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules=["q_proj"], target_parameters=routed
        )
        torch.manual_seed(0)
        self.model = get_peft_model(self.model, config)
        return self


def assert_same(run, oracle):
    assert run.curve() == approx(oracle.losses, abs=1e-5)
    assert run.curve("grad_norm") == approx(oracle.norms, rel=1e-5)
    torch.testing.assert_close(run.weights(), get_peft_model_state_dict(oracle.model), atol=1e-5, rtol=1e-4)
    assert run.result["after"]["loss"] == approx(oracle.after, abs=1e-5)
    assert {one["id"]: one["prediction"] for one in run.predictions()} == oracle.answers


def follow(oracle, run):
    """Take the run's steps the plain way."""
    oracle.losses, oracle.norms = oracle.train(run.loop.plan, run.curve("lr"), eps=1e-4)
    with torch.no_grad():
        oracle.after = oracle.mean_loss(VALIDATION).item()
    oracle.answers = {name: oracle.answer(name, 4) for name in VALIDATION}
    return oracle


@pytest.fixture(scope="module")
def settings(recipe_for):
    return lambda case: (recipe_for(f"tiny_towers.{CASES[case][0]}"), SHORT, "eval.before=false", *CASES[case][1])


@pytest.fixture(scope="module")
def plain(settings):
    @functools.cache
    def make(case):
        recipe, *overrides = settings(case)
        run, oracle = fit(recipe, *overrides, "fast.features=true"), WholeSample(recipe)
        return run, follow((oracle.add_routed_lora if ROUTED in overrides else oracle.add_lora)(recipe["lora"]), run)

    return make


@pytest.mark.parametrize("case", CASES)
def test_every_fast_path_applies_and_changes_no_result(plain, case):
    run, oracle = plain(case)
    assert " off" not in said(run.events) and "not cached" not in said(run.events)
    assert_same(run, oracle)


@pytest.mark.parametrize("case", ["balanced-routed", "internvl", "onevision"])
def test_without_the_fast_paths(settings, plain, case):
    off = (f"fast.{path}=false" for path in ("features", "shared_prefix", "packing", "label_logits", "fused_layers"))
    assert_same(fit(*settings(case), *off, "scale.gradient_checkpointing=true"), plain(case)[1])


@pytest.mark.parametrize("case", CASES)
def test_plain_peft_gives_the_same_logits(settings, plain, case):
    run, fresh = plain(case)[0], WholeSample(settings(case)[0])
    inputs, trained = fresh.inputs("validation-3"), run.loop.engine.model.net
    trained.set_attn_implementation("sdpa")
    expected = trained(**inputs).logits
    assert not torch.allclose(fresh.model(**inputs).logits, expected, atol=1e-2)
    adapted = PeftModel.from_pretrained(fresh.model, run.folder / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(adapted.merge_and_unload()(**inputs).logits, expected, atol=1e-5, rtol=1e-4)


# No weight is small enough to stay whole, and a rank's micro-batch often has one sample.
SHARDED = ["scale.zero=3", "scale.micro_batch_tokens=60", "fast.features=false"]
SHARDED += ["scale.deepspeed={zero_optimization: {stage3_param_persistence_threshold: 0}}"]
IN_FULL = {"onevision": ["lora.rank=0", "model.parts={projector: full}"]}


@pytest.fixture(scope="module")
def two_ranks(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    jobs = {case: settings(case) for case in CASES}
    jobs |= {f"{case}-full": (*settings(case), *more) for case, more in IN_FULL.items()}
    on_two_ranks(folder, [(job[0], [*job[1:], *SHARDED, f"output={folder / n}"], None) for n, job in jobs.items()])
    return folder


@pytest.mark.parametrize("case", CASES)
@pytest.mark.xdist_group("two ranks of families")
def test_zero3_on_two_ranks_changes_no_result(two_ranks, plain, case):
    assert_same(read_run(two_ranks / case), plain(case)[1])


@pytest.mark.parametrize("case", IN_FULL)
@pytest.mark.xdist_group("two ranks of families")
def test_the_newline_trains_with_the_projector_under_zero3(two_ranks, settings, case):
    run, oracle = read_run(two_ranks / f"{case}-full"), WholeSample(settings(case)[0])
    for name, parameter in oracle.model.named_parameters():
        parameter.requires_grad_("visual" not in name and "vision" not in name)
    losses, norms = oracle.train(ready_for(*settings(case)).plan(), run.curve("lr"), eps=1e-4)
    assert run.curve() == approx(losses, abs=1e-5) and run.curve("grad_norm") == approx(norms, rel=1e-5)
    saved = type(oracle.model).from_pretrained(run.folder / "model")
    torch.testing.assert_close(saved.state_dict(), oracle.model.state_dict(), atol=1e-4, rtol=1e-4)
