"""A prompt or an answer made of several fields, by a Jinja template in the recipe."""

import functools
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.errors import RecordError


def _printed(value: Any) -> str:
    return str(value) if isinstance(value, jinja2.Undefined) else as_text(value)


_JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_printed, trim_blocks=True)
_compiled = functools.cache(_JINJA.from_string)


@functools.cache
def variables(template: str) -> list[str]:
    try:
        names = sorted(meta.find_undeclared_variables(_JINJA.parse(template)))
    except jinja2.TemplateError as error:
        raise ValueError(f"not a Jinja template: {error}") from None
    if not names and "{" in template:
        raise ValueError("it names no field; a field is written with two braces, as in {{ context }}")
    return names


def render(template: str, fields: Fields) -> str:
    """A field that a record lacks may be tested with `is defined`. A list in a table's cell is a list."""
    values = {name: fields.get(name) for name in variables(template) if fields.has(name)}
    lists = {name: as_list(value) for name, value in values.items() if isinstance(value, str) and value}
    try:
        return _compiled(template).render(values | {k: v for k, v in lists.items() if v != [values[k]]})
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise RecordError(
            f"the source's template fails on it: {error}; its fields: {', '.join(fields.values)}"
        ) from None
