"""Cream and stock models on the real loop: the model's behaviour, what trains, and the five guarantees."""

import functools
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from peft import PeftModel
from PIL import Image
from pytest import approx
from safetensors.torch import load_file

import raytune_vlm
from raytune_vlm.data.plan import Plan
from raytune_vlm.errors import RecordError, RunError, UserError
from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.jobs.verbs import predict
from raytune_vlm.lm.conversation import Fields
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.document import inputs
from raytune_vlm.tasks.document.assemble import assemble
from raytune_vlm.tasks.document.blueprint import MODULES
from raytune_vlm.tasks.document.collate import padded
from raytune_vlm.tasks.document.demo import write_receipts
from raytune_vlm.tasks.document.examples import Example
from raytune_vlm.tasks.document.model import contrastive_sum
from raytune_vlm.tasks.document.modeling_cream import CreamModel
from raytune_vlm.tasks.document.page import Item, Page, corners, read_page
from raytune_vlm.tasks.document.task import DocumentTask
from raytune_vlm.tasks.steps import StepMaker, drawn_sample
from tests import tiny_documents
from tests.gui_data import first_samples
from tests.harness import ROOT, fit, join_group, make_loop, on_two_ranks, read_run, ready_for, said, scores_of

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
MIXED = ["data.train.0.tasks=[qa, question, caption, masked, highlighted, read]", "data.train.0.min_words=8"]
FROZEN = "model.parts={vision: frozen, aux_embeddings: frozen, aux_layers: frozen}"
SETUPS = {  # the language model, and overrides
    "cream": (None, MIXED),
    "frozen": (None, [*MIXED, FROZEN, "model.max_ocr_tokens=20"]),
    "contrast": (None, [*MIXED, "model.parts={vision: frozen}", "document.contrastive=0.5"]),
    "llama": ("llama", ["model.parts={vision: frozen}", "lora.rank=2"]),
    "gpt2": ("gpt2", ["lora.rank=0"]),
    "taught": ("llama", ["model.parts={vision: frozen}", "lora.rank=2", "document.query_loss=0.5"]),
}


@pytest.fixture(scope="module")
def setup(home, model):
    join_group(home)

    def make(name, *more):
        if name == "stock":
            return load_recipe(tiny_documents.recipe(home, stock=model("smolvlm")), more).to_dict()
        llm, overrides = SETUPS[name]
        return load_recipe(tiny_documents.recipe(home, llm and model(llm)), [*overrides, *more]).to_dict()

    return make


@pytest.fixture(scope="module")
def trained(setup):
    return functools.cache(lambda name: fit(setup(name)))


def saved(run):
    files = (run.folder / run.result["weights"]).rglob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same(run, other):
    assert run.curve() == approx(other.curve(), rel=1e-5)
    assert run.curve("grad_norm") == approx(other.curve("grad_norm"), rel=1e-3)
    torch.testing.assert_close(saved(run), saved(other), atol=3e-5, rtol=1e-3)
    assert run.result["after"] == approx(other.result["after"], rel=1e-5)
    assert run.predictions() == other.predictions()


def page_inputs(task, page, image):
    shape = inputs.grid(*image.size, task.config["max_patches"])
    arrays = {
        "patches": inputs.patches(image, *shape, 8),
        "cells": inputs.cells(*shape),
        "items": inputs.items(page, task.writer.own, shape, 64).tokens,
    }
    return {name: torch.tensor(array[None]) for name, array in arrays.items()}


def test_the_contrastive_loss_equals_a_hand_computed_case():
    # Words a and b lie on the patch p, and c on q. Cosines: a·p = 1, b·p = a·b = 0.6, b·c = b·q = 0.8, c·q = 1.
    a, b, c, p, q = [2.0, 0], [3.0, 4], [0.0, 5], [7.0, 0], [0.0, 1]
    one, six, eight = (math.exp(cosine / 0.07) for cosine in (1, 0.6, 0.8))
    rows = [
        math.log(six + 1 + 2 * one + 1) - 1 / 0.07,  # a: its patch
        math.log(3 * six + 2 * eight) - 0.6 / 0.07,  # b: its patch
        math.log(3 + eight + one) - 1 / 0.07,  # c: its patch
        math.log(2 * one + six + 2) - (1 + 1) / 2 / 0.07,  # a's p: a, and b's p
        math.log(2 * one + six + 2) - (0.6 + 1) / 2 / 0.07,  # b's p: b, and a's p
        math.log(3 + eight + one) - 1 / 0.07,  # q: c
    ]
    found = contrastive_sum(torch.tensor([a, b, c, p, p, q]), torch.tensor([4, 4, 9]))
    assert found.item() == approx(sum(rows) / 2, rel=1e-5)


def test_the_contrastive_loss_survives_having_no_pairs(setup, tmp_path):
    tiny_documents.write_pages(tmp_path / "train", [0, 2], words=0)
    run = fit(setup("contrast", f"data.train.0.path={tmp_path}", "data.validation=[]"))
    assert run.curve("loss_contrastive") == [0, 0]
    assert run.curve() == run.curve("loss_text") and all(0 < norm < math.inf for norm in run.curve("grad_norm"))


def test_the_logged_loss_holds_the_weighted_contrastive_term(trained):
    lines = trained("contrast").lines()
    assert all(line["loss_contrastive"] > 0 for line in lines)
    assert [line["loss"] for line in lines] == approx([n["loss_text"] + n["loss_contrastive"] / 2 for n in lines])


@pytest.mark.parametrize("reading_order", [True, False])
@torch.no_grad()
def test_a_word_and_its_box_change_the_output_and_padding_does_not(setup, reading_order):
    task = load_recipe(setup("cream", f"model.reading_order={reading_order}")).make_task()
    cream, image = assemble(task.blueprint, torch.float32), Image.radial_gradient("L").resize((60, 80)).convert("RGB")
    red, top = Item("red", corners(0, 0, 9, 9)), Item("top", corners(40, 60, 55, 70))

    def given(words, objects=()):
        return page_inputs(task, Page(60, 80, words, list(objects)), image)

    def logits(page):
        return cream(torch.tensor([[2, 0, 70, 2]]), **page).logits

    usual = logits(given([red, top]))
    for other in ([red._replace(text="blue"), top], [red._replace(box=top.box), top]):
        assert (logits(given(other)) - usual).abs().max() > 1e-3
    assert (logits(given([red], [top])) - usual).abs().max() > 1e-3
    assert torch.allclose(logits(given([top, red])), usual, atol=2e-4) != reading_order
    longer = {name: torch.tensor(padded([array[0].numpy()], 20)) for name, array in given([red, top]).items()}
    longer["patches"][:, 12:], longer["items"][:, -3:, 0] = 200, 77
    torch.testing.assert_close(logits(longer), usual, atol=2e-4, rtol=0)
    cream.aux.stack.layers[-1].fc2.weight.mul_(2)  # the layers count, not only the embeddings
    assert (logits(given([red, top])) - usual).abs().max() > 1e-3


@pytest.mark.parametrize(("text", "vision"), [("bart", "dinov2"), ("mbart", "clip")])
@torch.no_grad()
def test_cream_starts_as_its_checkpoints(setup, home, text, vision):
    text, vision = (tiny_documents.save_part(kind, home / kind) for kind in (text, vision))
    task = load_recipe(
        setup("cream", f"model.name={text}", f"model.vision={vision}", "model.max_patches=4")
    ).make_task()
    cream, ids = assemble(task.blueprint, torch.float32), torch.tensor([[0, 50, 60, 70, 2]])
    for parameter in [cream.aux.types.weight, *cream.aux.cells.parameters()]:
        parameter.zero_()
    expected = tf.AutoModelForSeq2SeqLM.from_pretrained(text)(ids, decoder_input_ids=ids[:, :3]).logits
    items = torch.stack([ids, *[torch.ones_like(ids)] * 3], -1)
    torch.testing.assert_close(cream(ids[:, :3], items=items).logits, expected, atol=1e-4, rtol=1e-4)

    whole = tf.AutoModel.from_pretrained(vision)
    vit, pixels = getattr(whole, "vision_model", whole), np.random.default_rng(0).integers(0, 256, (32, 32, 3), "uint8")
    mean, deviation = (torch.tensor(values) for values in tiny_documents.IMAGENET.values())
    normal = ((torch.tensor(pixels) / 255 - mean) / deviation).permute(2, 0, 1)[None]
    # Rows and columns keep the part of the checkpoint's position grid that is a sum of the two.
    table = next(p for name, p in vit.embeddings.named_parameters() if "position" in name)
    grid = table.view(17, 16)[1:].view(4, 4, 16)
    grid.copy_(grid.mean(0, keepdim=True) + grid.mean(1, keepdim=True) - grid.mean((0, 1)))
    hidden = getattr(vit, "post_layernorm", torch.nn.Identity())(vit(normal).last_hidden_state[:, 1:])
    cut = inputs.patches(Image.fromarray(pixels), 4, 4, 8)
    found = cream.vision(torch.tensor(cut[None]), torch.tensor(inputs.cells(4, 4)[None]))
    torch.testing.assert_close(found, hidden, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [4, 16])
@torch.no_grad()
def test_a_patch_of_another_size_is_embedded_as_if_it_were_resized(setup, size):
    usual, other = (
        assemble(load_recipe(setup("cream", *more)).make_task().blueprint, torch.float32).vision
        for more in ([], [f"model.patch_size={size}"])
    )
    patch, cell = 255 * torch.rand(1, 3, size, size), torch.ones(1, 1, 2, dtype=torch.long)
    resized = torch.nn.functional.interpolate(patch, (8, 8), mode="bilinear", antialias=True)
    found, expected = (
        net(x.permute(0, 2, 3, 1).reshape(1, 1, -1), cell) for net, x in ((other, patch), (usual, resized))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_cream_that_starts_at_random_learns_and_is_saved_as_trained(setup, trained):
    run = fit(setup("frozen", "model.pretrained=false", "model.patch_size=6", "train.lr=3e-2"))
    assert run.curve()[0] == approx(math.log(300), rel=0.02) and run.curve()[-1] < run.curve()[0] - 0.1
    weights, usual = saved(run), saved(trained("frozen"))
    assert weights["vision.patches.weight"].shape == (16, 3 * 6 * 6)
    assert not torch.equal(weights["embeddings.weight"], usual["embeddings.weight"])
    assert scores_of(trained_recipe(run.folder)[0]) == approx(run.result["after"], abs=3e-5)


@pytest.mark.parametrize("name", ["cream", "llama", "gpt2"])
def test_the_saved_model_one_sample_at_a_time_gives_the_runs_loss_and_answers(trained, home, name):
    """Through plain transformers and PEFT, without shared pages, padding or a cache."""
    run = trained(name)
    task, folder = run.loop.task, run.folder / "model"
    cream, llm = CreamModel.from_pretrained(folder), None
    if name != "cream":
        llm = tf.AutoModelForCausalLM.from_pretrained(cream.config.llm)
        llm = PeftModel.from_pretrained(llm, folder / "adapter") if name == "llama" else llm
    words, total, count, answers = task.writer.llm or task.writer.own, 0, 0, []
    for number in range(7, 10):
        image, record = Image.open(home / f"pages/validation/image/{number:02d}.png"), tiny_documents.page(number)
        page = page_inputs(task, read_page(Fields(record), image), image)
        for question, answer, _ in record["qa_pairs"]:
            asked = [2, 0, *task.writer.own(question), 2]
            prompt = words(f"{question}\n") if llm else asked

            def logits(ids, asked=asked, page=page):
                ids = torch.tensor([ids])
                return cream(torch.tensor([asked]) if llm else ids, **page, llm=llm, llm_input_ids=ids).logits[0]

            target = [*words(answer if llm else f" {answer}"), words.end]
            scored = logits(prompt + target)[len(prompt) - 1 : -1]
            total += torch.nn.functional.cross_entropy(scored, torch.tensor(target), reduction="sum").item()
            count, said = count + len(target), []
            while len(said) < 4 and words.end not in said:
                last = logits(prompt + said)[-1:]
                last = tf.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([said]), last) if llm and said else last
                said.append(int((last if llm else last.index_fill(1, torch.tensor(3), -math.inf)).argmax()))
            answers.append(words.text(said))
    assert run.result["after"]["loss"] == approx(total / count, abs=3e-5)
    assert [one["prediction"] for one in run.predictions()] == answers and len(set(answers)) > 1


@pytest.mark.parametrize("queries", [1, 12])  # fewer and more than an answer has tokens
def test_the_query_loss_scores_each_answer_token_at_the_query_of_its_place(setup, home, queries):
    """One step on all the validation questions, which moves no weight."""
    same = ["data.train.0.split=validation", "train.global_batch_size=6", "train.max_steps=1"]
    same += ["train.lr=1e-30", "train.min_lr=0"]
    run = fit(setup("taught", *same, f"model.queries={queries}", "model.dropout=0", "document.bare_questions=1"))
    writer, cream = run.loop.task.writer, CreamModel.from_pretrained(run.folder / "model")
    output, losses = tf.AutoModelForCausalLM.from_pretrained(cream.config.llm).lm_head, []
    for number in range(7, 10):
        image, record = Image.open(home / f"pages/validation/image/{number:02d}.png"), tiny_documents.page(number)
        page = page_inputs(run.loop.task, read_page(Fields(record), image), image)
        for question, answer, _ in record["qa_pairs"]:
            log_p = output(cream(torch.tensor([[2, 0, *writer.own(question), 2]]), **page).prefix[0]).log_softmax(-1)
            tokens = [*writer.llm(answer), writer.llm.end]
            losses += [-row[token].item() for row, token in zip(log_p, tokens, strict=False)]
    (line,) = run.lines()
    assert line["loss_queries"] == approx(np.mean(losses), rel=1e-5)
    assert line["loss"] == approx(line["loss_text"] + line["loss_queries"] / 2)


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("frozen", "fast.features=false"),
        ("frozen", "fast.shared_prefix=false fast.label_logits=false scale.micro_batch_tokens=1"),
        ("contrast", "fast.features=false fast.shared_prefix=false scale.zero=2"),
        ("llama", "fast.features=false fast.shared_prefix=false fast.label_logits=false fast.fused_layers=false"),
        ("cream", "scale.zero=3 scale.gradient_checkpointing=true model.attention=eager"),
    ],
)
def test_speed_and_layout_change_no_result(setup, trained, name, switches):
    assert_same(fit(setup(name, *switches.split())), trained(name))


def test_frozen_encoders_come_from_the_cache_except_where_a_page_is_painted(trained):
    loop = trained("frozen").loop
    steps = [StepMaker(loop.task, loop.plan, 0, 1, 1, training=True)(number) for number in range(1, 5)]
    kinds = {(("vision" in b.arrays), ("aux" in b.arrays), b.encodes) for step in steps for b in step.batches}
    assert kinds == {(True, True, False), (False, True, True), (False, False, True)}  # plain, highlighted, masked


@pytest.mark.parametrize("training", [False, True])
def test_a_pages_questions_share_one_encoding_even_when_it_is_thinned(setup, training):
    ready = ready_for(setup("cream", "model.max_ocr_tokens=9"))
    (batch,) = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training)(1).batches
    assert (len(batch.members), len(batch.arrays["patches"]), len(batch.arrays["items"])) == (6, 3, 3)


def test_two_ranks_change_no_result(setup, trained, tmp_path):
    # One sample a step leaves a rank with a filler, and the other with a painted page or a cached one.
    lonely = ["train.global_batch_size=1", "train.max_steps=4", "document.contrastive=0.5", "eval.max_samples=1"]
    jobs = {
        "frozen": (setup("frozen", *lonely), "scale.zero=3"),
        "cream": (setup("cream", *lonely), "scale.zero=2"),
        "llama": (setup("llama"), "scale.zero=3"),
        "taught": (setup("taught", *lonely), "scale.zero=3"),
    }
    # Or DeepSpeed would keep such small weights whole, and never notice ranks that call different modules.
    gather = "scale.deepspeed={zero_optimization: {stage3_param_persistence_threshold: 0}}"
    on_two_ranks(
        tmp_path, [(recipe, [zero, gather, f"output={tmp_path / n}"], None) for n, (recipe, zero) in jobs.items()]
    )
    for name, (recipe, _) in jobs.items():
        assert_same(read_run(tmp_path / name), trained(name) if name == "llama" else fit(recipe))


def test_a_quantised_language_model_trains_in_bf16_on_cached_features(setup):
    exact, rough = (
        fit(setup("llama", FROZEN, "train.max_steps=2", *more))
        for more in ([], ["model.quantization=nf4", "train.precision=bf16"])
    )
    assert rough.curve() == approx(exact.curve(), rel=0.05) and rough.curve() != exact.curve()


@pytest.mark.parametrize(
    ("frozen", "also"),
    [
        ([], []),
        (["vision", "aux_layers"], []),
        (["aux_embeddings", "aux_layers", "projector"], ["embeddings"]),
        (["decoder", "bridge"], ["embeddings"]),
    ],
)
def test_exactly_the_parts_meant_to_train_change_and_all_are_saved(setup, frozen, also):
    parts = json.dumps(dict.fromkeys(frozen, "frozen"))
    recipe = setup("llama", f"model.parts={parts}", "document.contrastive=1", "train.max_steps=1", "data.validation=[]")
    run = fit(recipe)
    live, written = run.loop.engine.model, saved(run)
    start = dict(assemble(run.loop.task.blueprint, torch.float32).named_parameters())
    moved = {part: [] for part in ("embeddings", *MODULES)}
    for name, parameter in live.cream.named_parameters():
        part = next((part for part, root in MODULES.items() if name.startswith(f"{root}.")), "embeddings")
        assert torch.equal(written[name], parameter)
        if not name.endswith("k_proj.bias"):  # softmax cancels its gradient
            moved[part].append(not torch.equal(parameter, start[name]))
    assert {part: set(flags) for part, flags in moved.items()} == {part: {part not in frozen + also} for part in moved}
    base = tf.AutoModelForCausalLM.from_pretrained(recipe["model"]["llm"])
    for name, parameter in live.llm.named_parameters():
        if "lora_" in name:
            assert (
                torch.equal(written["base_model.model." + name.replace(".default", "")], parameter) and parameter.any()
            )
        else:
            assert torch.equal(base.get_parameter(name.replace(".base_layer", "")), parameter)


def test_a_part_that_is_asked_to_train_and_never_runs_stops_the_run(setup):
    with pytest.raises(RunError, match="'vision' was asked to train"):
        make_loop(setup("cream", "document.inputs=ocr", "model.parts.vision=full"))


def test_a_kill_in_the_second_phase_resumes_exactly(setup, tmp_path):
    recipe = setup("contrast", "model.dropout=0.1", "train.checkpoint_every=2", "model.max_ocr_tokens=20")
    first = recipe["data"]["train"][0]
    recipe["data"]["train"] = [
        first | {"name": "reading"},
        first | {"name": "asking", "tasks": {"qa": 3, "question": 1}},
    ]
    recipe["train"]["phases"] = [
        {"sources": ["reading"], "max_steps": 3},
        {"sources": ["asking"], "max_steps": 4, "global_batch_size": 4, "lr": 2e-3, "schedule": "cosine"},
    ]
    whole, steps = fit(recipe), iter(range(99))

    def kill():
        if next(steps) == 5:  # a step after the last checkpoint, with no chance to save
            raise KeyboardInterrupt
        return 0

    with pytest.raises(KeyboardInterrupt):
        fit(recipe, f"output={tmp_path}", signal=kill)
    resumed = fit(recipe, f"output={tmp_path}")
    assert "Resuming from step 4." in said(resumed.events)
    assert resumed.curve() == whole.curve() and len(whole.curve()) == 7
    torch.testing.assert_close(saved(resumed), saved(whole), atol=0, rtol=0)


def test_a_run_is_scored_from_pixels_or_ocr_or_both_and_per_source(trained):
    run = trained("contrast")
    recipe = trained_recipe(run.folder)[0]
    losses = [scores_of(recipe, f"document.inputs={shown}")["loss"] for shown in ("both", "pixels", "ocr")]
    assert losses[0] == approx(run.result["after"]["loss"], abs=3e-5) and len(set(losses)) == 3
    second = json.dumps(recipe.to_dict()["data"]["validation"][0] | {"name": "Captions", "tasks": "caption"})
    scores = scores_of(recipe, f"data.validation.1={second}")
    assert scores["ned_0"] == approx(run.result["after"]["ned"])
    assert scores["ned"] == approx((6 * scores["ned_0"] + 3 * scores["ned_captions"]) / 9)


def words_read(ready, split, training, step=1):
    """For each sample of a split, as if in this step: its page's key, and then its count of words and its example."""
    plan = Plan.once(ready.sets[split], 64)
    samples = [drawn_sample(plan, draw, step) for draw in plan.draws(1)]
    return [
        (one.row["images"][-1], ready.task.visit(one, training, lambda page, example: (len(page.words), example)))
        for one in samples
    ]


def test_word_dropout_draws_a_share_for_each_page_and_step_and_spares_masks(setup):
    ready = ready_for(setup("cream", "document.word_dropout=[0, 0.5, 1]", "data.train.0.tasks=qa"))
    shares = set()
    for step in range(1, 6):
        pages = {(page, count, one.dropped) for page, (count, one) in words_read(ready, "train", True, step) if count}
        assert len(pages) == len({page for page, *_ in pages})
        assert all(len(dropped) in (0, round(count / 2), count) for _, count, dropped in pages)
        shares |= {round(2 * len(dropped) / count) for _, count, dropped in pages}
    assert shares == {0, 1, 2} and not any(one.dropped for _, (_, one) in words_read(ready, "validation", False))
    ready = ready_for(setup("cream", "document.word_dropout=[1]", "data.train.0.tasks=masked"))
    for _, (count, one) in words_read(ready, "train", True):
        assert one.hidden and one.dropped == set(range(count)) - set(one.hidden)


@pytest.mark.parametrize("name", ["frozen", "stock"])
def test_dropped_words_are_as_if_the_ocr_had_missed_them(setup, home, tmp_path, name):
    """So neither stored tokens nor cached features may stand in for such a page."""
    plain = setup(name, "data.train.0.tasks=qa", "eval.before=true", *["model.max_ocr_tokens=64"] * (name == "frozen"))
    pages = shutil.copytree(home / "pages", tmp_path / "pages")
    for file in pages.glob("*/meta/*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"words": [], "lines": []}))
    whole, dropped = fit(plain), fit(plain, "document.word_dropout=[1]", "document.dropped_words=1")
    blank = fit(plain, *(f"data.{split}.0.path={pages}" for split in ("train", "validation")))
    assert dropped.result["before"] == approx(blank.result["before"], rel=1e-5)
    assert dropped.result["before"]["loss"] != approx(whole.result["before"]["loss"], rel=1e-5)
    assert_same(dropped, blank)
    ready = ready_for(plain, "document.dropped_words=0.5")
    assert (halved := words_read(ready, "validation", False)) == words_read(ready, "validation", False, step=2)
    assert all(len(one.dropped) == round(count / 2) for _, (count, one) in halved)


def test_the_page_reaches_the_language_model_through_either_encoder(trained):
    recipe = trained_recipe(trained("llama").folder)[0]
    both, *alone = (scores_of(recipe, f"document.inputs={shown}")["loss"] for shown in ("both", "pixels", "ocr"))
    assert all(abs(loss - both) > 1e-4 for loss in alone)


def test_one_sources_score_can_choose_the_weights_and_a_checkpoint_repeats_it(setup):
    recipe = setup("frozen", "model.pretrained=false", "train.lr=3e-2", "eval.every=2")
    second = json.dumps(load_recipe(recipe).to_dict()["data"]["validation"][0] | {"name": "Own", "tasks": "caption"})
    with pytest.raises(UserError, match="did you mean 'ned_own'"):
        load_recipe(recipe, [f"data.validation.1={second}", "train.best_metric=ned_owl"])
    run = fit(recipe, f"data.validation.1={second}", "train.best_metric=ned_own")
    best = min(run.lines("validation")[1:], key=lambda line: line["validation"]["ned_own"])
    assert run.result["best_step"] == best["step"] and run.loop.task.metrics["anls_own"] == "max"
    again = scores_of(run.folder / "recipe.yaml", checkpoint=(str(run.folder), best["step"]))
    assert again == approx(best["validation"], abs=3e-5)


@pytest.mark.parametrize(("name", "merge"), [("cream", False), ("llama", False), ("llama", True)])
def test_an_export_scores_as_the_run_did(setup, trained, tmp_path, name, merge):
    run = trained(name)
    assert raytune_vlm.export(run.folder, tmp_path / "out", merge=merge) < 1e-4
    assert (tmp_path / "out/llm/model.safetensors").exists() == merge
    recipe = setup(name) | {"model": {"name": str(tmp_path / "out")}}
    assert scores_of(recipe) == approx(run.result["after"], abs=3e-5)


def test_a_language_model_can_join_a_trained_cream(setup, trained):
    earlier = trained("cream")
    run = fit(setup("llama", f"model.init_from={earlier.folder}", "train.max_steps=1", "model.max_text_tokens=120"))
    before, after = saved(earlier), saved(run)
    assert torch.equal(after["vision.patches.weight"], before["vision.patches.weight"])
    assert (len(before["decoder.positions.weight"]), len(after["decoder.positions.weight"])) == (96, 123)


def test_a_place_on_the_page_keeps_its_embedding_when_the_patch_budget_changes(trained):
    recipe = trained_recipe(trained("cream").folder)[0]
    coarse, fine = (
        assemble(load_recipe(recipe, [f"model.max_patches={n}"]).make_task().blueprint, torch.float32)
        for n in (12, 108)
    )
    for name in ("vision.cells.rows.weight", "aux.cells.columns.weight"):  # row 2 of 4 has its centre in row 5 of 12
        torch.testing.assert_close(fine.get_parameter(name)[[0, 2, 5, 11]], coarse.get_parameter(name)[[0, 1, 2, 4]])


def test_a_submission_without_ids_is_refused_before_anything_is_predicted(setup, monkeypatch):
    recipe = setup("cream", "data.validation.0.tasks=caption")
    ready = ready_for(recipe)
    monkeypatch.setattr(predict, "read_split", lambda *_: (ready.task, ready.splits))  # as it would on Ray
    with pytest.raises(UserError, match="each question's own id"):
        predict.predict(recipe, split="validation", submission="unwritten.json")
    with pytest.raises(UserError, match="answers every question"):
        predict.predict(recipe, ["eval.max_samples=2"], split="validation", submission="unwritten.json")


def test_one_question_reads_the_ocr_beside_its_image(trained, tmp_path):
    folder, image = trained("cream").folder, tmp_path / "scan.png"
    Image.new("RGB", (200, 100), "white").save(image)
    with pytest.raises(UserError, match=r"scan\.tsv, .* or an empty file"):
        raytune_vlm.predict(folder, prompt="what?", images=[image])
    (tmp_path / "scan.tsv").write_text(tiny_documents.TSV)
    (answer,) = raytune_vlm.predict(folder, prompt="what?", images=[image])
    assert answer["prompt"] == "what?" and isinstance(answer["prediction"], str)


@pytest.mark.parametrize("shown", ["both", "pixels"])
def test_a_stock_model_trains_as_the_chat_task_does_on_the_same_prompts(setup, home, tmp_path, shown):
    recipe = setup("stock", f"document.inputs={shown}")
    run, chat = fit(recipe), {key: value for key, value in recipe.items() if key not in ("task", "document", "model")}
    chat |= {"model": {"name": recipe["model"]["name"]}, "data": {"cache": recipe["data"]["cache"]}}
    for split, numbers in (("train", range(7)), ("validation", range(7, 10))):
        records = []
        for number in numbers:
            page = tiny_documents.page(number)
            lines = [" ".join(page["words"][at // 2]["text"] for at in line["ids"]) for line in page["lines"]]
            text = ("Text:\n" + "\n".join(lines) + "\n\n") * bool(lines) + "Objects: circle\n\n" * (number % 2)
            image = str(home / f"pages/{split}/image/{number:02d}.png")
            records += [
                {"image": image, "question": text * (shown == "both") + q, "answer": a} for q, a, _ in page["qa_pairs"]
            ]
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
        chat["data"][split] = [{"path": str(tmp_path / f"{split}.json"), "format": "qa"}]
    plain = fit(chat, "fast={features: false, shared_prefix: false, packing: false}")
    assert run.curve() == approx(plain.curve(), abs=3e-5) and run.loop.plan.sets[0].features
    assert [one["prediction"] for one in run.predictions()] == [one["prediction"] for one in plain.predictions()]


def test_a_stock_model_takes_every_task_and_painted_pages_bypass_its_cache(setup):
    cached, fresh = (fit(setup("stock", *MIXED, f"fast.features={on}")) for on in (True, False))
    assert_same(cached, fresh)
    steps = map(StepMaker(cached.loop.task, cached.loop.plan, 0, 1, 1, training=True), range(1, 5))
    assert {batch.encodes for step in steps for batch in step.batches} == {True, False}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("cream", "model.vision=null", "model.vision: name the image encoder"),
        ("cream", "model.decoder_layers=9", "has only 2 layers"),
        ("cream", "model.parts.decodr=frozen", "did you mean 'decoder'"),
        ("cream", "model.parts.decoder=lora", "LoRA goes on model.llm"),
        ("cream", "lora.rank=4", "lora applies to model.llm"),
        ("cream", "model.queries=4", "needs model.llm"),
        ("cream", "document.query_loss=1", "document.query_loss needs model.llm"),
        ("cream", "model.aux_layers=0 document.inputs=ocr", "no encoder for that"),
        ("cream", "model.processor.size=9", "for stock models"),
        ("cream", "model.vision_layers=0 model.patch_size=4", "needs an image encoder"),
        ("llama", "data.train.0.tasks=masked", "leave out model.llm"),
        ("gpt2", "model.max_text_tokens=2000", "1024 positions"),
        ("stock", "model.max_patches=9", "model.max_patches is for Cream"),
        ("stock", "document.contrastive=1", "document.contrastive is for Cream"),
        ("stock", "document.query_loss=1", "document.query_loss is for Cream"),
    ],
)
def test_settings_that_cannot_work_are_refused(setup, name, overrides, message):
    with pytest.raises(UserError, match=message):
        ready_for(setup(name), *overrides.split())


def test_long_texts_are_cut_or_rejected_and_special_spellings_stay_text(setup):
    writer = load_recipe(setup("cream")).make_task().writer
    text, _ = writer(Example("read", "Read.", ("red " * 200,)))
    assert len(text.prompt + text.answer) == 80 and writer.own.end not in text.answer
    with pytest.raises(RecordError, match=r"over model\.max_text_tokens, 80"):
        writer(Example("qa", "what?", ("red " * 200,)))
    assert writer.own.text(writer.own("a </s> <mask>")) == "a </s> <mask>"


def test_overflowing_ocr_keeps_first_tokens_in_order(setup):
    words = load_recipe(setup("cream")).make_task().writer.own
    page = Page(60, 80, [Item(f"w{n}x", corners(n * 6, -9, n * 6 + 5, 5)) for n in range(10)])
    whole = inputs.items(page, words, (4, 10), 99)
    assert whole.tokens[whole.firsts, 2:].tolist() == [[1, n + 1] for n in range(10)] and not whole.overflowed
    for limit in (8, 12, 20):
        thin = inputs.items(page, words, (4, 10), limit, hidden=[9], rng=np.random.RandomState(limit))
        assert len(thin.tokens) == limit and len(thin.firsts) == min(limit - 2, 10) - 1
        assert (np.diff(thin.tokens[1:-1, 3]) >= 0).all() and thin.tokens[-2, 0] == words.mask
    assert (inputs.items(page, words, (4, 10), 12).tokens[:-1] == whole.tokens[:11]).all()


def test_traced_layers_change_no_result(setup):
    recipe = setup("llama", FROZEN, "model.decoder_layers=1", "data.validation=[]", "train.max_steps=2")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance(force_backend="eager"):  # the traced graphs run as they are: C++ takes minutes
        compiled = fit(recipe, "fast.compile=true")
    assert compiled.curve() == approx(fit(recipe).curve(), rel=1e-5)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


@pytest.mark.parametrize("name", ["cream", "cream-llm", "vlm"])
def test_the_shipped_recipes_train_with_small_stand_ins(setup, trained, model, tmp_path, name):
    recipe = load_recipe(ROOT / f"pipelines/document-{name}.yaml").to_dict()
    if name == "vlm":
        write_receipts(tmp_path, "questions", 10)
        recipe["model"]["name"], source = model("smolvlm"), {"path": f"{tmp_path}/questions.json", "ocr": str(tmp_path)}
    else:
        tiny = setup("llama")["model"]
        parts = {"name": str(trained("cream").folder / "model"), "llm": tiny["llm"]}
        recipe["model"] |= (
            parts if name == "cream-llm" else {key: tiny[key] for key in ("name", "vision", "max_patches")}
        )
        source = {"path": str(tmp_path)}
        for split in ("train", "validation"):
            tiny_documents.write_pages(tmp_path / split, [0, 1], words=50)
    for split in ("train", "validation"):
        recipe["data"][split] = [one | source for one in recipe["data"][split]]
    phases = [f"train.phases.{at}.epochs=1" for at in range(len(recipe["train"]["phases"]))]
    short = ["train.epochs=1", *phases, "eval.max_new_tokens=2", f"data.cache={tmp_path}/cache"]
    run = fit(recipe | {"output": str(tmp_path / "run")}, *short)
    assert run.result["after"]["loss"] < run.result["before"]["loss"] and "anls" in run.result["after"]


def test_the_demos_answers_are_in_the_ocr_of_its_receipts(model, tmp_path):
    (tmp_path / "demo.yaml").write_text(DocumentTask.write_demo(tmp_path))
    ready = ready_for(tmp_path / "demo.yaml", f"model.name={model('smolvlm')}", f"data.cache={tmp_path}/cache")
    assert ready.counts() == {"train": 108, "validation": 36, "test": 0, "rejected": 0}
    for sample in first_samples(ready):
        words = {mark.hint.lower() for mark in ready.task.view(sample).figures[0].marks}
        answer = ready.task.reference(sample.row)["target"].lower().removeprefix("eur ")
        assert set("/".join(reversed(answer.split("-"))).split()) <= words
