"""The one shape that every chat format is read into, and lenient access to a record's fields."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.tables import field_name
from raytune_vlm.errors import RecordError


@dataclass(frozen=True)
class Text:
    text: str
    body: bool = False  # a long text whose end is the first thing to go when the sample is too long
    # In a turn that is not the assistant's: learn this text too. Stored rows are grouped by the repr, so not in it.
    trained: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Image:
    reference: Any  # whatever ImageReader.load takes


@dataclass
class Turn:
    role: str
    parts: list[Text | Image]
    calls: list[dict[str, Any]] = field(
        default_factory=list
    )  # tool calls in OpenAI's shape, with their arguments parsed
    trained: bool = True  # only ever matters for the assistant
    extras: dict[str, Any] = field(default_factory=dict)  # more that a template may read, such as `tool_call_id`


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)
    also_right: Sequence[str] = ()  # other correct forms of the last answer


def as_text(value: Any) -> str:
    """Any JSON value as the text it stands for, so that a column's type never matters."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return "\n".join(map(as_text, value))
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list | bool) else str(value)
    return text.replace("\r\n", "\n")


def as_list(value: Any) -> list[Any]:
    """A list, a list written as JSON in a table's cell, or one value."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "[{", "[]", "[\n")):
        try:
            value = json.loads(value)
        except ValueError:
            return [value]
    return value if isinstance(value, list) else [] if value is None or value == "" else [value]


class Fields:
    """A record's fields, whatever their letter case, under the names that the source gives them."""

    def __init__(self, record: Any, renamed: Mapping[str, str] | None = None, labelled: bool = True) -> None:
        if not isinstance(record, dict):
            raise RecordError(f"expected an object with named fields, not {record!r:.60}")
        self.values = {field_name(key): value for key, value in record.items()}
        self.renamed = {field_name(key): field_name(value) for key, value in (renamed or {}).items()}
        self.labelled = labelled
        self.expects_images = False  # then an <image> mark is never just text

    def _key(self, names: Sequence[str]) -> str | None:
        present = [key for key in self._names(names) if key in self.values]
        return next((key for key in present if self.values[key] is not None), next(iter(present), None))

    def _names(self, names: Sequence[str]) -> Sequence[str]:
        return [self.renamed[names[0]]] if names[0] in self.renamed else names

    def has(self, *names: str) -> bool:
        return self._key(names) is not None

    def get(self, *names: str) -> Any:
        """The value under the first name, or else under one of its usual other spellings."""
        return self.values.get(self._key(names) or "")

    def need(self, *names: str) -> Any:
        if not self.has(*names):
            raise RecordError(f"it has no '{self._names(names)[0]}' field, only: {', '.join(self.values)}"[:300])
        return self.get(*names)

    def text(self, *names: str) -> str:
        if not (text := as_text(self.need(*names))).strip():
            raise RecordError(f"its '{self._key(names)}' is empty")
        return text

    def answer(self, *names: str) -> str:
        return self.text(*names) if self.labelled else as_text(self.get(*names))
