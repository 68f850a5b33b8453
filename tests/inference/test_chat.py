"""The verb `chat`, and the sampling flags of `predict`."""

import io
import json

import pytest
from typer.testing import CliRunner

import raytune_vlm
from raytune_vlm import UserError, load_predictor
from raytune_vlm.cli import app
from raytune_vlm.inference import Prompt, SamplingParams
from raytune_vlm.lm import generate
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.template import Template
from raytune_vlm.tasks.chat.replies import as_message
from tests import published, tiny
from tests.harness import write_recipe
from tests.oracle import Oracle

TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}}


def call(number, at):
    return {"type": "function", "id": f"call{number:05d}", "function": {"name": "look", "arguments": {"at": at}}}


def talk(monkeypatch, recipe, *lines, **options):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    return raytune_vlm.chat(recipe, **options)


def test_each_answer_follows_the_conversation_so_far(recipe, monkeypatch, capsys):
    oracle = Oracle(recipe)
    images = [str(oracle.folder / f"validation-{number}.png") for number in (0, 1)]
    lines = "what", f"/image {images[1]}", "which colour", "/quit", "never read"
    messages = talk(monkeypatch, recipe, *lines, system="be red", images=images[:1])
    assert [one["role"] for one in messages] == ["system", "user", "assistant", "user", "assistant"]
    for turns in (3, 5):
        oracle.records["chat"] = {"messages": messages[:turns], "images": images[: turns // 2]}
        assert messages[turns - 1]["content"] == oracle.answer("chat", 4)
    assert capsys.readouterr().out.count("cut off at the token limit") == 2
    assert len(talk(monkeypatch, recipe, "what", "/clear", "top")) == 2


def test_a_conversation_goes_on_after_json_that_was_cut_off(recipe_for, monkeypatch):
    recipe = recipe_for("llama") | {"chat": {"json_schema": {"const": {"colour": "red, green and blue"}}}}
    answers = [one["content"] for one in talk(monkeypatch, recipe, "what", "top")[1::2]]
    assert [text[:2] for text in answers] == ['{"'] * 2 and "}" not in answers[0]


@pytest.mark.parametrize(
    ("line", "message"), [("/image absent.png", "no such file"), ("/tool 7", "no call that is waiting")]
)
def test_a_script_stops_at_a_line_that_cannot_be_used(recipe, monkeypatch, line, message):
    with pytest.raises(UserError, match=message):
        talk(monkeypatch, recipe, line, "what")


def test_the_model_answers_once_each_of_its_calls_has_a_result(recipe_for, monkeypatch, tmp_path, capsys):
    recipe = recipe_for("llama") | {"chat": {"template": published.source("qwen2_5")}}
    tokeniser, calls = load_predictor(recipe).task.tokeniser, [call(0, "sky"), call(1, "sea")]
    asking = Conversation([Turn("user", [Text("what")]), Turn("assistant", [Text("Wait.")], calls)])
    text = tokeniser.template.render(asking).target
    script, choose = iter(tokeniser.tokenizer.encode(f"{text}<|im_end|>blue<|im_end|>")), generate.choose

    def scripted(logits, drafts):
        logits[0, next(script)] = 1e9
        return choose(logits, drafts)

    monkeypatch.setattr(generate, "choose", scripted)
    (tools := tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    options = {"tools": str(tools), "sampling": SamplingParams(max_new_tokens=300)}
    assert talk(monkeypatch, recipe, "what", "/tool blue", "/tool green", **options)[1:] == [
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call00000", "content": "blue"},
        {"role": "tool", "tool_call_id": "call00001", "content": "green"},
        {"role": "assistant", "content": "blue"},
    ]
    assert capsys.readouterr().out == f"{text}\nblue\n"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "glm4moe", "smollm2"])
def test_a_call_is_read_back_as_the_template_wrote_it(name):
    template = Template(tiny.tokenizer("<|eot_id|>", chat_template=published.source(name)), None)
    text = template.render(Conversation([Turn("user", [Text("?")]), Turn("assistant", [], [call(3, "sky")])])).target
    expected = {"role": "assistant", "content": "", "tool_calls": [call(3, "sky")], "reasoning_content": "Up."}
    assert as_message(f"<think>Up.</think>{text}", template, 3) == expected
    assert "tool_calls" not in as_message(text[: text.index("sky")], template, 0)


def test_predict_takes_sampling_flags(recipe_for, tmp_path):
    recipe = recipe_for("llama")
    flags = "--temperature 1.5 --top-p 0.8 -n 3 --seed 4 --stop e --max-new-tokens 9"
    result = CliRunner().invoke(
        app, ["predict", write_recipe(recipe, tmp_path / "r.yaml"), "--prompt", "what", *flags.split()]
    )
    (expected,) = load_predictor(recipe).predict([Prompt("what")], SamplingParams(1.5, 0.8, 3, 4, "e", 9))
    assert json.loads(result.stdout) == expected.line and len(set(expected.completions)) == 3
