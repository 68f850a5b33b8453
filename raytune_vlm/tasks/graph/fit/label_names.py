"""The names of the label columns. They are kept out of the shards, so that a run's identity does not depend on them."""

import re
from collections.abc import Iterable, Iterator, Sequence

from raytune_vlm.data.tables import Unit, field_name
from raytune_vlm.errors import UserError


def names_differ(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether columns would be taken for each other. A lone one cannot be, nor can entries of one list."""

    def plain(given: Sequence[str]) -> list[str]:
        return [field_name(name) for name in given] if len({re.sub(r"\[\d+]$", "", name) for name in given}) > 1 else []

    return len(names) == len(others) and bool(plain(names) and plain(others)) and plain(names) != plain(others)


class LabelNames:
    """Collects them from the sources, which the driver cuts into units before `fit`, the training data first."""

    def __init__(self) -> None:
        self._by_file: dict[str, Sequence[str]] = {}

    def noting(self, units: Iterable[Unit], each_file: bool) -> Iterator[Unit]:
        """`each_file` is for patterns, which may match other columns in each of a source's files."""
        for at, unit in enumerate(units):
            if (
                (each_file or not at)
                and unit.file not in self._by_file
                and (read := getattr(unit, "label_names", None))
            ):
                self._by_file[unit.file] = read()
            yield unit

    def first(self, columns: int) -> Sequence[str]:
        return next((names for names in self._by_file.values() if len(names) == columns), ())

    def require(self, expected: Sequence[str], whose: str) -> None:
        for file, names in self._by_file.items():
            if names_differ(names, expected):
                raise UserError(
                    f"{file} has the labels {', '.join(names):.300}, but {whose} has {', '.join(expected):.300}; "
                    "graph.labels must name the same columns in the same order"
                )
