"""The Predictor against transformers, against evaluation, and against itself in other company."""

import functools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import raytune_vlm
from raytune_vlm import UserError, load_predictor
from raytune_vlm.data.plan import Plan
from raytune_vlm.inference import Prompt, SamplingParams
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.evaluation import Scorer
from tests import graphs, tiny_documents
from tests.harness import fit, join_group, ready_for, scores_of
from tests.oracle import Oracle

KINDS = [
    "smolvlm",
    *(
        pytest.param(kind, marks=pytest.mark.slow)
        for kind in ("gpt2", "tiny_decoders.qwen35", "cream", "cream with llm")
    ),
]
DRAWN = SamplingParams(temperature=1.0, top_p=0.9, n=3, seed=7, max_new_tokens=6)
SCHEMA = {
    "properties": {"red": {"type": "boolean"}},
    "type": "object",
    "required": ["red"],
    "additionalProperties": False,
}
VALID = {'{"red": true}', '{"red": false}'}


def questions(recipe):
    """The validation records, without their last answers."""
    file = Path(recipe["data"]["validation"][0]["path"])
    records = map(json.loads, file.read_text().splitlines())
    return [
        one | {"messages": one["messages"][:-1], "images": [str(file.parent / name) for name in one["images"]]}
        for one in records
    ]


@pytest.fixture(scope="module")
def opened(recipe_for, home, model):
    """A predictor, and inputs of which some share an image."""

    @functools.cache
    def open_one(kind):
        if not kind.startswith("cream"):
            return load_predictor(recipe_for(kind)), questions(recipe_for(kind))
        recipe = tiny_documents.recipe(home, model("llama") if "llm" in kind else None)
        pages = sorted(Path(home, "pages/validation/image").glob("*.png"))
        asked = [Prompt(text, [page]) for at, page in enumerate(pages) for text in ("what", "top", "which is")[at:]]
        return load_predictor(recipe, ["document.inputs=pixels"]), asked

    return open_one


def completions(predictor, inputs, sampling, **options):
    return [list(one.completions) for one in predictor.predict(inputs, sampling, **options)]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_greedy_answers_are_those_of_transformers(opened, recipe_for, kind):
    (predictor, inputs), oracle = opened(kind), Oracle(recipe_for(kind))
    found = predictor.predict(inputs, SamplingParams(max_new_tokens=6, n=2))
    assert [one.value for one in found] == [oracle.answer(one["id"], 6) for one in inputs]
    for one, record in zip(found, inputs, strict=True):
        first, second = one.completions
        assert first == second and one.line["id"] == record["id"]
        assert first.prompt_tokens == oracle.inputs(record["id"], -1, prompt=True)["input_ids"].shape[1]


@pytest.mark.parametrize("kind", KINDS)
def test_company_and_order_change_no_draw(opened, kind):
    predictor, inputs = opened(kind)
    mixed = [replace(DRAWN, n=1 + at % 3, temperature=at % 4 / 2, max_new_tokens=2 + at) for at in range(len(inputs))]
    together = completions(predictor, inputs, mixed)
    assert together == [completions(predictor, [one], own)[0] for one, own in zip(inputs, mixed, strict=True)]
    assert together[::-1] == completions(predictor, inputs[::-1], mixed[::-1])
    assert len(set(together[2])) == 3
    assert completions(predictor, inputs[2:3], replace(mixed[2], n=1)) == [together[2][:1]]
    assert completions(predictor, inputs[2:3], replace(mixed[2], seed=8)) != [together[2]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_ends_an_answer_and_is_never_streamed(opened, kind):
    predictor, inputs = opened(kind)
    sampling, streamed = replace(DRAWN, max_new_tokens=10), {}
    whole = completions(predictor, inputs, sampling)
    stop = next(found[1] for own in whole for one in own if (found := re.search(r".([!-~]{2})", one.text)))

    def on_token(at, delta):
        streamed.setdefault((at, delta.sample), []).append(delta)

    for at, own in enumerate(completions(predictor, inputs, replace(sampling, stop=stop), on_token=on_token)):
        for sample, (one, uncut) in enumerate(zip(own, whole[at], strict=True)):
            assert one.text == uncut.text.partition(stop)[0].strip()
            assert one.finish_reason == ("stop" if stop in uncut.text else uncut.finish_reason)
            deltas = streamed[at, sample]
            assert "".join(delta.text for delta in deltas) == one.text
            assert tuple(delta.token_id for delta in deltas) == one.token_ids == uncut.token_ids[: len(deltas)]
            assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [one.finish_reason]


def test_an_image_is_prefilled_once_and_finished_answers_leave_the_batch(opened):
    predictor, inputs = opened("smolvlm")
    net, sizes, tiles = predictor.model.net, [], []
    asked = [Prompt(text, inputs[0]["images"]) for text in ("what", "which", "what")]
    with (
        net.model.text_model.norm.register_forward_hook(lambda _, __, out: sizes.append(out.shape[1])),
        net.model.connector.register_forward_hook(lambda _, __, out: tiles.append(len(out))),
    ):
        found = completions(predictor, asked, [replace(DRAWN, max_new_tokens=most) for most in (1, 2, 4)])
        predictor.predict(asked[:1], SamplingParams(max_new_tokens=1))
    assert [[one.completion_tokens for one in own] for own in found] == [[1] * 3, [2] * 3, [4] * 3]
    assert sizes[1:-1] == [6, 3, 3] and sizes[0] < 1.5 * sizes[-1] and tiles == [tiles[0]] * 2


def test_a_split_gets_the_same_draws_and_says_what_was_cut_off(opened, recipe_for):
    (predictor, inputs), ready = opened("smolvlm"), ready_for(recipe_for())
    step = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training=False)(1)
    sampling = replace(DRAWN, stop="b")
    lines = Scorer(ready.task, torch.device("cpu"), "fp32", True, 4, sampling=sampling)(step).in_order()
    for line, own in zip(lines, completions(predictor, inputs, sampling), strict=True):
        assert [one["prediction"] for one in line["samples"]] == [one.text for one in own]
        assert line.get("cut_off", "absent") == (own[0].finish_reason == "length" or "absent")
    assert len({"cut_off" in line for line in lines}) == 2


def test_what_cannot_be_used_is_named_before_the_model_loads(recipe_for):
    predictor, good = load_predictor(recipe_for()), questions(recipe_for())[0]
    for bad, message in [
        (Prompt("what", ["absent.png"]), "input 2 of 2 cannot be used: .*no such file"),
        (good | {"context": "Paris is in France."}, "`context` is not read"),
        (good | {"images": [b"bytes"]}, "only JSON values"),
    ]:
        with pytest.raises(UserError, match=message):
            predictor.predict([good, bad])
    assert predictor.predict([]) == [] and "model" not in vars(predictor)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_an_export_answers_as_its_run_did(recipe, tmp_path, merge):
    for split in ("train", "validation"):
        recipe["data"][split][0]["system"] = "red is the colour"
    run = fit(recipe, "train.max_steps=2", "eval.before=false")
    raytune_vlm.export(run.folder, out := tmp_path / "out", merge=merge)
    expected = [one["prediction"] for one in run.predictions()]
    for folder in (run.folder, out):
        assert [one.value for one in load_predictor(folder).predict(questions(recipe))] == expected
    saved = out / "raytune_vlm.json"
    assert "train.jsonl" not in saved.read_text() and str(run.folder) not in saved.read_text()
    saved.unlink()
    with pytest.raises(UserError, match="export its run again"):
        load_predictor(out)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_keeps_to_a_schema(opened, kind):
    predictor, inputs = opened(kind)
    found = completions(predictor, inputs[:2], replace(DRAWN, json_schema=SCHEMA, max_new_tokens=30))
    assert {one.text for own in found for one in own} <= VALID


@pytest.mark.slow
def test_evaluation_and_the_predictor_keep_to_the_recipes_schema(recipe_for, tmp_path):
    (file := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "what", "response": {"red": True}}))
    recipe, source = recipe_for("llama"), [{"path": str(file), "format": "pairs"}]
    recipe |= {"data": recipe["data"] | {"train": source, "validation": source}, "chat": {"json_schema": SCHEMA}}
    recipe["eval"]["max_new_tokens"] = 30
    assert scores_of(recipe)["json_valid"] == 1 and load_predictor(recipe).predict([Prompt("top")])[0].value in VALID
    with pytest.raises(UserError, match="uniqueItems"):
        ready_for(recipe | {"chat": {"json_schema": {"type": "array", "uniqueItems": True}}})


@pytest.mark.slow
def test_exports_of_the_other_tasks_open(home, model, tmp_path):
    join_group(home)
    run = fit(tiny_documents.recipe(home, model("llama")), "train.max_steps=1", "document.inputs=pixels")
    raytune_vlm.export(run.folder, tmp_path / "cream")
    asked = [Prompt("what", [home / "pages/validation/image/07.png"])]
    assert completions(load_predictor(tmp_path / "cream"), asked, DRAWN) == completions(
        load_predictor(run.folder), asked, DRAWN
    )
    assert str(home) not in (tmp_path / "cream/raytune_vlm.json").read_text()

    recipe = graphs.coloured_recipe(tmp_path)
    run = fit(recipe, "train.max_steps=1", "eval.before=false")
    raytune_vlm.export(run.folder, tmp_path / "graph")
    records = {(one := json.loads(line))["id"]: one for line in (tmp_path / "graphs.jsonl").read_text().splitlines()}
    predictor = load_predictor(tmp_path / "graph")
    found = predictor.predict([records[one["id"]] for one in run.predictions()])
    assert [one.value for one in found] == pytest.approx([one["prediction"] for one in run.predictions()], abs=1e-5)
    with pytest.raises(UserError, match="writes no text"):
        predictor.predict([*records.values()][:1], DRAWN)
