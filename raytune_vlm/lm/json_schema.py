"""The JSON Schema that answers keep to. Only references inside the schema are followed, so nothing is ever fetched."""

import json
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

Schema = dict[str, Any]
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
    return plain
