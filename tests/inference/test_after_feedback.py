"""A run on pairs or labels answers plain questions, and records of its own kind that lack their feedback."""

import json

import pytest

import raytune_vlm
from raytune_vlm.inference import Prompt
from tests import tiny
from tests.harness import reported
from tests.inference.served import asking, serving

TABLE = {"format": "table", "box": "xyxy", "units": "pixels"}
BOX = {"box": [2, 2, 20, 20]}
LABELS = [{"label": True}, {"label": False}]
CASES = {  # the source, its field for the question, and what two records add to that
    "chat dpo": ({"format": "preference"}, "prompt", [{"chosen": "red", "rejected": one} for one in ("blue", "top")]),
    "chat kto": ({"format": "kto"}, "prompt", [{"completion": "red", **one} for one in LABELS]),
    "gui dpo": (TABLE | {"feedback": "pairs"}, "instruction", [BOX | {"rejected_point": [40, y]} for y in (9, 40)]),
    "gui kto": (TABLE | {"feedback": "labels"}, "instruction", [BOX | one for one in LABELS]),
    "document kto": ({"format": "docvqa", "feedback": "labels"}, "question", [{"answer": "red", **x} for x in LABELS]),
}


@pytest.mark.usefixtures("recipe_for")
@pytest.mark.parametrize("case", CASES)
def test_a_run_on_feedback_reports_answers_and_exports(model, home, tmp_path, case):
    (task, objective), (source, field, answers) = case.split(), CASES[case]
    tiny.picture(image := tmp_path / "a.png", 1, (56, 56))
    asked = {field: "what is", "image": str(image)}
    (tmp_path / "d.json").write_text(json.dumps([asked | one for one in answers]))
    sources = [{"path": str(tmp_path / "d.json"), **source}]
    recipe = {
        "task": task,
        "objective": objective,
        "model": {"name": model("qwen2vl")},
        "data": {"train": sources, "validation": sources, "cache": str(tmp_path / "cache")},
        "train": {"max_steps": 1, "global_batch_size": 2},
        "eval": {"max_new_tokens": 3, "before": False},
        "output": str(tmp_path / "run"),
    }
    reported(recipe, *["document.inputs=pixels"] * (task == "document"))
    scored = [json.loads(line) for line in (tmp_path / "run/predictions.jsonl").read_text().splitlines()]
    assert [one["target"] is None for one in scored] == [False, objective == "kto"]
    assert ('<h4 class="rejected">' in (tmp_path / "run/report.html").read_text()) == (objective == "dpo")
    inputs = [Prompt("what is", [image]), asked, asked | answers[1]]
    found = (predictor := raytune_vlm.load_predictor(tmp_path / "run")).predict(inputs)
    assert [one.line["prediction"] for one in found] == [scored[0]["prediction"]] * 3
    with serving({"run": predictor}) as client:
        reply = client.chat.completions.create(model="run", messages=asking("what is", image), max_tokens=3)
    assert reply.choices[0].message.content == scored[0]["prediction"]
    raytune_vlm.export(tmp_path / "run", tmp_path / "out", merge=True)
    assert (tmp_path / "out/config.json").exists()
