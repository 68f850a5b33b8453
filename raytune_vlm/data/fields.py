"""Lenient access to a record's fields, whatever the file type made of their names and values."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from raytune_vlm.data.tables import field_name, worded
from raytune_vlm.data.unread import is_blank, use_of
from raytune_vlm.errors import RecordError

IMAGE = ("image", "images", "image_name", "image_path", "imgname")
_QUOTED = r"'(?:\\.|[^'\\])*'" + r'|"(?:\\.|[^"\\])*"'


def as_text(value: Any) -> str:
    """Any JSON value as the text it stands for, so that a column's type never matters."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return "\n".join(map(as_text, value))
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list | bool) else str(value)
    return text.replace("\r\n", "\n")


def check_characters(text: str) -> None:
    """JSON can spell half of a surrogate pair, which neither a tokenizer nor Parquet takes."""
    if re.search("[\ud800-\udfff]", text):
        raise RecordError("its text holds half of a UTF-16 surrogate pair, which is not a character")


def as_flag(value: Any, name: str) -> bool | None:
    """A Boolean or a number, or one of them as text. None where it is not given."""
    text, words = as_text(value).strip().lower(), {"": None, "true": True, "false": False}
    try:
        return words[text] if text in words else float(text) != 0
    except ValueError:
        raise RecordError(f"its '{name}' must be a number, true or false, not {value!r:.60}") from None


def as_list(value: Any, may_be_text: bool = False) -> list[Any]:
    """A list, one written in a table's cell as JSON or by pandas, or one value.

    Where the value `may_be_text`, such as an answer that is code, only a flat JSON list is taken apart.
    """
    starts = ('["', "[{", "[]", "[\n", *(() if may_be_text else ("['", "[[")))
    if isinstance(value, str) and value.lstrip().startswith(starts):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return [value] if may_be_text else _python_list(value)
    return value if isinstance(value, list) else [] if value is None or value == "" else [value]


def printed_texts(text: str) -> list[str] | None:
    """A list of texts as Python or NumPy prints it, `['a', 'b']` or `['a' 'b']`; None for anything else."""
    if re.fullmatch(rf"\[\s*((?:{_QUOTED})[\s,]*)+\]", text.strip()):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, text)]
    return None


def _python_list(text: str) -> list[Any]:
    if texts := printed_texts(text):
        return texts
    try:
        value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return [text]
    return value if isinstance(value, list) else [text]


def _is_none(value: Any) -> bool:
    return value is None


class Fields:
    """A record's fields, whatever their letter case and spacing, under the names that the source gives them.

    It notes which are fetched. The others are reported as unread, and stop the job where they may matter.
    """

    def __init__(self, record: Any, renamed: Mapping[str, str] | None = None, labelled: bool = True) -> None:
        if not isinstance(record, dict):
            raise RecordError(f"expected an object with named fields, not {record!r:.60}")
        self._use = use_of(record)
        self.values = dict(self._use.values)
        self.renamed = {field_name(key): field_name(value) for key, value in (renamed or {}).items()}
        self.labelled = labelled
        self.expects_images = False  # then an <image> mark is never just text
        self.sees = True  # whether the model reads images
        self.source: Any = None  # the recipe's, for the formats that it has settings for

    def _key(self, names: Sequence[str]) -> str | None:
        present = [key for key in self._names(names) if key in self.values]
        present = present or [key for key in worded(self._names(names)) if key in self.values]
        filled = (key for is_empty in (is_blank, _is_none) for key in present if not is_empty(self.values[key]))
        return next(filled, next(iter(present), None))

    def _names(self, names: Sequence[str]) -> Sequence[str]:
        return [self.renamed[names[0]]] if names[0] in self.renamed else names

    def name(self, *names: str) -> str:
        """The record's own name for the field; empty if it has none."""
        return self._key(names) or ""

    def has(self, *names: str) -> bool:
        return self._key(names) is not None

    def get(self, *names: str) -> Any:
        """The value under the first name, or else under one of its usual other spellings."""
        if names[0] in self.renamed:  # the recipe has chosen another field over the one of this name
            self._use.metadata.add(names[0])
        if (key := self._key(names)) is None:
            return None
        self._use.read.add(key)
        return self.values[key]

    def all(self) -> dict[str, Any]:
        """Every field, for a reader that takes them whatever their names."""
        self._use.read.update(self.values)
        return self.values

    def metadata(self, *names: str) -> None:
        """Declare fields that the format knows and that change no meaning; without names, all but loss flags."""
        self._use.metadata.update(names or "*")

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
