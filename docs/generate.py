"""Writes docs/recipe.md from the settings' types: python docs/generate.py."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic_core import PydanticUndefined

from raytune_vlm.data.settings import Source
from raytune_vlm.models.settings import ModelSettings
from raytune_vlm.recipe import Recipe
from raytune_vlm.search import Range
from raytune_vlm.settings import Settings
from raytune_vlm.tasks.registry import TASKS, find_task
from raytune_vlm.training.settings import Phase

INTRODUCTION = """\
# Recipe reference

A recipe is a YAML file. Any key can be changed after its name on the command line, as in `train.lr=1e-4` or
`data.train.0.path=a.json`. Relative paths in a recipe start from its folder, and those on the command line from the
working directory. A path may be any URI that pyarrow opens. The keys of every task come first, and then each task's own.
`python docs/generate.py` writes this page.
"""


def table(title: str, kind: type[Settings], beyond: type[Settings] = Settings) -> str:
    """The keys that `kind` adds to `beyond`, or describes anew. Nothing if there are none."""
    rows = []
    for name, field in kind.model_fields.items():
        if field.description and field.description != getattr(beyond.model_fields.get(name), "description", None):
            plain = not isinstance(field.default, Settings) and field.default not in (None, PydanticUndefined, [], {})
            shown = f"`{json.dumps(field.default)}`" if plain and "Default:" not in field.description else ""
            default = "required" if field.is_required() else shown.replace('"', "")
            rows.append(f"| `{name}` | {default} | {' '.join(field.description.split())} |")
    return "\n".join([f"{title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows]) + "\n" if rows else ""


def sections_of(kind: type[Settings]) -> Iterator[tuple[str, Any]]:
    for name, field in kind.model_fields.items():
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, Settings):
                yield name, inner


def nested(key: str, kind: type[Settings]) -> Iterator[str]:
    for name, inner in sections_of(kind):
        yield table(f"### `{key}.{name}`", inner)
        yield from nested(f"{key}.{name}", inner)


def page() -> str:
    later = ", ".join(f"`{name}`" for name in Phase.model_fields if name != "sources")
    entries = {
        "data": table("### A source", Source),
        "train": table("### A phase", Phase)
        + f"\nA phase may also set {later}. They default to their values in `train`.\n",
        "tune": table("### A key in `tune.space`", Range),
    }
    sections = [INTRODUCTION, table("## Top level", Recipe)]
    for name, kind in sections_of(Recipe):
        sections += [table(f"## `{name}`", kind), entries.get(name, "")]
    for name, task in ((name, find_task(name)) for name in TASKS):
        sections += [table(f"## `{name}`", task.Options), *nested(name, task.Options)]
        sections += [table(f"### `model` for `{name}`", task.Model, ModelSettings), *nested("model", task.Model)]
        sections.append(table(f"### A source for `{name}`", task.Source, Source))
    return "\n".join(filter(None, sections))


if __name__ == "__main__":
    Path(__file__).with_name("recipe.md").write_text(page())
