"""Finds the records in a JSON object: under one of its keys, or laid out as pandas saves a table."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from raytune_vlm.errors import UserError

# Of these names, the ones that are a format's columns; none unless every column is among them.
Columns = Callable[[Iterable[str]], list[str]]
ADVICE = 'save a list of records, as pandas does with to_json(orient="records")'
_WRAPPERS = ("data", "records", "rows", "items", "annotations")
_ABOUT = re.compile(
    r"(\w+_)?(name|version|split|type|subtype|info|meta|metadata|licen[sc]es?|description|date|url|count|total)",
    re.IGNORECASE,
)


def frame(file: str, value: dict[str, Any], columns: Columns, by_numbers: bool) -> list[Any] | None:
    """The rows of the orients `split`, `columns` and `index`. `by_numbers`: row numbers may tell the last two apart."""
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"} and _all(value["data"], list):
        names, rows = value["columns"], value["data"]
        if not isinstance(names, list) or {len(set(map(str, names))), *map(len, rows)} != {len(names)}:
            raise UserError(f"{file}: its `columns` repeat a name, or do not match its rows; {ADVICE}")
        records = [dict(zip(map(str, names), row, strict=True)) for row in rows]
        index = value.get("index")
        return _labelled(index, records) if isinstance(index, list) and len(index) == len(rows) else records
    if not _all(inner := list(value.values()), dict):
        return None
    labels = list(dict.fromkeys(label for one in inner for label in one))
    if columns(value) or (by_numbers and _are_numbers(labels)):
        if _are_numbers(labels) or (len(value) > 1 and all(len(one) == len(labels) for one in inner)):
            return _labelled(labels, [{name: one.get(label) for name, one in value.items()} for label in labels])
    elif columns(labels) or (by_numbers and _are_numbers(list(value))):
        return _labelled(list(value), inner)
    return None


def from_lists(file: str, value: dict[str, Any], columns: Columns) -> list[Any] | None:
    """The rows of a list for each column. A list of objects is not taken for a column: those are one record's turns."""
    needed = [value[name] for name in columns(value)]
    if not _all(needed, list) or any(isinstance(item, dict) for one in needed for item in one):
        return None
    lists = list(value.values())
    if _all(lists, list) and len(set(map(len, lists))) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    if min(map(len, needed)) > 1 and (_all(lists, list) or (len(needed) > 1 and len(set(map(len, needed))) == 1)):
        raise UserError(f"{file} has a list for each column, but not all of one length; {ADVICE}")
    return None


def unwrapped(value: dict[str, Any], columns: Columns) -> tuple[list[Any], str]:
    """The records, and what to say of the keys beside them. An object that wraps none is a record."""
    key = next((key for key in _WRAPPERS if isinstance(value.get(key), list)), None)
    if key is None or (columns(value) and not any(isinstance(one, dict) and columns(one) for one in value[key])):
        return [value], ""
    is_table = isinstance(value.get("schema"), dict) and "fields" in value["schema"]  # pandas' orient `table`
    left = [
        f"`{name}` ({f'{len(one):,} entries' if isinstance(one, list | dict) else f'{one!r:.40}'})"
        for name, one in value.items()
        if name not in (key, "schema" if is_table else key)
        and one not in (None, "", [], {})
        and not _is_about(name, one)
    ]
    return value[key], f"only `{key}` is read, and not {', '.join(left):.400}" if left else ""


def _is_about(name: str, value: Any) -> bool:
    return bool(_ABOUT.fullmatch(name)) and (not isinstance(value, list) or name.lower().startswith("licen"))


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(one, kind) for one in values)


def _are_numbers(labels: list[str]) -> bool:
    return bool(labels) and all(label.isdecimal() for label in labels)


def _labelled(labels: list[Any], records: list[Any]) -> list[Any]:
    """A row's label is its id, unless the labels only count the rows."""
    if list(map(str, labels)) == list(map(str, range(len(labels)))):
        return records
    return [{"index" if "id" in one else "id": label, **one} for label, one in zip(labels, records, strict=True)]
