"""What the formats of every task share: a source's fields and tables, and the need for extras."""

import importlib.util
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from raytune_vlm.data import folders, hub, tables
from raytune_vlm.data.settings import Source
from raytune_vlm.errors import UserError
from raytune_vlm.settings import suggest


def check_fields(renamed: Iterable[str], known: Collection[str], form: str) -> None:
    """Refuse a source's `fields` where it renames one that the format lacks."""
    for name in renamed:
        if name not in known:
            raise UserError(f"fields: the format '{form}' has no '{name}'; {suggest(name, known)}")


def header(needed: Iterable[Sequence[str]], renamed: Mapping[str, str]) -> list[Sequence[str]]:
    """The spellings of each column that a table must have. `fields` knows a column by its first."""
    return [[renamed[names[0]]] if names[0] in renamed else names for names in needed]


def file_units(path: str, columns: Sequence[Sequence[str]]) -> Iterator[tables.Unit]:
    """Of every table at a path, which may be a file, a folder or a glob."""
    return folders.units(path, None, columns, as_stored=False)


def source_units(source: Source, columns: Sequence[Sequence[str]], as_stored: bool = False) -> Iterator[tables.Unit]:
    """Of its data set or its path. A user's format gets records `as_stored`, since it may count on that."""
    as_stored = as_stored or ":" in source.format
    if source.dataset:
        return hub.units(source, columns, as_stored)
    return folders.units(source.path, source.split, columns, as_stored)


def require_extra(extra: str, module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{purpose} needs the extra: pip install '.[{extra}]'")
