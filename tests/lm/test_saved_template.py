"""What is added to a template is saved with it, and what a template would drop is rejected."""

import json

import pytest
import transformers as tf

import raytune_vlm
from raytune_vlm.data.shards import read_rows
from raytune_vlm.errors import RecordError, RunError
from raytune_vlm.lm.template import Template
from tests import published, tiny
from tests.harness import fit
from tests.lm.test_templates import PLAIN, SYSTEM, TOOLS, Case, result, said, user

pytestmark = pytest.mark.slow

LLAVA = (  # has no system role, puts images first, ends no answer, and prints the date
    "{{ strftime_now('%Y') }}{% for m in messages if m.role != 'system' %}{{ m.role }}:"
    "{{ '<image>\n' * m.content | selectattr('type', 'eq', 'image') | list | length }}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }} {% endfor %}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("kind", "template", "wanted"),
    [
        ("llama", published.source("smollm2"), "Brevity\n\nYou can call these tools:\n[{"),
        ("llava", LLAVA, "2025user:Brevity\n\nYou can call these tools:"),
    ],
    ids=["smollm2", "llava"],
)
def test_an_export_gives_the_trained_tokens(recipe_for, tmp_path, kind, template, wanted):
    recipe = recipe_for(kind) | {"chat": {"template": template}}
    messages = [one | {"content": one["content"] or None} for one in PLAIN["parallel"]]  # as OpenAI's clients send them
    record = {"messages": [SYSTEM, *messages], "tools": TOOLS}
    (tmp_path / "tools.json").write_text(json.dumps([record]))
    recipe["data"] |= {"train": [{"path": str(tmp_path / "tools.json"), "format": "messages"}], "validation": []}
    run = fit(recipe, "train.max_steps=1")
    raytune_vlm.export(run.folder, out := tmp_path / "out")
    processor = (tf.AutoProcessor if kind == "llava" else tf.AutoTokenizer).from_pretrained(out)
    text = processor.apply_chat_template(record["messages"], tools=TOOLS, tokenize=False)
    (row,) = read_rows(run.loop.splits["train"][0].shards[0].uri).to_pylist()
    assert getattr(processor, "tokenizer", processor)(text.rstrip())["input_ids"] == row["tokens"] and wanted in text
    assert not row["branches"] and text.count("<|endoftext|>") == 3 * (kind == "llava")
    assert Template(processor, None, kind == "llava").source == processor.chat_template  # nothing is added twice


def test_export_refuses_a_template_that_was_not_saved(recipe_for, tmp_path, monkeypatch):
    run, save = (
        fit(recipe_for("llama"), "train.max_steps=1", "data.validation=[]"),
        tf.TokenizersBackend.save_pretrained,
    )

    def lose_the_additions(self, folder):
        save(self, folder)
        with open(f"{folder}/chat_template.jinja", "w") as file:
            file.write(tiny.CHATML)

    monkeypatch.setattr(tf.TokenizersBackend, "save_pretrained", lose_the_additions)
    with pytest.raises(RunError, match="exported chat template"):
        raytune_vlm.export(run.folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_template_that_lacks_nothing_is_saved_as_it_is():
    assert Case("qwen2_5", None).tokeniser.template.source == published.source("qwen2_5")


@pytest.mark.parametrize(
    ("name", "turns", "reason"),
    [
        ("gptoss", [SYSTEM, user("Italy?")], "system message after the first turn"),
        ("gemma4", [result("Oslo", "Snow")], "result that follows no call"),
        ("gemma3", [user("Italy?"), user("Spain?")], "roles must alternate"),
    ],
)
def test_what_a_template_would_drop_is_rejected(name, turns, reason):
    with pytest.raises(RecordError, match=reason):
        Case(name, None).tokens([user("France?"), said("Paris"), *turns, said("Rome")])
