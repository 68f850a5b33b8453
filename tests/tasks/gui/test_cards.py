"""Prompts that come from a model card."""

import shutil

import pytest

from raytune_vlm import UserError, export, load_predictor
from tests.gui_data import read, screenshot, shown, write_showui
from tests.harness import fit, ready_for, write_recipe

CODE = '''\
import os
_SYSTEM = "Point at it. "
_NAV_SYSTEM = """Drive the {_APP}:
{_ACTION_SPACE}
"""
_NAV_FORMAT = "Say {'action': A}.\\n"
action_map = {"web": "1. `CLICK` things."}
os.mkdir("ran")
'''
CARD = f"# A model\n```sh\npip install it --now\n```\n- Then:\n```python\n{CODE}```\n"


@pytest.fixture
def sources(tmp_path):
    screenshot(tmp_path / "a.png")
    (tmp_path / "steps.csv").write_text("image,task,action,x,y\na.png,go {_APP},click,0.5,0.5\n")
    (tmp_path / "clicks.csv").write_text("image,instruction,box\na.png,Save,0.1 0.1 0.3 0.3\n")
    clicks = {"path": str(tmp_path / "clicks.csv"), "format": "table", "box": "xyxy", "units": "relative"}
    return clicks, {"path": str(tmp_path / "steps.csv"), "format": "steps"}


@pytest.mark.parametrize(("name", "text"), [("README.md", CARD), ("a.md", CARD.replace("\n", "\r\n")), ("a.py", CODE)])
def test_a_card_words_the_prompts_and_is_not_run(model, sources, tmp_path, monkeypatch, name, text):
    folder = shutil.copytree(model("qwen2vl"), tmp_path / "model")
    (folder / name).write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)

    def prompt(source, *more):
        given = "model" if name == "README.md" else folder / name
        return shown(read(str(folder), source, f"gui.prompts_from={given}", *more))[0]["text"]

    assert "user\nPoint at it. ▣Save<" in prompt(sources[0])
    assert "Point at it" not in prompt(sources[0], "gui.tasks={text2bbox: 1}")
    assert "user\nDrive the web:\n1. `CLICK` things.\nSay {'action': A}.\nTask: go {_APP}▣<" in prompt(sources[1])
    assert "the miniwob:\n\n1. `CLICK`: click at" in prompt(sources[1] | {"action_space": "miniwob"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (None, "", "there is no file"),
        ("# Only prose", "", "no valid Python that sets"),
        ("_SYSTEM = open('a').read()", "", "`_SYSTEM` must be a plain string"),
        ("action_map = {'web': 'x'}", "", "no `_NAV_SYSTEM`"),
        ("#" * (2**20 + 1), "", "over 1 MiB"),
        (CODE, "gui.coordinates=pixels", "from 0 to 1"),
    ],
    ids=range(6),
)
def test_an_unusable_card_is_refused(model, sources, tmp_path, text, override, message):
    if text:
        (tmp_path / "card.md").write_text(text)
    with pytest.raises(UserError, match=message):
        read(model("qwen2vl"), sources[0], f"gui.prompts_from={tmp_path}/card.md", *filter(None, [override]))


@pytest.mark.slow
def test_a_card_counts_by_its_content_and_travels_with_the_weights(recipe_for, tmp_path):
    (card := tmp_path / "card.md").write_text(CARD)
    recipe = recipe_for("qwen2vl") | {"task": "gui", "gui": {"prompts_from": str(card)}}
    recipe["data"] |= {"train": [write_showui(tmp_path, "train", 1)], "validation": []}
    run = fit(recipe, "train.epochs=1")
    card.write_text(CARD.replace("Point at", "Find"))
    with pytest.raises(UserError, match="holds a different run"):
        ready_for(
            write_recipe(recipe, tmp_path / "r.yaml"), "train.epochs=1", f"output={run.folder}"
        ).require_same_run()
    card.unlink()
    export(run.folder, tmp_path / "out")

    def wording(*arguments):
        return load_predictor(*arguments).task.options.prompts.grounding("text2point", 0, "relative")

    assert wording(run.folder) == wording(tmp_path / "out") == "Point at it. "
    assert wording(run.folder, ["gui.prompts_from=recipe"]).startswith("Find the element")
