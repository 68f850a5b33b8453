"""Every element of a conversation is scored."""

import pytest
from pytest import approx

from raytune_vlm import load_predictor
from raytune_vlm.reporting.examples import Scored, choose_examples
from tests.gui_data import SHORT, write_showui
from tests.harness import fit, ready_for

pytestmark = pytest.mark.slow


def test_conversations_score_as_their_elements_do_alone(recipe_for, tmp_path):
    recipe = recipe_for("qwen2vl") | {"task": "gui", "gui": {"prompts": SHORT}}
    recipe["data"] |= {name: [write_showui(tmp_path, name, 4)] for name in ("train", "validation")}
    talks = ["train.epochs=1", "data.validation.0.turns=2"]
    alone, together = fit(recipe, "train.epochs=1"), fit(recipe, *talks)
    ready, lines = ready_for(recipe, *talks), together.predictions()
    assert ready.counts()["validation"] == 4 < len(lines)
    assert [{key: one[key] for key in one if key != "turn"} for one in lines] == alone.predictions()
    assert together.result["after"] == approx(alone.result["after"], abs=2e-5)
    chosen = choose_examples(str(together.folder / "predictions.jsonl"), Scored(ready.task, ready.sets["validation"]))
    examples = [one for some in chosen.values() for one in some]
    assert any(one.line.get("turn", 1) > 1 for one in examples)
    for one in examples:
        assert one.view.figures[0].marks[0].at == one.line["box"]
    record = {"img_url": str(tmp_path / "images/train-0.png"), "element": [{"instruction": word} for word in "abc"]}
    predictions = load_predictor(recipe, ["data.train.0.turns=2"]).predict([record])
    assert [one.line["query"] for one in predictions] == ["a", "b", "c"]
