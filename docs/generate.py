"""Writes docs/recipe.md from the settings' types: python docs/generate.py."""

import json
from pathlib import Path

from pydantic_core import PydanticUndefined

from raytune_vlm.recipe import recipe_type
from raytune_vlm.search import Range
from raytune_vlm.settings import Settings
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.training.settings import Phase

INTRODUCTION = """\
# Recipe reference

A recipe is a YAML file. Any key can be changed after its name on the command line, as in `train.lr=1e-4` or
`data.train.0.path=a.json`. Relative paths in a recipe start from its folder, and those on the command line from the
working directory. A path may be any URI that pyarrow opens. `python docs/generate.py` writes this page.
"""


def table(title: str, kind: type[Settings]) -> str:
    rows = []
    for name, field in kind.model_fields.items():
        if field.description:
            shown = field.default not in (None, PydanticUndefined, [], {}) and "Default:" not in field.description
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`" if shown else ""
            rows.append(f"| `{name}` | {default.replace(chr(34), '')} | {field.description} |")
    return "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows]) + "\n"


def page() -> str:
    recipe = recipe_type("chat")
    later = ", ".join(f"`{name}`" for name in Phase.model_fields if name != "sources")
    entries = {
        "data": table("A source", ChatSource),
        "train": table("A phase", Phase)
        + f"\nA phase may also set {later}. They default to their values in `train`.\n",
        "tune": table("A key in `tune.space`", Range),
    }
    sections = [INTRODUCTION, table("Top level", recipe)]
    for name, field in recipe.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            sections += [table(f"`{name}`", field.annotation), *filter(None, [entries.get(name)])]
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("recipe.md").write_text(page())
