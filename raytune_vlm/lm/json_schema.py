"""The JSON Schema that answers keep to. Only references inside the schema are followed, so nothing is ever fetched."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import best_match
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

Schema = dict[str, Any]
Path = tuple[str, ...]  # the keys that lead to a field
_REFERENCES = ("$ref", "$dynamicRef")


def _check_references(resource: Resource, resolver: Any) -> None:
    resolver, node = resolver.in_subresource(resource), resource.contents
    for target in (node[key] for key in _REFERENCES if isinstance(node, dict) and key in node):
        if not target.startswith("#"):
            raise ValueError(f"its reference '{target}' leaves the schema; copy what it names into `$defs`")
        try:
            resolver.lookup(target)
        except Unresolvable:
            raise ValueError(f"its reference '{target}' names nothing in the schema") from None
    for inner in resource.subresources():
        _check_references(inner, resolver)


def check_schema(schema: Any) -> Schema:
    """A copy made of plain JSON values. Raises ValueError, with the cause, for what is no usable schema."""
    if not isinstance(schema, dict):
        raise ValueError("a JSON Schema must be an object, such as {type: object}")
    try:
        plain: Schema = json.loads(json.dumps(schema, allow_nan=False, default=repr))
    except (TypeError, ValueError):
        plain = {}
    if plain != schema:
        raise ValueError("it holds what JSON cannot; in YAML, put dates, and keys such as `no` or `1`, in quotes")
    try:
        Draft202012Validator.check_schema({"$schema": plain.get("$schema", "")})
        (kind := validators.validator_for(plain, Draft202012Validator)).check_schema(plain)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: at {error.json_path}, {error.message}") from None
    if plain and not plain.keys() & kind.VALIDATORS.keys():
        raise ValueError("it has no keyword of JSON Schema, such as `type`; fields go under `properties`")
    resource = Resource.from_contents(plain, DRAFT202012)
    _check_references(resource, Registry().resolver_with_root(resource))
    try:
        AnswerSchema(plain).fields()
    except RecursionError:
        raise ValueError("a reference leads back to itself with no object or list between") from None
    except Unresolvable:
        raise ValueError("its references must start from the top of the schema; remove its inner `$id`s") from None
    return plain


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


class AnswerSchema:
    """Reads, writes and lists the fields of answers, for a schema that has passed `check_schema`."""

    def __init__(self, schema: Schema) -> None:
        kind = validators.validator_for(schema, Draft202012Validator)
        self._schema, self._validator = schema, kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
        self._resolver = Registry().resolver_with_root(Resource.from_contents(schema, DRAFT202012))

    def read(self, text: str) -> Any:
        """Raises ValueError, with the cause, unless the whole text is one value that keeps to the schema."""
        try:
            value = json.loads(text, object_pairs_hook=_once_each, parse_float=_finite, parse_constant=_finite)
            fault = best_match(self._validator.iter_errors(value))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON: {error}") from None
        if fault:
            said = fault.message if len(fault.message) < 160 else f"{fault.message[:60]} ... {fault.message[-90:]}"
            raise ValueError(f"breaks the schema at {fault.json_path}: {said}")
        return value

    def rewrite(self, text: str) -> str:
        """As decoding writes the same value: on one line, with keys in the schema's order."""
        return json.dumps(self._ordered(self.read(text), [self._schema]), ensure_ascii=False)

    def _facets(self, node: Any, fits: Callable[[Any], bool] | None = None) -> Iterator[Schema]:
        """A schema and those that it refers to or is combined from. Of alternatives, the first that `fits`, or all."""
        if not isinstance(node, dict):
            return
        yield node
        inner = [self._resolver.lookup(node["$ref"]).contents] if "$ref" in node else []
        inner += node.get("allOf", ())
        for options in (node.get(key, ()) for key in ("anyOf", "oneOf")):
            inner += list(filter(fits, options))[:1] if fits else options
        for one in inner:
            yield from self._facets(one, fits)

    def _ordered(self, value: Any, nodes: Sequence[Any]) -> Any:
        if not isinstance(value, dict | list):
            return value
        fits = functools.partial(self._fits, value)
        facets = [facet for node in nodes for facet in self._facets(node, fits)]
        if isinstance(value, list):
            return [self._ordered(item, [_item(one, at) for one in facets]) for at, item in enumerate(value)]
        named = [key for keyword in ("properties", "required") for one in facets for key in one.get(keyword, ())]
        keys = [key for key in dict.fromkeys([*named, *value]) if key in value]
        return {key: self._ordered(value[key], [_member(one, key) for one in facets]) for key in keys}

    def _fits(self, value: Any, node: Any) -> bool:
        return bool(self._validator.evolve(schema=node).is_valid(value))

    def fields(self) -> list[Path]:
        """The paths of the innermost properties, through lists. A schema that holds itself is entered once."""
        return list(dict.fromkeys(self._fields(self._schema, (), frozenset())))

    def _fields(self, node: Any, path: Path, above: frozenset[int]) -> list[Path]:
        facets = [facet for facet in self._facets(node) if id(facet) not in above]
        above, found = above | set(map(id, facets)), list[Path]()
        for facet in facets:
            for key, inner in facet.get("properties", {}).items():
                found += self._fields(inner, (*path, key), above) or [(*path, key)]
            for inner in [facet.get("items"), *facet.get("prefixItems", ())]:
                found += self._fields(inner, path, above)
        return found


def _item(schema: Schema, at: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[at] if at < len(first) else schema.get("items")


def _member(schema: Schema, key: str) -> Any:
    patterned = (inner for pattern, inner in schema.get("patternProperties", {}).items() if re.search(pattern, key))
    return schema.get("properties", {}).get(key, next(patterned, schema.get("additionalProperties")))
