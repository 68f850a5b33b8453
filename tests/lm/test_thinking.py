"""Reasoning and special tokens, from the data to the scores."""

import json

import pytest
import transformers as tf

import raytune_vlm
from raytune_vlm.errors import RecordError
from raytune_vlm.jobs.run.answer import Answerer
from raytune_vlm.jobs.run.saved import trained_recipe
from raytune_vlm.lm.template import Template
from tests import tiny_documents
from tests.gui_data import read, shown, write_showui
from tests.harness import fit, ready_for
from tests.lm.test_templates import Case, said, user

pytestmark = pytest.mark.slow

BOX = "<|box_start|>(1,2),(3,4)<|box_end|>"
WRITTEN = "<think>\nSeine\n</think>\n\nParis"


def test_a_model_on_qwens_vocabulary_learns_to_think_and_to_write_boxes(recipe_for, tmp_path):
    recipe, question = recipe_for("published.qwen3"), user("Where?")
    for split, thought in (("train", "Left"), ("validation", "Other words")):
        (file := tmp_path / f"{split}.json").write_text(
            json.dumps([{"messages": [question, said(BOX, thought=thought)]}])
        )
        recipe["data"][split] = [{"path": str(file), "format": "messages"}]
    recipe |= {"chat": {"thinking": True, "special_tokens": ["<|box_start|>", "<|box_end|>"]}, "lora": {"rank": 0}}
    run = fit(recipe, "train={epochs: 30, lr: 2e-2, min_lr: 1e-2}", "eval={max_new_tokens: 24, every: 1000}")
    answer = f"<think>\nLeft\n</think>\n\n{BOX}"
    assert run.predictions()[0]["prediction"] == answer and run.result["after"]["exact_match"] == 1
    assert Answerer(trained_recipe(run.folder)[0])("Where?", [])["prediction"] == answer

    raytune_vlm.export(run.folder, out := tmp_path / "out")
    tokenizer = tf.AutoTokenizer.from_pretrained(out)
    inputs = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    ids = tf.AutoModelForCausalLM.from_pretrained(out).generate(**inputs, max_new_tokens=24)[0].tolist()
    assert tokenizer.decode(ids) == f"<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
    assert ids[-2] == 151649 and 151648 in ids  # the box tokens' places in Qwen's vocabulary
    assert Template(tokenizer, None).thinking and Template(tokenizer, None, thinking=False).dialect.switched_off


def test_without_the_setting_a_box_token_is_text():
    tokens = Case("qwen2_5", None).tokens([user("Where?"), said(BOX)])
    assert 151648 not in tokens.ids and tokens.target == BOX and "special_tokens" in tokens.notes[0]


def learned(case, answer):
    tokens = case.tokens([user("France?"), answer])
    return case.tokenizer.decode(tokens.ids[tokens.labelled]), len(tokens.notes)


@pytest.mark.parametrize(
    ("name", "thinking", "of_field", "of_text"),
    [
        ("qwen3", True, (WRITTEN, 0), (WRITTEN, 0)),
        ("qwen3", False, ("Paris", 1), ("Paris", 1)),
        ("qwen2_5", None, ("Paris", 1), (WRITTEN, 0)),
        ("qwen2_5", True, (WRITTEN, 0), (WRITTEN, 0)),
        ("qwen2_5", False, ("Paris", 1), ("Paris", 1)),
        ("qwen3_thinking_2507", None, (WRITTEN[8:], 0), (WRITTEN[8:], 0)),
        ("qwen3_thinking_2507", False, ("\n</think>\n\nParis", 1), ("\n</think>\n\nParis", 1)),
    ],
)
def test_reasoning_is_trained_or_counted(name, thinking, of_field, of_text):
    case = Case(name, thinking)
    for answer, (text, notes) in ((said("Paris", thought="Seine"), of_field), (said(WRITTEN), of_text)):
        assert learned(case, answer) == (f"{text}<|im_end|>", notes)


@pytest.mark.parametrize("answer", [said("Paris", thought="Seine"), said(WRITTEN), said("Seine</think>Paris")])
def test_reasoning_for_a_model_with_a_switch_needs_the_setting(answer):
    case = Case("qwen3", None)
    with pytest.raises(RecordError, match="set `thinking`"):
        learned(case, answer)
    assert learned(case, said("<think>\n\n</think>\n\nParis")) == ("Paris<|im_end|>", 0)
    with pytest.raises(RecordError, match="no answer"):
        learned(Case("qwen3", False), said("<think>Seine</think>"))
    assert not case.tokens([user("France?"), answer, user("Italy?")]).labelled.any()  # a prompt trains nothing


def test_a_thought_keeps_its_parts_weight_and_hides_no_other_part():
    case = Case("qwen3", True)
    thought, answer = ({"type": "text", "text": text} for text in ("<think>Paris?</think>", "Paris"))
    assert learned(case, said([thought | {"weight": 0}, answer]))[0] == "\n\nParis<|im_end|>"
    unlearned = said([answer | {"weight": 0}, {"type": "text", "text": " it is"}], thought="Paris?")
    assert learned(case, unlearned)[0] == "<think>\nParis?\n</think> it is<|im_end|>"


def test_a_thought_that_runs_out_of_tokens_is_no_answer(recipe_for):
    case, task = Case("qwen3_5_think", True), ready_for(recipe_for("llama")).task
    cut, ended = (case.tokeniser.text(case.ids("Paris"), cut_off) for cut_off in (True, False))
    scores = [task.score([{"prediction": text, "target": WRITTEN}])["exact_match"] for text in (cut, ended)]
    assert scores == [0, 1]


def test_gui_and_document_scores_look_at_what_follows_the_thought(model, home, tmp_path):
    gui = read(model("qwen2vl"), write_showui(tmp_path, "train", 2))
    lines = [one | {"prediction": f"<think>1 or 2?</think>\n{one['target']}"} for one in shown(gui)]
    assert gui.task.score(lines)["click_accuracy"] == 1
    assert gui.task.sort_key(lines[0]) == gui.task.sort_key(lines[0] | {"prediction": lines[0]["target"]})
    task = raytune_vlm.load_recipe(tiny_documents.recipe(home, stock=model("smolvlm"))).make_task()
    line = {"prediction": WRITTEN, "target": "Paris", "place": (0, 0, 0), "question_id": "7"}
    assert task.score([line])["anls"] == 1 and task.submission([line]) == [{"questionId": 7, "answer": "Paris"}]
