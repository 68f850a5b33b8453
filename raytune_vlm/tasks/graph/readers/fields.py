"""The named fields of a record, a node or an edge: their spellings, and the labels and attributes among them."""

import fnmatch
import json
import re
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm.data.fields import Fields
from raytune_vlm.data.tables import field_name, worded
from raytune_vlm.data.unread import is_blank, leave
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.graph.graph import LIMIT, Example, as_measure, as_number, category
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource

SPELLINGS = {
    "id": ("id", "mol_id"),
    "split": ("split",),
    "weight": ("sample_weight", "wgt"),
    "root": ("root", "root_n_id"),
    "smiles": ("smiles", "canonical_smiles", "mol"),
    "edge_index": ("edge_index",),
    "edges": ("edges", "links"),
    "nodes": ("nodes",),
    "num_nodes": ("num_nodes",),
    "x": ("x", "node_feat"),
    "edge_attr": ("edge_attr", "edge_feat"),
    "node_floats": ("node_floats", "embed"),
    "edge_floats": ("edge_floats",),
    "source": ("source", "src", "from"),
    "target": ("target", "dst", "to"),
}
_WORDED = {name: list(dict.fromkeys([*names, *worded(names)])) for name, names in SPELLINGS.items()}
LABELS = ("label", "y", "target")
Item = Mapping[str, Any]
_STRUCTURE = re.compile(r"(node|edge)[ _](attr|feat|weight|type|float|embed)\w*|x|edge[ _]index|edges")


def named(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise RecordError(f"{record!r:.60} is not an object with named fields")
    return {field_name(key): value for key, value in record.items()}


def with_graph_fields(record: Item) -> dict[str, Any]:
    """networkx writes what is said of the whole graph under `graph`."""
    return {**record, **(named(record["graph"]) if isinstance(record.get("graph"), dict) else {})}


def matching(patterns: Sequence[str], keys: Collection[str]) -> list[str]:
    """A name stands for itself, there or not; a pattern with `*` for the keys it matches, in alphabetical order."""
    found = (sorted(fnmatch.filter(keys, name)) if "*" in name else [name] for name in map(field_name, patterns))
    return list(dict.fromkeys(name for names in found for name in names))


def unpacked(value: Any) -> Any:
    """A list that a table's cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise RecordError(f"{value!r:.40} is not a list in JSON") from None
    return value


def spread(value: Any) -> list[Any]:
    value = unpacked(value)
    return [item for part in value for item in spread(part)] if isinstance(value, list) else [value]


def _column_names(name: str, width: int) -> list[str]:
    return [name] if width == 1 else [f"{name}[{at}]" for at in range(width)]


def as_spelt(names: Sequence[str], headings: Iterable[Any]) -> list[str]:
    """Fields are matched in lower case, and shown as the last of the `headings` has them."""
    spelt = {field_name(heading): str(heading).strip() for heading in headings}
    return [spelt.get(name, name) for name in names]


def node_key(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


@dataclass
class Reader:
    """Reads the parts of one record, and collects the words among its values."""

    source: GraphSource
    options: GraphOptions
    labelled: bool
    words: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    decimal_commas: bool = False  # other labels of its table have them
    used: set[str] = field(default_factory=set)  # names of fields that were asked for
    columns: Sequence[str] = ()  # the names of the label columns that were read

    def spellings(self, name: str) -> Sequence[str]:
        return [field_name(self.source.fields[name])] if name in self.source.fields else _WORDED[name]

    def get(self, item: Item, name: str) -> Any:
        key = next((key for key in self.spellings(name) if item.get(key) not in (None, "")), "")
        self.used.add(key)
        return item[key] if key else None

    def need(self, item: Item, name: str) -> Any:
        if (value := self.get(item, name)) is None:
            there = any(key in item for key in self.spellings(name))
            raise RecordError(f"its '{name}' is empty" if there else f"it has no '{name}', only {', '.join(item):.200}")
        return value

    def label_names(self, keys: Collection[str]) -> list[str]:
        """A pattern that matches nothing stays as it is, and so is missed by name."""
        if self.options.descriptors:
            return []
        if not self.options.labels:
            return [name for name in LABELS if name in keys][:1]
        return [name for one in self.options.labels for name in matching([one], keys) or [one]]

    def labels(self, items: Sequence[Item]) -> np.ndarray | None:
        """[items, columns]. An item may lack a label that another has."""
        if self.options.pretrains:
            return None
        keys = dict.fromkeys(key for item in items for key in item)
        names = self.label_names(keys)
        if not names or any(name not in keys for name in names):
            if not self.labelled:
                return None
            wanted = next((name for name in names if name not in keys), "label")
            raise RecordError(f"it has no '{wanted}'; graph.labels names the field among {', '.join(keys):.200}")
        if any("*" in name for name in self.options.labels):
            self.notes.append(f"have the labels, in this order: {', '.join(names):.400}")
        rows = [[self.label(value) for name in names for value in spread(item.get(name))] for item in items]
        width = max(map(len, rows))
        rows = [[np.nan] * width if np.isnan(row).all() else row for row in rows]
        if any(len(row) != width for row in rows):
            raise RecordError("its labels are lists of different lengths")
        filled = next((item for item, row in zip(items, rows, strict=True) if not np.isnan(row).all()), None)
        if filled is not None:  # a blank may stand for a list of any length
            self.columns = [column for name in names for column in _column_names(name, len(spread(filled.get(name))))]
        return np.array(rows, float) if self.labelled or not np.isnan(rows).all() else None

    def label(self, value: Any) -> float:
        if self.options.objective == "regression":
            return as_measure(value, "label", self.decimal_commas)
        found = as_number(value)
        return category(value, self.words) if found is None or abs(found) >= LIMIT else found

    def attributes(self, kind: str, items: Sequence[Item], taken: Collection[str]) -> dict[str, np.ndarray]:
        """The attributes that the recipe names, of nodes or of edges. `taken` are fields with another use."""
        keys, parts = {key for item in items for key in item} - {*taken}, {}
        left = set(keys)
        for part, option in (("values", f"{kind}_attributes"), ("floats", f"{kind}_floats")):
            names = matching(getattr(self.options, option), keys)
            left -= {*names}
            for name in (name for name in names if items and all(item.get(name) in (None, "") for item in items)):
                self.notes.append(f"have no {kind} with a '{name}', which graph.{option} names")
            numbers: array[Any] = array("q" if part == "values" else "d")
            widths = set()
            for item in items if names else ():
                cells = [value for name in names for value in spread(item.get(name))]
                widths.add(len(cells))
                if len(widths) > 1:
                    raise RecordError(f"graph.{option} gives its {kind}s different numbers of values")
                numbers.extend(
                    category(v, self.words) if part == "values" else as_measure(v, "attribute") for v in cells
                )
            parts[f"{kind}_{part}"] = np.array(numbers).reshape(len(items), max(widths, default=0))
        if left:
            fields = f"{', '.join(sorted(left)):.100}"
            self.notes.append(f"have {kind} fields that graph.{kind}_attributes and {kind}_floats omit: {fields}")
        return parts

    def example(self, record: Item, graph: Any, labels: np.ndarray | None, roots: Sequence[int] = ()) -> Example:
        wanted = self.options.target_count
        if wanted and (len(roots) != wanted or not all(0 <= root < len(graph) for root in roots)):
            raise RecordError(f"at level {self.options.level}, its 'root' must name {wanted} of its nodes")
        if labels is not None and self.options.level == "all_nodes":
            if not labels.size or labels.size % len(graph):
                raise RecordError(f"it has {labels.size} label(s) for {len(graph)} nodes")
            labels = labels.reshape(len(graph), -1)
            if len(self.columns) > labels.shape[1] and len(names := self.label_names(record)) == 1:  # one list of all
                self.columns = _column_names(names[0], labels.shape[1])
        name, weight = self.get(record, "id"), self.get(record, "weight")
        known = {*self.used, *self.label_names(record), *self.spellings("split")}
        return Example(
            graph,
            labels=labels,
            label_names=self.columns,
            targets=roots[:wanted],
            weight=1.0 if weight is None else as_measure(weight, "weight"),
            id=None if name is None else node_key(name),
            words=self.words,
            notes=self.notes,
            unread={key: value for key, value in record.items() if key not in known},
        )


def account_for(unread: dict[str, Any]) -> None:
    """A list of something for each node or edge is a part of the graph. Other columns are only named."""
    fields = Fields(unread)
    fields.metadata(*unread)
    for name, value in unread.items():
        if _STRUCTURE.fullmatch(name) and not is_blank(value) and isinstance(unpacked(value), list | bytes):
            leave(name, value)
