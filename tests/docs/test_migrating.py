"""The pages for users of other trainers name only keys that exist, and every option of the five source systems."""

import importlib
import json
import re
from typing import get_args, get_origin

import jsonschema
import pytest

from raytune_vlm.foreign_keys import OUR_KEYS
from raytune_vlm.models.families.generic import GENERIC
from raytune_vlm.recipe import load_recipe, recipe_type
from raytune_vlm.settings import Settings, assign, flatten, parse_yaml
from raytune_vlm.tasks.document.blueprint import MODULES
from raytune_vlm.tasks.registry import find_task
from tests.harness import ROOT

SYSTEMS = {  # each one's task, and the file that lists its options
    "Phi3V-Finetuning": ("chat", "visual-chat"),
    "OpenReviewer": ("chat", "text-chat"),
    "ShowUI": ("gui", "gui-agent"),
    "Cream": ("document", "document"),
    "GraphGPT": ("graph", "graph"),
}
OPENING, *_PARTS = (ROOT / "docs/reference/migrating.md").read_text().split("\n## ")
SECTIONS = dict(part.split("\n", 1) for part in _PARTS)
DEFAULTS = re.compile(r"```yaml\n(.*?)```", re.DOTALL)


def options_in(text):
    """What stands in backticks in the first column of a table, below its header."""
    rows = [line.split("|") for line in text.splitlines() if line.startswith("|")][2:]
    return [name for cells in rows for name in re.findall("`(.+?)`", cells[1])]


def has_key(kind, parts):
    if not parts:
        return True
    if isinstance(kind, type) and issubclass(kind, Settings):
        return parts[0] in kind.model_fields and has_key(kind.model_fields[parts[0]].annotation, parts[1:])
    if get_origin(kind) is list:
        return parts[0].isdigit() and has_key(get_args(kind)[0], parts[1:])
    return get_origin(kind) is not dict and any(has_key(inner, parts) for inner in get_args(kind))


def bare_recipe(task):
    source = {"path": "/a", "format": "a"}
    return {"task": task, "model": {"name": "a"}, "data": {"train": [source], "validation": [dict(source)]}}


@pytest.mark.parametrize("system", SYSTEMS)
def test_each_key_exists_and_takes_its_value(system):
    """Whatever stands in backticks is a key or a verb, except the old options in a table's first column."""
    task = SYSTEMS[system][0]
    schema = jsonschema.Draft7Validator(json.loads((ROOT / "docs/recipe.schema.json").read_text()))
    text = re.sub(r"(?m)^\|.*?\|", "", OPENING + DEFAULTS.sub("", SECTIONS[system]))
    keys = [name.partition(": ") for name in re.findall("`([^`]+)`", text) if name not in ("evaluate", "predict")]
    assert len(keys) > 25
    for key, _, value in keys:
        assert has_key(recipe_type(task), key.split(".")), key
        if not value:
            continue
        assign(tree := bare_recipe(task), key, parsed := parse_yaml(value, key))
        schema.validate(tree)
        if key.endswith(".format"):
            assert value in importlib.import_module(f"raytune_vlm.tasks.{task}.formats").FORMATS
        if key == "train.best_metric":
            assert value in find_task(task).metrics
        if key == "model.parts":
            assert parsed.keys() <= {"embeddings", *(MODULES if task == "document" else GENERIC.towers)}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_old_defaults_load_and_differ_from_ours(system):
    tree = bare_recipe(SYSTEMS[system][0])
    ours = dict(flatten(load_recipe(tree).to_dict()))
    theirs = dict(flatten(parse_yaml(DEFAULTS.search(SECTIONS[system])[1], system)))
    for key, value in theirs.items():
        assign(tree, key, value)
    assert {key: value for key, value in flatten(load_recipe(tree).to_dict()) if value != ours.get(key)} == theirs


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_option_is_named(shared, system):
    text = (shared / "specs" / f"{SYSTEMS[system][1]}.md").read_text()
    options = options_in(re.search(r"\n## (?:Options|Parameters)\n(.*?)\n## ", text, re.DOTALL)[1])
    named = options_in(SECTIONS[system])
    assert len(options) > 15
    for option in set(options) - {"val"}:  # `val` there is a heading, and a name that ends in a dot a prefix
        assert any(name == option or name.endswith(f".{option}") for name in named) or option.endswith("."), option


def test_the_keys_for_trls_users_exist_and_are_those_that_the_errors_name():
    text = (ROOT / "docs/from-trl.md").read_text().split("\n## ")[2]
    rows = [
        [re.findall(r"`([\w.]+)", cell) for cell in row.split("|")[1:3]] for row in re.findall(r"(?m)^\| `.*", text)
    ]
    assert len(rows) > 30
    for ours, theirs in rows:
        assert all(has_key(recipe_type("chat"), key.split(".")) for key in ours), ours
        assert all(OUR_KEYS[name].startswith(tuple(ours)) for name in theirs), theirs
