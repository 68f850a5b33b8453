"""Writes the references of the recipe and the commands, the JSON Schema and the chart: python docs/generate.py."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from command_reference import commands
from pydantic import TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import PydanticUndefined
from speed_chart import chart

from raytune_vlm.data.settings import Source
from raytune_vlm.models.settings import LoraSettings, ModelSettings
from raytune_vlm.objectives.settings import OBJECTIVES, Reward
from raytune_vlm.recipe import Recipe, recipe_type
from raytune_vlm.search import Range
from raytune_vlm.settings import Settings
from raytune_vlm.tasks.custom_metrics import CustomMetric
from raytune_vlm.tasks.document.settings import Exercise
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.registry import TASKS, find_task
from raytune_vlm.training.settings import Phase

DOCS = Path(__file__).parent
INTRODUCTION = """\
# Recipe reference

A recipe is a YAML file. Any key can be changed after its name on the command line, as in `train.lr=1e-4` or
`data.train.0.path=a.json`. Relative paths in a recipe start from its folder, and those on the command line from the
working directory. A path may be any URI that pyarrow opens. Keys common to all tasks come first, then each one's own.

A URI may hold no password, token or key, since the recipe is saved with its run. With its aliases written out, a recipe
may have 50,000 values, 2 million characters and 64 levels. A setting of transformers or TRL is answered with our key.

An editor with a YAML language server completes and checks keys once the recipe's first line gives the path to
[recipe.schema.json](../recipe.schema.json). Rules that span several keys are left to `raytune-vlm check`.

```yaml
# yaml-language-server: $schema=../docs/recipe.schema.json
```

`python docs/generate.py` writes this page and the schema.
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


def nested(title: str, kind: type[Settings], prefix: str = "") -> Iterator[str]:
    """`title` has a place for the keys. Sections of one type share a table."""
    sharing: dict[type[Settings], list[str]] = {}
    for name, inner in sections_of(kind):
        sharing.setdefault(inner, []).append(f"{prefix}{name}")
    for inner, keys in sharing.items():
        yield table(title.format(" and ".join(f"`{key}`" for key in keys)), inner)
        yield from nested(title, inner, f"{keys[0]}.")


def page() -> str:
    later = ", ".join(f"`{name}`" for name in Phase.model_fields if name not in ("sources", "objective"))
    entries = {
        "data": table("### A source", Source),
        "train": table("### A phase", Phase)
        + f"\nA phase may also set {later}. They default to their values in `train`.\n",
        "objective: grpo": table("### An entry in `objective.rewards`", Reward),
        "eval": table("### An entry in `eval.metrics`", CustomMetric),
        "tune": table("### A key in `tune.space`", Range),
    }
    sections = [INTRODUCTION, table("## Top level", Recipe)]
    for name, kind in sections_of(Recipe):
        title = f"`{name}`" if name != "objective" else f"`objective: {kind.__name__.lower()}`"
        sections += [table(f"## {title}", kind), entries.get(title.strip("`"), "")]
    for name, task in ((name, find_task(name)) for name in TASKS):
        sections += [table(f"## `{name}`", task.Options), *nested("### {}", task.Options, f"{name}.")]
        for key, kind, common in (("model", task.Model, ModelSettings), ("lora", task.Lora, LoraSettings)):
            sections += [table(f"### `{key}` for `{name}`", kind, common), *nested("### {}", kind, f"{key}.")]
        sections.append(table(f"### A source for `{name}`", task.Source, Source))
        sections += nested(f"### {{}} of a source for `{name}`", task.Source)
    return "\n".join(filter(None, sections))


class AsWritten(GenerateJsonSchema):
    """Draft 7, which every editor knows. YAML parsers differ on whether `5e-4`, `1_000` and `yes` are text."""

    def float_schema(self, schema: Any) -> Any:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": r"^[-+]?\.?\d[\d_.eE+-]*$"}

    def int_schema(self, schema: Any) -> Any:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": r"^-?\d[\d_]*([eE]\+?\d+)?$"}

    def bool_schema(self, schema: Any) -> Any:
        return {"type": ["boolean", "string"], "pattern": "^([Tt]rue|[Ff]alse|[Yy]es|[Nn]o|[Oo]n|[Oo]ff)$"}

    def tuple_schema(self, schema: Any) -> Any:
        return {"items" if key == "prefixItems" else key: value for key, value in super().tuple_schema(schema).items()}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Any:
        """A heading may have nothing under it."""
        made = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            entry = made["properties"][name]
            if field.default in ([], {}) and entry.get("type") in ("array", "object"):
                entry["type"] = [entry["type"], "null"]
            if field.default in (None, [], {}) or isinstance(field.default, Settings) or name == "output":
                entry.pop("default", None)
        return made | ({} if made.get("required") else {"type": ["object", "null"]})


def shorthands() -> Iterator[tuple[str, str, Any]]:
    """The class, key and other form of each setting that a validator rewrites before its type sees it."""
    yield "ScaleSettings", "deepspeed", str
    yield "ChatOptions", "json_schema", str
    yield "EvalSettings", "metrics", list[str | dict]
    yield "Grpo", "rewards", list[str | dict]
    for kind in ("Phase", *(f"{name.title()}Recipe" for name in TASKS)):
        yield kind, "objective", Literal[*OBJECTIVES]
    yield "DocumentSource", "tasks", Exercise | list[Exercise]
    for name, field in GraphOptions.model_fields.items():
        if field.annotation == list[str]:
            yield "GraphOptions", name, str


def schema() -> str:
    recipes = {name: create_model(f"{name.title()}Recipe", __base__=recipe_type(name)) for name in TASKS}
    _, made = models_json_schema([(kind, "validation") for kind in recipes.values()], schema_generator=AsWritten)
    types = made["$defs"]
    for kind, key, form in shorthands():
        entry = types[kind]["properties"][key]
        about = {name: entry.pop(name) for name in ("description", "default") if name in entry}
        types[kind]["properties"][key] = {**about, "anyOf": [entry, TypeAdapter(form).json_schema()]}
    deeper = {"type": "object", "minProperties": 1, "additionalProperties": {"$ref": "#/$defs/Searched"}}
    types["Searched"] = {"anyOf": [{"$ref": "#/$defs/Range"}, deeper]}
    types["TuneSettings"]["properties"]["space"]["additionalProperties"] = {"$ref": "#/$defs/Searched"}
    common = {key: types["ChatRecipe"]["properties"][key] for key in Recipe.model_fields}
    for key in ("model", "lora", "data"):  # a task of one's own may extend these
        del common[key]
    common["task"] = {**common["task"], "anyOf": [{"enum": list(TASKS)}, {"pattern": r"^[\w.]+:\w+$"}]}
    choices = [
        {
            "if": {"properties": {"task": {"const": name}}, **({} if name == "chat" else {"required": ["task"]})},
            "then": {"$ref": f"#/$defs/{kind.__name__}"},
        }
        for name, kind in recipes.items()
    ]
    top = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A raytune_vlm recipe", "type": "object"}
    return json.dumps(top | {"properties": common, "allOf": choices, "$defs": types}, indent=1) + "\n"


FILES = {
    "reference/recipe.md": page,
    "recipe.schema.json": schema,
    "reference/commands.md": commands,
    "speed.svg": lambda: chart((DOCS / "benchmarks.md").read_text()),
}

if __name__ == "__main__":
    for name, write in FILES.items():
        (DOCS / name).write_text(write())
