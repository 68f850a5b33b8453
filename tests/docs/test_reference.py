"""The generated reference and schema agree with the types."""

import json
import runpy
from typing import get_args

import jsonschema
import pytest
import yaml

from raytune_vlm import UserError, load_recipe
from raytune_vlm.recipe import recipe_type
from raytune_vlm.settings import Settings, parse_yaml
from raytune_vlm.tasks.registry import TASKS
from raytune_vlm.training.settings import Phase
from tests.harness import ROOT

BASE = "model: {name: org/model}\ndata: {train: [{path: a.json, format: qa}]}\n"
DOCUMENT = "task: document\nmodel: {name: org/model}\ndata: {train: [{path: a, format: cream, %s}]}"


@pytest.fixture(scope="module")
def schema():
    loaded = json.loads((ROOT / "docs/recipe.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(loaded)
    return jsonschema.Draft7Validator(loaded)


def test_what_is_generated_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    files = runpy.run_path(str(ROOT / "docs/generate.py"))["FILES"]
    assert len(files) == 4
    for name, write in files.items():
        assert write() == (ROOT / "docs" / name).read_text(), f"{name}: run python docs/generate.py"


def settings_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for inner in get_args(annotation):
        yield from settings_in(inner)


@pytest.mark.parametrize("task", TASKS)
def test_the_reference_describes_every_key(task):
    rows, waiting = (ROOT / "docs/reference/recipe.md").read_text().splitlines(), [recipe_type(task)]
    while waiting:
        for name, field in (kind := waiting.pop()).model_fields.items():
            waiting += (inner := list(settings_in(field.annotation)))
            if not inner and kind is not Phase:
                meaning = " ".join(field.description.split())
                assert any(row.startswith(f"| `{name}` |") and meaning in row for row in rows), (kind, name)


@pytest.mark.parametrize("path", sorted((ROOT / "pipelines").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_schema_takes_each_shipped_recipe_and_its_saved_form(schema, path):
    for tree in (yaml.safe_load(path.read_text()), parse_yaml(path.read_text(), ""), load_recipe(path).to_dict()):
        schema.validate(tree)


@pytest.mark.parametrize(
    "text",
    [
        BASE + "train: {lr: 5e-4, max_steps: 10_000, replacement: 'yes', betas: [0.9, 0.95]}",
        BASE + "lora:\neval:\nchat:\ntrain:\n  phases:",
        BASE + "scale: {deepspeed: ds.json, workers: [1, 4]}",
        BASE + "scale: {deepspeed: {zero_optimization: {stage: 2}}}",
        "model: {name: a/b}\ndata: {validation_share: 0.1}\ntune: {space: {lora: {rank: {choice: [4, 8]}}}}",
        "task: graph\nmodel:\ndata:\ngraph: {labels: y, node_floats: [a, b]}",
        DOCUMENT % "tasks: qa",
        DOCUMENT % "tasks: [qa, read], masked: {words: [1, 3]}",
        BASE + "task: tests.pausing:PausingChat\nchat: {pauses: here}",
    ],
)
def test_the_schema_takes_what_a_recipe_may_say(schema, tmp_path, text):
    (tmp_path / "ds.json").write_text("{}")
    (tmp_path / "r.yaml").write_text(text)
    load_recipe(tmp_path / "r.yaml")
    schema.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        BASE + "trian: {lr: 0.1}",
        BASE + "train: {epoch: 2}",
        BASE + "train: {lr: fast}",
        BASE + "train: {lr: 0}",
        BASE + "train: {betas: [0.9, high]}",
        BASE + "scale: {zero: 4}",
        BASE + "task: chta",
        BASE + "gui: {crop: [1, 1]}",
        BASE + "task: gui\ngui: {history: {step: 2}}",
        BASE + "tune: {space: {train.lr: {log_uniform: [0.1, 1]}}}",
        BASE.replace("format", "fromat"),
        BASE.replace("{name: org/model}", ""),
        DOCUMENT % "tasks: [vqa]",
    ],
)
def test_the_schema_refuses_what_a_recipe_may_not(schema, text):
    with pytest.raises(UserError):
        load_recipe(yaml.safe_load(text))
    assert not schema.is_valid(yaml.safe_load(text))
