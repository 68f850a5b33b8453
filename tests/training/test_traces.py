"""The CUDA path of each family at its real size in bf16, traced on the meta device."""

import functools
import json
import random
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import architectures
from benchmarks.gpu.trace import DEVICE, traced
from raytune_vlm.data.plan import Plan
from raytune_vlm.jobs.prepare.estimates import summarise
from raytune_vlm.jobs.ray.cards import Card
from raytune_vlm.jobs.ray.scoring import scoring_budget
from raytune_vlm.jobs.run.lifecycle import training_spec
from raytune_vlm.models.footprint import PROCESS_BYTES
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Placement
from raytune_vlm.tasks.steps import StepMaker, drawn_sample
from tests import tiny
from tests.harness import ready_for

pytestmark = pytest.mark.slow
A10, QUESTIONS = 23.7e9, 8
FAMILIES = [
    *("llama_2_7b", "qwen3_8b", "qwen3_30b_a3b", "qwen3_5_9b", "gemma_3_4b", "smolvlm_500m", "internvl3_2b"),
    *("qwen2_vl_2b", "qwen2_5_vl_7b", "qwen3_vl_2b", "qwen3_vl_30b_a3b"),
    *("llava_1_5_7b", "llava_onevision_7b", "phi_3_vision"),
]
# transformers uploads a list of lengths, which nothing reads, at the end of this tower.
KNOWN_WAIT = "modeling_llava_onevision.py"


@pytest.fixture(scope="module")
def real(home):
    """A recipe for an architecture, after reading. Each prefix is a screenshot or, for a text model, 1,200 words."""

    @functools.cache
    def write(name, prefixes, layers, answer):
        folder, rng = home / "real" / f"{name}-{prefixes}-{layers}-{answer}", random.Random(0)
        config, processor = getattr(architectures, name)()
        if layers:
            text = config.get_text_config()
            text.num_hidden_layers = layers
            if hasattr(text, "layer_types"):
                text.layer_types = text.layer_types[:layers]
        for part in (config, processor):
            part.save_pretrained(folder)
        (folder / "model.safetensors").touch()

        def words(count):
            return " ".join(rng.choices(tiny.WORDS, k=count))

        records = []
        for number in range(prefixes):
            tiny.picture(image := folder / f"{number}.png", number, (1280, 1024))
            shown, context = ({"image": str(image)}, "") if hasattr(processor, "tokenizer") else ({}, words(1200))
            records += [{**shown, "question": context + words(10), "answer": words(answer)} for _ in range(QUESTIONS)]
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        sources = [{"path": str(folder / "data.jsonl"), "format": "qa"}]
        return {
            "model": {"name": str(folder)},
            "data": {"train": sources, "validation": sources, "cache": str(folder / "cache")},
            "train": {"global_batch_size": len(records)},
            "scale": {"device": "gpu"},
        }

    def make(name, *overrides, prefixes=2, layers=None, answer=40):
        ready = ready_for(write(name, prefixes, layers, answer), *overrides)
        ready.runtime._probe = lambda: Card(int(A10), has_bf16=True)
        return ready

    return make


def samples_of(ready):
    return [drawn_sample(plan, draw, 1) for plan in [ready.plan()] for draw in plan.draws(1)]


def build(ready):
    placement = Placement(DEVICE, "bf16", checkpointing=ready.recipe.scale.gradient_checkpointing)
    return ready.task.build(placement).to(DEVICE)


def run(trace, model, batch, new_tokens=None):
    """Trains on a batch, or scores it. Returns the most bytes that this held, beside weights and their gradients."""
    batch.pinned = {name: torch.from_numpy(array).pin_memory() for name, array in batch.arrays.items()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad and new_tokens is None else None
    model.train(new_tokens is None)
    trace.reset()
    before = trace.live
    with torch.set_grad_enabled(model.training):
        terms, answers = model(batch, Request(predict=bool(new_tokens), max_new_tokens=new_tokens or 0))
        if model.training:
            terms["loss"].backward()
    assert (terms["loss"].dtype, len(answers)) == (torch.float32, len(batch.members) * bool(new_tokens))
    assert trace.flops[torch.bfloat16] > 0.97 * trace.flops.total()
    return trace.peak - before


def waits(trace):
    return sum(count for line, count in trace.waits.items() if KNOWN_WAIT not in line)


def against_estimates(ready, trace, model, samples):
    """The traced peak and its estimate, in training and then in scoring."""
    held, checkpointing = ready.task.footprint().activations, model.placement.checkpointing
    (batch,) = ready.task.collate(samples, 10**6, training=True)
    yield run(trace, model, batch), held.bytes_to_train(batch.arrays["ids"].size, 2, checkpointing)
    assert not waits(trace), trace.waits
    (batch,) = ready.task.collate(samples, 10**6, training=False)
    yield run(trace, model, batch, new_tokens=2), held.bytes_to_score(batch.arrays["ids"].size, 2, len(samples), 2)
    assert waits(trace) == 2, trace.waits  # each new token is read once


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_encodes_trains_and_generates(real, name):
    ready = real(name)
    task, samples = ready.task, samples_of(ready)
    assert not task.lm.why_not_packed
    with traced() as trace:
        if task.family.towers:  # one image has cached features, and the other goes through the tower in the batch
            (key,) = samples[0].row["images"]
            (cached,) = task.build_encoder(Placement(DEVICE, "bf16"))([task.pixels(samples[0].image(key))])
            assert set(trace.flops) == {torch.bfloat16}
            samples = [replace(one, features=lambda _: cached) if key in one.row["images"] else one for one in samples]
        model = build(ready)
        assert model.lm.flash
        (trained, for_training), (scored, for_scoring) = against_estimates(ready, trace, model, samples)
    assert trained <= for_training <= 1.2 * trained
    assert scored <= for_scoring <= 2 * scored + 1e9


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen3_vl_2b", "scale.gradient_checkpointing=true"),
        ("qwen3_vl_2b", "fast.fused_layers=false"),
        ("qwen3_vl_2b", "fast.label_logits=false"),
        ("qwen3_vl_2b", "model.attention=sdpa"),
        ("qwen3_vl_2b", "lora.rank=0"),
        ("qwen3_vl_2b", "lora.dropout=0.1"),
        ("qwen3_vl_2b", "scale.gradient_checkpointing=true model.parts.vision=lora"),
        ("smolvlm_500m", "scale.gradient_checkpointing=true"),
        ("smolvlm_500m", "model.parts.vision=full"),
        ("gemma_3_4b", "scale.gradient_checkpointing=true model.parts.vision=lora"),
        ("qwen3_30b_a3b", "lora.targets=[q_proj,experts]"),
        ("qwen3_5_9b", "scale.gradient_checkpointing=true"),
    ],
)
def test_the_estimate_follows_the_recipe(real, name, overrides):
    """On four layers. It allows for a batch that is all images, or all labels, so it is further above this one."""
    ready = real(name, *overrides.split(), layers=4, answer=2 if name.startswith(("smolvlm", "gemma")) else 40)
    with traced() as trace:
        training, scoring = against_estimates(ready, trace, build(ready), samples_of(ready))
    logits = 1.1e9  # a full chunk of Gemma's
    assert training[0] <= training[1] <= 2.5 * training[0] + logits and scoring[0] <= scoring[1]


def budgets(ready, model):
    return training_spec(ready.recipe, ready.task, ready.splits, ready.layout()).budgets(model, workers=1)


def needs(ready):
    return sum(summarise(ready.recipe, ready.task, ready.splits, "gpu", lambda event: None)["memory"]["bytes"].values())


@pytest.mark.parametrize(
    ("name", "overrides"), [("llava_1_5_7b", ""), ("qwen2_5_vl_7b", "scale.gradient_checkpointing=true")]
)
def test_a_7b_model_on_a_24_gb_card_shares_prefixes(real, name, overrides):
    ready = real(name, *overrides.split())
    assert needs(ready) < A10
    with traced(A10) as trace:
        budget, _ = budgets(ready, model := build(ready))
        batches = ready.task.collate(samples_of(ready), budget, training=True)
        assert min(len(batch.members) for batch in batches) >= QUESTIONS
        run(trace, model, max(batches, key=lambda batch: batch.arrays["ids"].size))
        state = 16 * sum(parameter.numel() for parameter in model.parts["language"])
        assert trace.peak + state + PROCESS_BYTES < A10


@pytest.mark.parametrize(("new_tokens", "tight"), [(128, False), (2048, False), (2048, True)])
def test_where_check_says_that_a_run_fits_so_does_its_evaluation(real, new_tokens, tight):
    """Without grouped heads and with checkpointing, a token's keys and values outweigh its activations."""
    options = "scale.gradient_checkpointing=true", "fast.shared_prefix=false", f"eval.max_new_tokens={new_tokens}"
    ready = real("llava_1_5_7b", *options, prefixes=8)
    assert needs(ready) <= A10
    card = needs(ready) if tight else A10
    with traced(card) as trace:
        _, (tokens, most) = budgets(ready, model := build(ready))
        maker = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, tokens, False, most_samples=most)
        batches = maker(1).batches
        assert sorted(member for batch in batches for member in batch.members) == list(range(64))
        run(trace, model, batch := max(batches, key=lambda batch: batch.arrays["ids"].size), new_tokens=2)
        rest = len(batch.members) * (new_tokens - 2) * 32 * 2 * 4096 * 2  # of the answers' keys and values
        state = 18 * sum(parameter.numel() for parameter in model.parts["language"])
        assert 0.75 * card < trace.peak + rest + state + PROCESS_BYTES < card


def test_evaluate_sizes_its_batches_by_the_card_too(real):
    ready = real("llava_1_5_7b", "eval.max_new_tokens=1024")
    tokens, samples = scoring_budget(ready.runtime, ready.recipe, ready.task, ready.plan())
    room = A10 - 14.2e9 - PROCESS_BYTES
    assert 0.6 * room < (tokens + samples * 1024) * 32 * 2 * 4096 * 2 < room
