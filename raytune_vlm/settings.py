"""The base type of all settings, and the reading of YAML and dotted overrides into them."""

import datetime
import difflib
import enum
import hashlib
import importlib
import inspect
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, model_validator

from raytune_vlm import credentials
from raytune_vlm.errors import UserError
from raytune_vlm.foreign_keys import HINTS
from raytune_vlm.yaml_text import MAX_DEPTH, own_copy
from raytune_vlm.yaml_text import parse_yaml as parse_yaml

_UNKNOWN_KEYS = 30  # named in one message


class Effect(enum.Enum):
    """What a setting declares of itself, as in `Annotated[int, NO_RESULT]`. By default it counts everywhere."""

    NO_RESULT = "changes no result, so it may change on a resume"
    PATH = "names a file or folder, whose content counts instead of its place"
    NOT_IN_SHARDS = "changes the result but no row, so it does not key the shards"


NO_RESULT, PATH, NOT_IN_SHARDS = Effect


class Settings(BaseModel):
    """A part of the recipe. Each field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if values is None:  # a heading with nothing under it
            return {}
        if not isinstance(values, dict):
            return values
        if unknown := [str(key) for key in values if key not in cls.model_fields][:_UNKNOWN_KEYS]:
            hints = (f"unknown key '{key}'; {HINTS.get(key) or suggest(key, cls.model_fields)}" for key in unknown)
            raise ValueError("\n  ".join(hints))
        empty = [key for key, value in values.items() if value is None and cls.model_fields[key].default in ([], {})]
        return {key: value for key, value in values.items() if key not in empty}

    def declared(self, *effects: Effect) -> dict[Any, Any]:
        """The settings that declare one of these, here or in a base class, as `model_dump` takes a choice of keys."""
        found: dict[Any, Any] = {}
        bases = [base.model_fields for base in type(self).__mro__ if issubclass(base, Settings)]
        for name, value in self:
            if any(effect in fields[name].metadata for fields in bases if name in fields for effect in effects):
                found[name] = True
            elif isinstance(value, Settings):
                found[name] = value.declared(*effects)
            elif isinstance(value, list):
                found[name] = {at: one.declared(*effects) for at, one in enumerate(value) if isinstance(one, Settings)}
        return {name: inner for name, inner in found.items() if inner}

    def for_shards(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=self.declared(NO_RESULT, NOT_IN_SHARDS))


def suggest(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"


class Typed(str):
    """Text from the command line: as a path, it starts from the working directory rather than the recipe's."""


def resolve_path(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    text = str(value)
    if "\0" in text:
        raise ValueError("a path may not hold a NUL character")
    if "://" in text:
        if credentials.holds_secret(text):
            raise ValueError(credentials.REFUSAL)
        urlsplit(text)  # raises ValueError for a malformed host
        return text.rstrip("/")
    base = "" if isinstance(value, Typed) else (info.context or {}).get("base", "")
    if "://" in base and not text.startswith(("/", "~")):
        parts = urlsplit(base)
        return parts._replace(path=os.path.normpath(f"{parts.path}/{text}")).geturl()
    return os.path.abspath(os.path.join(base, os.path.expanduser(text)))


Location = Annotated[str, BeforeValidator(resolve_path)]


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return Typed(value) if isinstance(value, str) else value


def apply_overrides(tree: dict[str, Any], overrides: Iterable[str]) -> None:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"'{override}' is not an override; write key=value, such as train.lr=1e-4")
        assign(tree, key, _typed(own_copy(parse_yaml(text, f"the value of {key}"), key)))


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A number indexes a list, and may be one past its end to add an entry."""
    node: Any = tree
    if len(parts := key.split(".")) > MAX_DEPTH:
        raise UserError(f"{key:.100}: a key may have at most {MAX_DEPTH} parts")
    for depth, part in enumerate(parts):
        slot: Any = part
        if isinstance(node, list):
            if not re.fullmatch(r"[0-9]{1,9}", part) or int(part) > len(node):
                raise UserError(f"{key}: '{part}' must be a list position from 0 to {len(node)}")
            slot = int(part)
            node.extend([None] * (slot + 1 - len(node)))
        elif isinstance(node, dict):
            node.setdefault(slot, None)
        else:
            raise UserError(f"{key}: {'.'.join(parts[:depth])} is a single value and has no '{part}'")
        if depth == len(parts) - 1:
            node[slot] = value
        elif node[slot] is None:
            node[slot] = [] if parts[depth + 1].isdigit() else {}
        node = node[slot]


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. Lists of mappings are entered; other lists are values."""
    if isinstance(tree, list) and any(isinstance(item, Mapping) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping):
        yield prefix, tree
        return
    for key, value in tree.items():
        yield from flatten(value, f"{prefix}.{key}" if prefix else str(key))


def explain(error: ValidationError) -> UserError:
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"] if re.fullmatch(r"\w+", str(part))) or "recipe"
        message = "is required" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "string_type" and isinstance(problem["input"], int | float | datetime.date):
            message += f"; YAML read it as {problem['input']}, so put it in quotes"
        lines.append(f"{key}: {message}")
    return UserError("\n".join(dict.fromkeys(lines)))


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def plug_in(name: str, built_in: Mapping[str, Any], what: str) -> Any:
    """The built-in of that name, or the object at the import path `package.module:name`."""
    target = built_in.get(name, name)
    if not isinstance(target, str):
        return target
    module, colon, attribute = target.partition(":")
    if not colon or not module or module.startswith("."):
        raise UserError(f"unknown {what} '{name}'; {suggest(name, built_in)} (or give package.module:name)")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        hint = "; install its package, or put it on PYTHONPATH" * isinstance(error, ModuleNotFoundError)
        raise UserError(f"cannot import the {what} '{name}': {error}{hint}") from None


def module_source(path: str) -> str:
    """The code of the module in an import path, so that editing it renews cached scores."""
    try:
        return inspect.getsource(importlib.import_module(path.partition(":")[0]))
    except (OSError, TypeError):  # compiled
        return ""


def plug_in_source(name: str) -> str | None:
    """The code behind a format's import path, so that editing it renews its shards. None for a built-in's name."""
    if ":" not in name:
        return None
    found = plug_in(name, {}, "format")
    module = inspect.getmodule(getattr(found, "read", found))
    return inspect.getsource(module) if module else None
