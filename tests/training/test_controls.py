"""Each training control, on real DeepSpeed. Every test fails if its control is ignored."""

import json
import math
import os
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

from raytune_vlm import check
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.models import attention
from raytune_vlm.models.families.idefics import Idefics
from raytune_vlm.training.journal import curves
from raytune_vlm.training.schedule import learning_rate
from raytune_vlm.training.settings import TrainSettings
from tests import tiny
from tests.harness import fit, make_loop, ready_for, said, stop_at
from tests.oracle import Oracle, names_in

pytestmark = pytest.mark.slow

SHORT = "train.max_steps=2", "data.validation=[]"


def adapted(run):
    return {key.removeprefix("base_model.model.model.").partition(".lora_")[0] for key in run.weights()}


def changed(run, model):
    """Names of the weights that a full run moved."""
    before, after = load_file(f"{model}/model.safetensors"), run.weights()
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("zero", range(4))
def test_zero_stage(recipe, zero):
    engine = make_loop(recipe, f"scale.zero={zero}").engine
    assert engine.deepspeed.zero_optimization_stage() == zero
    assert all(hasattr(p, "ds_id") == (zero == 3) for p in engine.model.parameters())


def test_offload(recipe):
    optimizer = make_loop(
        recipe, "scale.offload_optimizer=true", "scale.offload_parameters=true"
    ).engine.deepspeed.optimizer
    assert optimizer.offload_optimizer and optimizer.offload_param


def test_a_deepspeed_file_with_auto_values(recipe, tmp_path):
    config = {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 4096, "stage3_prefetch_bucket_size": "auto"},
        "gradient_clipping": "auto",
        "train_batch_size": 999,
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    run = fit(recipe, f"scale.deepspeed={tmp_path}/ds.json", "train.max_grad_norm=0.25")
    engine = run.loop.engine.deepspeed
    assert (engine.zero_optimization_stage(), engine.zero_reduce_bucket_size(), engine.gradient_clipping()) == (
        3,
        4096,
        0.25,
    )
    assert run.curve() == approx(fit(recipe, "train.max_grad_norm=0.25").curve(), abs=2e-5)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_bf16(recipe, zero):
    run, exact = fit(recipe, "train.precision=bf16", f"scale.zero={zero}"), fit(recipe)
    assert {p.dtype for p in run.loop.engine.model.parameters()} == {torch.bfloat16}
    assert run.curve() == approx(exact.curve(), abs=0.05)
    assert run.curve() != approx(exact.curve(), abs=1e-5)


@pytest.mark.parametrize(("choice", "fused"), [("sdpa", True), ("eager", False)])
def test_attention_choice(recipe, choice, fused):
    with torch.profiler.profile() as profile:
        fit(recipe, *SHORT, f"model.attention={choice}", "fast.features=false")
    assert any("scaled_dot_product" in event.key for event in profile.key_averages()) == fused


def test_gradient_checkpointing_runs_each_layer_again(recipe, monkeypatch):
    calls, attend = Counter(), attention.Blocks.__call__
    for on in (False, True):

        def counted(*given, on=on):
            calls[on] += torch.is_grad_enabled()
            return attend(*given)

        monkeypatch.setattr(attention.Blocks, "__call__", counted)
        fit(recipe, *SHORT, f"scale.gradient_checkpointing={on}")
    assert calls[True] == 2 * calls[False] > 0


@pytest.mark.parametrize("zero", [0, 2])
@pytest.mark.parametrize(
    ("override", "plain"),
    [
        ("train.max_grad_norm=0.01", {"clip": 0.01}),
        ("train.max_grad_norm=0", {"clip": math.inf}),
        ("train.weight_decay=5", {"decay": 5}),
        ("train.betas=[0.5,0.6]", {"betas": (0.5, 0.6)}),
    ],
)
def test_optimizer_settings(recipe_for, zero, override, plain):
    recipe = recipe_for("llama")
    run = fit(recipe, override, f"scale.zero={zero}", "data.validation=[]")
    assert run.curve() != approx(fit(recipe, "data.validation=[]").curve(), abs=1e-4)
    assert run.curve() == approx(
        Oracle(recipe).add_lora(recipe["lora"]).train(run.loop.plan, run.curve("lr"), 1e-4, **plain)[0], abs=2e-5
    )


@pytest.mark.parametrize(
    ("overrides", "kind", "nested"),
    [
        (["model.quantization=nf4"], "Linear4bit", True),
        (["model.quantization=nf4", "model.double_quantization=false"], "Linear4bit", False),
        (["model.quantization=int8"], "Linear8bitLt", None),
    ],
)
def test_quantisation(recipe, overrides, kind, nested):
    run = fit(recipe, *overrides)
    net = run.loop.engine.model.net
    base = net.model.text_model.layers[0].mlp.up_proj.base_layer
    assert type(base).__name__ == kind
    assert nested is None or (base.weight.quant_type, base.weight.quant_state.nested) == ("nf4", nested)
    held = [one for one in net.modules() if isinstance(one, type(base))]
    assert run.loop.task.footprint().quantised == sum(one.in_features * one.out_features for one in held)
    assert type(net.model.connector.modality_projection.proj) is torch.nn.Linear
    assert run.result["after"]["loss"] < run.result["before"]["loss"] - 0.05


def test_bitsandbytes_fetches_no_code():
    """It tries to on a CPU with AVX-512 BF16; the second call asks for the same kernel on any CPU."""
    program = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect") and os._exit(3))
import raytune_vlm.models, bitsandbytes, kernels
print(kernels.has_kernel("kernels-community/quantization-bitsandbytes", version=1))
"""
    fresh = {name: value for name, value in os.environ.items() if name != "LOCAL_KERNELS"}
    done = subprocess.run([sys.executable, "-c", program], env=fresh, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")


def test_8_bit_adamw_keeps_8_bit_state_and_resumes(recipe_for):
    recipe, options = recipe_for("llama"), ("train.optimizer=adamw_8bit", "lora.rank=0")
    whole = fit(recipe, *options)
    assert torch.uint8 in {state["state1"].dtype for state in whole.loop.engine.optimizer.state.values()}
    assert whole.result["after"]["loss"] < whole.result["before"]["loss"] - 0.05
    stopped = fit(recipe, *options, signal=stop_at(3))
    assert fit(recipe, *options, f"output={stopped.folder}").curve() == approx(whole.curve(), abs=1e-5)


def test_cpu_adam(recipe):
    options = "train.optimizer=cpu_adam", "scale.offload_optimizer=true"
    run = fit(recipe, *options, f"output={fit(recipe, *options, signal=stop_at(3)).folder}")
    assert type(run.loop.engine.optimizer).__name__ == "DeepSpeedCPUAdam"
    assert run.curve() == approx(fit(recipe).curve(), abs=2e-5)


@pytest.mark.parametrize("zero", [0, 3])
def test_full_fine_tuning(recipe_for, zero):
    recipe = recipe_for("llama")
    run, oracle = fit(recipe, "lora.rank=0", f"scale.zero={zero}"), Oracle(recipe)
    assert run.curve() == approx(oracle.train(run.loop.plan, run.curve("lr"), 1e-4)[0], abs=5e-5)
    saved = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model")
    torch.testing.assert_close(saved.state_dict(), oracle.model.state_dict(), atol=1e-4, rtol=1e-3)


def test_frozen_embeddings_and_first_layers(recipe_for):
    recipe = recipe_for("llama")
    run = fit(recipe, *SHORT, "lora.rank=0", "model.freeze_layers=2", "model.parts.embeddings=frozen")
    moved = changed(run, recipe["model"]["name"])
    assert len(moved) == 10 and all(name.startswith(("model.layers.2.", "model.norm.")) for name in moved)


@pytest.mark.parametrize(("part", "word"), [("vision", "vision_model"), ("projector", "connector")])
def test_one_part_trains_in_full(recipe, part, word):
    run = fit(recipe, *SHORT, "lora.rank=0", f"model.parts={{language: frozen, embeddings: frozen, {part}: full}}")
    moved = changed(run, recipe["model"]["name"])
    assert moved and all(word in name for name in moved)
    assert "not cached" in said(run.events)


def test_vision_lora_gets_gradients_under_checkpointing(recipe):
    weights = fit(recipe, *SHORT, "model.parts.vision=lora", "scale.gradient_checkpointing=true").weights()
    updates = [tensor for name, tensor in weights.items() if "vision_model" in name and "lora_B" in name]
    assert len(updates) == 12 and all(tensor.abs().max() > 0 for tensor in updates)


def test_a_part_that_no_gradient_reaches_stops_the_run(recipe, monkeypatch):
    monkeypatch.setattr(Idefics, "encode", torch.no_grad()(Idefics.encode))
    with pytest.raises(RunError, match="'vision' was asked to train"):
        fit(recipe, "model.parts.vision=lora")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["lora.targets=[q_proj]"], [f"{n}.self_attn.q_proj" for n in range(3)]),
        ([r"lora.regex=.*1\.mlp\.(up|down)_proj"], ["1.mlp.up_proj", "1.mlp.down_proj"]),
        (["lora.exclude=[self_attn, gate, down]"], [f"{n}.mlp.up_proj" for n in range(3)]),
        (["lora.exclude=[self_attn]", "lora.last=2"], ["2.mlp.up_proj", "2.mlp.down_proj"]),
        (["lora.targets=[v_proj]", "model.freeze_layers=2"], ["2.self_attn.v_proj"]),
    ],
)
def test_lora_targets(recipe, overrides, expected):
    assert adapted(fit(recipe, *SHORT, *overrides)) == {f"text_model.layers.{name}" for name in expected}


@pytest.mark.parametrize("override", ["lora.dropout=0.3", "lora.alpha=32", "lora.rank=2", "train.seed=1"])
def test_lora_settings_and_the_seed_change_the_curve(recipe, override):
    assert fit(recipe, override).curve()[1:] != approx(fit(recipe).curve()[1:], abs=1e-4)


@pytest.mark.parametrize(("first", "second"), [(4, 4), (0, 0), (0, 4)])
def test_starting_from_an_earlier_run(recipe, first, second):
    earlier = fit(recipe, f"lora.rank={first}")
    later = fit(recipe, f"lora.rank={second}", f"model.init_from={earlier.folder}")
    assert later.result["before"] == approx(earlier.result["after"], abs=1e-5)
    assert later.curve()[0] < earlier.curve()[0] - 0.05


def test_an_earlier_adapter_that_does_not_fit_is_refused(recipe):
    earlier = fit(recipe, *SHORT)
    for change in ("lora.rank=0", "lora.targets=[q_proj]"):
        with pytest.raises(UserError, match="export --merge"):
            ready_for(recipe, f"model.init_from={earlier.folder}", change)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "constant", "warmup_ratio": 0.5}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"schedule": "cosine", "warmup_steps": 3, "min_lr": 0.4}, [0.6, 0.8, 1, 0.85, 0.55, 0.4]),
        ({"schedule": "one_cycle", "warmup_steps": 3}, [0.04, 0.52, 1, 0.75, 0.25, 4e-6]),
        ({"schedule": "constant", "warmup_steps": 3, "warmup_shape": "log"}, [0.5, math.log(3, 4), 1, 1, 1, 1]),
        ({"schedule": "cosine", "warmup_steps": 100}, [n / 6 for n in range(1, 7)]),
    ],
)
def test_schedules(recipe_for, settings, rates):
    assert [learning_rate(TrainSettings(lr=1, **settings), n, 6) for n in range(1, 7)] == approx(rates, rel=1e-4)
    recipe = recipe_for("llama")
    recipe["train"] |= {"min_lr": 0, **settings, "lr": 0.01} | ({"min_lr": 0.004} if "min_lr" in settings else {})
    expected = (
        Oracle(recipe).add_lora(recipe["lora"]).train((run := fit(recipe)).loop.plan, [r / 100 for r in rates], 1e-4)
    )
    assert run.curve() == approx(expected[0], abs=2e-5)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_the_moving_average_is_what_is_scored_and_saved(recipe, zero):
    history, loop = [], None

    def watch():
        history.append(loop.engine.state.weights())
        return 0

    loop = make_loop(recipe, "train.ema=0.3", f"scale.zero={zero}", signal=watch)
    result = loop.fit()
    watch()
    name = next(name for name in history[0] if "lora_B" in name)
    average = history[0][name]
    for step, weights in enumerate(history[1:], 1):
        average = average.lerp(weights[name], 1 - min(0.3, step / (9 + step)))
    saved = load_file(f"{loop.run}/adapter/adapter_model.safetensors")
    torch.testing.assert_close(saved["base_model.model." + name[4:].replace(".default", "")], average)
    plain = fit(recipe)
    torch.testing.assert_close(history[-1][name], plain.loop.engine.state.weights()[name], atol=1e-5, rtol=1e-3)
    assert result["after"]["loss"] != approx(plain.result["after"]["loss"], abs=1e-4)


OVERFIT = "train.max_steps=40", "train.lr=0.05", "train.schedule=constant", "eval.every=2", "eval.generate=false"


def test_early_stopping_and_the_best_weights(recipe):
    run = fit(recipe, *OVERFIT, "train.best_metric=loss", "train.early_stopping=2", "train.keep_best=2")
    scores = {line["step"]: line["validation"]["loss"] for line in run.lines("validation")[1:]}
    best, second = sorted(scores, key=scores.get)[:2]
    assert run.result["steps"] == best + 4 < 40
    assert (run.result["best_step"], run.result["after"]["loss"]) == (best, approx(scores[best], abs=1e-6))
    kept = {int(folder.name[5:]) for folder in (run.folder / "checkpoints").iterdir()}
    assert {best, second, best + 4} <= kept and len(kept) <= 4
    assert fit(recipe, f"model.init_from={run.folder}", "eval.generate=false").result["before"]["loss"] == approx(
        scores[best], abs=1e-5
    )


def test_a_sweeps_metric_that_the_data_does_not_give_stops_the_trial(recipe_for):
    loop = make_loop(recipe_for("llama"), "eval.generate=false")
    loop.sweep_metric = "anls"
    with pytest.raises(UserError, match=r"tune\.metric: these labels give no 'anls'; choose from loss"):
        loop.fit()


def test_evaluation_settings(recipe):
    recipe["data"]["test"] = recipe["data"]["validation"]
    run = fit(recipe, "eval.before=false", "eval.every=4", "eval.max_samples=3", "eval.max_new_tokens=1")
    assert [line["step"] for line in run.lines("validation")] == [4, 6]
    assert run.result["before"] is None and len(run.predictions()) == 3
    assert len((run.folder / "test_predictions.jsonl").read_text().splitlines()) == 7
    assert max(len(one["prediction"].split()) for one in run.predictions()) <= 1


def test_evaluations_by_epoch_on_a_share_with_their_predictions_shown_and_kept(recipe_for):
    chosen = "eval.every_epochs=2", "eval.max_samples=0.5", "eval.show=2", "eval.keep_predictions=true"
    run = fit(recipe_for("llama"), "train.epochs=3", "eval.before=false", *chosen)
    assert [line["step"] for line in run.lines("validation")] == [6, 9]
    first, last = (file.read_text() for file in sorted((run.folder / "predictions").iterdir()))
    assert last == (run.folder / "predictions.jsonl").read_text() and first.count("\n") == last.count("\n") == 4
    shown = [event.text.splitlines() for event in run.events if "; target " in said([event])]
    one = run.predictions()[0]
    assert [len(lines) for lines in shown] == [2, 2]
    assert shown[1][0] == f"  {one['id']}: {one['prediction']!r}; target {one['target']!r}"


def test_a_fixed_subset_of_the_training_data_is_scored(recipe):
    run = fit(recipe, "eval.train_samples=5", "eval.keep_predictions=true")
    files = sorted(run.folder.glob("predictions/*-train.jsonl"))
    first, last = ([json.loads(line)["id"] for line in file.read_text().splitlines()] for file in files)
    assert first == last and len(set(last)) == 5
    oracle = Oracle(recipe).add_lora(recipe["lora"])
    assert run.curve() == approx(oracle.train(run.loop.plan, run.curve("lr"), 1e-4)[0], abs=2e-5)
    line = run.lines("train")[-1]
    assert curves(line)["train/loss"] == approx(oracle.mean_loss(last).item(), abs=2e-5)
    assert line["train"].keys() == line["validation"].keys()


@pytest.mark.parametrize("layout", ["scale.zero=0", "scale.zero=2", "scale.zero=3", "scale.offload_optimizer=true"])
def test_the_gradients_norm_by_part(recipe_for, layout):
    recipe, clipped = recipe_for("llama"), ("lora.rank=0", "train.max_grad_norm=0.01", layout)
    run, oracle = fit(recipe, *SHORT, *clipped, "train.part_norms=true"), Oracle(recipe)
    oracle.mean_loss(names_in(run.loop.plan, 1)).backward()
    gradients = {name: parameter.grad for name, parameter in oracle.model.named_parameters()}
    embeddings, line = gradients.pop("model.embed_tokens.weight").norm(), run.lines()[0]
    assert line["grad_norm_embeddings"] == approx(embeddings.item(), rel=1e-4)
    assert line["grad_norm_language"] == approx(torch.nn.utils.get_total_norm(gradients.values()).item(), rel=1e-4)
    assert run.curve() == approx(fit(recipe, *SHORT, *clipped).curve(), abs=1e-6)


def test_the_result_says_where_the_time_went(recipe, tmp_path):
    recipe["data"] |= {"test": recipe["data"]["validation"], "cache": str(tmp_path / "cache")}
    stopped = fit(recipe, signal=stop_at(4))
    assert stopped.result["training_seconds"] == approx(sum(line["seconds"] for line in stopped.lines()))
    assert stopped.result["waiting_seconds"] == approx(sum(stopped.curve("data_wait_seconds")))
    scored = [line["seconds"] for line in stopped.lines("validation")]
    assert len(scored) == 2 and min(scored) > 0 and stopped.result["scoring_seconds"] == approx(sum(scored))
    loop, started = make_loop(recipe, f"output={stopped.folder}"), time.perf_counter()
    result = loop.fit()
    stages = [result[f"{stage}_seconds"] for stage in ("training", "scoring", "saving")]
    assert min(stages) > 0 and sum(stages) < time.perf_counter() - started
    assert result["training_seconds"] == approx(sum(line["seconds"] for line in stopped.lines()[4:]))
    assert result["scoring_seconds"] > stopped.lines("validation")[-1]["seconds"]  # the test split as well
    assert fit(recipe, signal=stop_at(0)).lines("validation")[0]["seconds"] == 0  # from the cache


@pytest.fixture
def mixed(recipe_for, home):
    recipe = recipe_for("llama")
    sizes = {"big": 24, "small": 6}
    files = {name: tiny.write_chats(home / "text", name, count, images=False) for name, count in sizes.items()}
    recipe["data"]["train"] = [{"path": file, "format": "messages", "name": name} for name, file in files.items()]
    return recipe


def visits(plan, steps=None):
    return Counter(name for step in steps or range(1, plan.steps + 1) for name in names_in(plan, step))


def of(counts, source):
    return sorted(times for name, times in counts.items() if name.startswith(source))


def test_mixing(mixed):
    def counts(*overrides):
        return visits(ready_for(mixed, "train.epochs=1", *overrides).plan())

    assert of(counts(), "") == [1] * 30
    assert of(counts("data.train.1.repeat=3"), "small") == [3] * 6
    weighted = counts("data.train.0.weight=1", "data.train.1.weight=3", "train.epoch_samples=16", "train.epochs=3")
    assert (of(weighted, "big"), of(weighted, "small")) == ([1] * 12, [6] * 6)
    drawn = counts("train.replacement=true")
    assert drawn.total() == 30 and max(drawn.values()) > 1


def test_phases(mixed):
    mixed["train"]["phases"] = [
        {"sources": ["big"], "epochs": 1, "global_batch_size": 12, "schedule": "constant", "lr": 0.01},
        {"sources": {"small": {"repeat": 2}}, "max_steps": 3, "global_batch_size": 4, "warmup_steps": 2},
    ]
    run = fit(mixed)
    assert run.curve("samples") == [12, 12, 4, 4, 4]
    assert run.curve("lr") == approx([0.01, 0.01, 0.003, 0.005, 0.001])
    first, second = visits(run.loop.plan, [1, 2]), visits(run.loop.plan, [3, 4, 5])
    assert (of(first, "big"), of(first, "small"), of(second, "big"), of(second, "small")) == ([1] * 24, [], [], [2] * 6)
    assert run.curve() == approx(
        Oracle(mixed).add_lora(mixed["lora"]).train(run.loop.plan, run.curve("lr"), 1e-4)[0], abs=2e-5
    )
    stopped = fit(mixed, signal=stop_at(3))
    assert fit(mixed, f"output={stopped.folder}").curve() == approx(run.curve(), abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("model.quantization=nf4 scale.zero=3", "cannot shard quantised"),
        ("model.quantization=int8 lora.rank=0", "cannot train in full"),
        ("train.optimizer=adamw_8bit scale.zero=2", "needs scale.zero 0"),
        ("scale.offload_parameters=true scale.zero=2", "needs scale.zero 3"),
        ("scale.offload_optimizer=true scale.zero=0", "needs scale.zero 1"),
        ("train.precision=fp16", "needs a GPU"),
        ("model.attention=flash", "needs a GPU"),
        ("fast.liger=true", "needs a GPU"),
        ("lora.targets=[qkv]", "no linear"),
        ("lora.targets=[q_proj,qkv]", "'qkv' names none"),
        ("model.parts.visoin=lora", "did you mean 'vision'"),
        ("model.parts.language=frozen", "no part of the model gets LoRA"),
        ("model.freeze_layers=9", "only 3 layers"),
        ("train.early_stopping=2", "need best_metric"),
        ("train.best_metric=anls eval.generate=false", "needs eval.generate"),
        ("train.best_metric=loss data.validation=[]", "needs data.validation"),
        ("eval.train_samples=4 data.validation=[]", "needs data.validation"),
        ("eval.every=4 eval.every_epochs=2", "not both"),
        ("eval.show=1 eval.generate=false", "need generate"),
        ("train.warmup_shape=log train.schedule=one_cycle", "a rise of its own"),
        ("train.phases.0.sources=[nowhere]", "no training source is named"),
        ("scale.deepspeed.zero_optimization.stage=1 scale.zero=2", "scale.deepspeed makes it 1"),
        ("scale.deepspeed.optimizer.params.lr=0.1", "auto"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(recipe, overrides, reason):
    with pytest.raises(UserError, match=reason):
        ready_for(recipe, *overrides.split())


def test_zero_3_on_the_generic_image_path_is_refused_before_any_weights_load(recipe_for):
    for overrides in (["scale.zero=3"], ["tune.space={scale.zero: {grid: [2, 3]}}"]):
        with pytest.raises(UserError, match="stage 3 needs an image-text model's fast paths"):
            check(recipe_for("tiny_towers.llavanext"), overrides)
