"""docs/migrating.md names only keys that exist, and every option of the five trainers."""

import importlib
import json
import re
from typing import get_args, get_origin

import jsonschema
import pytest

from raytune_vlm.recipe import recipe_type
from raytune_vlm.settings import Settings, assign, parse_yaml
from tests.harness import ROOT

SYSTEMS = {  # each one's task, and the file that lists its options
    "Phi3V-Finetuning": ("chat", "visual-chat"),
    "OpenReviewer": ("chat", "text-chat"),
    "ShowUI": ("gui", "gui-agent"),
    "Cream": ("document", "document"),
    "GraphGPT": ("graph", "graph"),
}
OPENING, *_PARTS = (ROOT / "docs/migrating.md").read_text().split("\n## ")
SECTIONS = dict(part.split("\n", 1) for part in _PARTS)


def column(text, at):
    """What stands in backticks in one column of a table, below its header."""
    rows = [line.split("|") for line in text.splitlines() if line.startswith("|")][2:]
    return [name for cells in rows for name in re.findall("`(.+?)`", cells[at + 1])]


def has_key(kind, parts):
    if not parts:
        return True
    if isinstance(kind, type) and issubclass(kind, Settings):
        return parts[0] in kind.model_fields and has_key(kind.model_fields[parts[0]].annotation, parts[1:])
    if get_origin(kind) is list:
        return parts[0].isdigit() and has_key(get_args(kind)[0], parts[1:])
    return get_origin(kind) is not dict and any(has_key(inner, parts) for inner in get_args(kind))


@pytest.mark.parametrize("system", SYSTEMS)
def test_each_key_exists_and_takes_its_value(system):
    task = SYSTEMS[system][0]
    schema = jsonschema.Draft7Validator(json.loads((ROOT / "docs/recipe.schema.json").read_text()))
    named = [name.partition(": ") for name in column(SECTIONS[system], 1) + re.findall("`(.+?)`", OPENING)]
    keys = [(key, value) for key, _, value in named if key not in ("0", "evaluate", "predict")]
    assert len(keys) > 25
    for key, value in keys:
        assert has_key(recipe_type(task), key.split(".")), key
        if value:
            tree = {"task": task, "model": {"name": "a"}, "data": {"train": [{"path": "a", "format": "a"}]}}
            assign(tree, key, parse_yaml(value, key))
            schema.validate(tree)
        if value and key.endswith(".format"):
            assert value in importlib.import_module(f"raytune_vlm.tasks.{task}.formats").FORMATS


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_option_is_named(shared, system):
    text = (shared / "specs" / f"{SYSTEMS[system][1]}.md").read_text()
    options = column(re.search(r"\n## (?:Options|Parameters)\n(.*?)\n## ", text, re.DOTALL)[1], 0)
    named = column(SECTIONS[system], 0)
    assert len(options) > 15
    for option in set(options) - {"val"}:  # `val` there is a heading, and a name that ends in a dot a prefix
        assert any(name == option or name.endswith(f".{option}") for name in named) or option.endswith("."), option
