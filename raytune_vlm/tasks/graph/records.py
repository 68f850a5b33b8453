"""The formats with a graph in each record: `smiles`, `table` and `node_link`."""

import base64
import fnmatch
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm.data.tables import field_name
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.graph.graph import LIMIT, MISSING, Example, as_number, category, make_graph
from raytune_vlm.tasks.graph.molecules import molecule_graph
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
LABELS = ("label", "y", "target")
Item = Mapping[str, Any]


def named(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise RecordError(f"{record!r:.60} is not an object with named fields")
    return {field_name(key): value for key, value in record.items()}


def matching(patterns: Sequence[str], keys: Collection[str]) -> list[str]:
    """A name stands for itself, there or not; a pattern with `*` for the keys it matches, in alphabetical order."""
    found = (sorted(fnmatch.filter(keys, name)) if "*" in name else [name] for name in map(field_name, patterns))
    return list(dict.fromkeys(name for names in found for name in names))


def _unpacked(value: Any) -> Any:
    """A list that a table's cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise RecordError(f"{value!r:.40} is not a list in JSON") from None
    return value


def _spread(value: Any) -> list[Any]:
    value = _unpacked(value)
    return [item for part in value for item in _spread(part)] if isinstance(value, list) else [value]


def _number(value: Any, what: str) -> float:
    if (found := as_number(value)) is None:
        raise RecordError(f"its {what} {value!r:.40} is not a number such as 1234.5")
    return found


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

    def spellings(self, name: str) -> Sequence[str]:
        return [field_name(self.source.fields[name])] if name in self.source.fields else SPELLINGS[name]

    def get(self, item: Item, name: str) -> Any:
        return next((item[key] for key in self.spellings(name) if item.get(key) not in (None, "")), None)

    def need(self, item: Item, name: str) -> Any:
        if (value := self.get(item, name)) is None:
            there = any(key in item for key in self.spellings(name))
            raise RecordError(f"its '{name}' is empty" if there else f"it has no '{name}', only {', '.join(item):.200}")
        return value

    def label_names(self, keys: Collection[str]) -> list[str]:
        """A pattern that matches nothing stays as it is, and so is missed by name."""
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
        rows = [[self.label(value) for name in names for value in _spread(item.get(name))] for item in items]
        width = max(map(len, rows))
        rows = [[np.nan] * width if np.isnan(row).all() else row for row in rows]
        if any(len(row) != width for row in rows):
            raise RecordError("its labels are lists of different lengths")
        return np.array(rows, float) if self.labelled or not np.isnan(rows).all() else None

    def label(self, value: Any) -> float:
        found = _number(value, "label") if self.options.objective == "regression" else as_number(value)
        small = found is not None and (self.options.objective == "regression" or not abs(found) >= LIMIT)
        return found if found is not None and small else category(value, self.words)

    def attributes(self, kind: str, items: Sequence[Item], taken: Collection[str]) -> dict[str, np.ndarray]:
        """The attributes that the recipe names, of nodes or of edges. `taken` are fields with another use."""
        keys, parts = {key for item in items for key in item} - {*taken}, {}
        left = set(keys)
        for part, option in (("values", f"{kind}_attributes"), ("floats", f"{kind}_floats")):
            names = matching(getattr(self.options, option), keys)
            left -= {*names}
            cells = [[value for name in names for value in _spread(item.get(name))] for item in items]
            if len(set(map(len, cells))) > 1:
                raise RecordError(f"graph.{option} gives its {kind}s different numbers of values")
            rows = [
                [category(v, self.words) if part == "values" else _number(v, "attribute") for v in r] for r in cells
            ]
            parts[f"{kind}_{part}"] = np.array(rows).reshape(len(items), -1 if items and rows[0] else 0)
        if left:
            fields = f"{', '.join(sorted(left)):.100}"
            self.notes.append(f"have {kind} fields that graph.{kind}_attributes and {kind}_floats omit: {fields}")
        return parts

    def example(self, record: Item, graph: Any, labels: np.ndarray | None, roots: Sequence[int] = ()) -> Example:
        wanted = {"node": 1, "edge": 2}.get(self.options.level, 0)
        if wanted and (len(roots) != wanted or not all(0 <= root < len(graph) for root in roots)):
            raise RecordError(f"at level {self.options.level}, its 'root' must name {wanted} of its nodes")
        if labels is not None and self.options.level == "all_nodes":
            if not labels.size or labels.size % len(graph):
                raise RecordError(f"it has {labels.size} label(s) for {len(graph)} nodes")
            labels = labels.reshape(len(graph), -1)
        name, weight = self.get(record, "id"), self.get(record, "weight")
        return Example(
            graph,
            labels=labels,
            targets=roots[:wanted],
            weight=1.0 if weight is None else _number(weight, "weight"),
            id=None if name is None else node_key(name).encode(errors="replace").decode(),
            words=self.words,
            notes=self.notes,
        )


def read_smiles(record: Item, reader: Reader) -> Example:
    graph = molecule_graph(reader.need(record, "smiles"))
    roots = _whole(_array(reader.get(record, "root"), "root"), "root").ravel().tolist()
    example = reader.example(record, graph, reader.labels([record]), roots)
    example.molecule = True
    return example


def _array(value: Any, name: str) -> np.ndarray:
    """From a list, its JSON, or URL-safe base64 of little-endian int64."""
    value = _unpacked(value)
    try:
        if isinstance(value, str) and (len(value) < 11 or not _is_base64(value)):
            value = float(value)
        elif isinstance(value, str):
            value = base64.urlsafe_b64decode(value + "==")
        return (
            np.frombuffer(value, "<i8") if isinstance(value, bytes) else np.array([] if value is None else value, float)
        )
    except (ValueError, TypeError, OverflowError):
        raise RecordError(f"its '{name}' is not a list of numbers, of equally long lists, or base64 of int64") from None


def _is_base64(value: Any) -> bool:
    text = value.rstrip("=") if isinstance(value, str) else ""
    plain = text.isascii() and text.replace("-", "A").replace("_", "A").isalnum()
    return plain and len(text) > 0 and 3 * len(text) // 4 % 8 == 0 and as_number(text) is None


def _whole(array: np.ndarray, name: str, hint: str = "") -> np.ndarray:
    array = np.where(np.isnan(array), MISSING, array)
    if (array != array.round()).any() or (array >= LIMIT).any() or (array < MISSING).any():
        raise RecordError(f"its '{name}' must hold whole numbers below 2^40{hint}")
    return array.astype(np.int64)


def read_table(record: Item, reader: Reader) -> Example:
    """The fields of a PyG graph."""

    def array(name: str) -> np.ndarray:
        return _array(reader.get(record, name), name)

    def by_item(name: str, count: int) -> np.ndarray | None:
        if not (found := array(name)).size:
            return None
        if found.size % max(count, 1) or not count or (found.ndim > 1 and len(found) != count):
            raise RecordError(f"its '{name}' has the shape {list(found.shape)}, where {count} rows are expected")
        hint = f"; for measurements, give it as {'node' if name == 'x' else 'edge'}_floats in `fields`"
        return (found if "floats" in name else _whole(found, name, hint)).reshape(count, -1)

    form = next((name for name in ("edge_index", "edges") if any(key in record for key in reader.spellings(name))), "")
    form = form or reader.need(record, "edge_index")
    ends = _whole(array(form), form)
    if ends.size % 2 or (ends.size and ends.ndim > 1 and ends.shape[0 if form == "edge_index" else 1] != 2):
        raise RecordError("'edge_index' must be two lists of nodes, and 'edges' a list of pairs")
    edges = ends.reshape(2, -1).T if form == "edge_index" else ends.reshape(-1, 2)
    counts = _whole(array("num_nodes"), "num_nodes").ravel().tolist()
    counts += [len(found) for name in ("x", "node_floats") if (found := array(name)).ndim > 1]
    if not counts and (array("x").size or array("node_floats").size):
        reader.notes.append("have flat node attributes but no num_nodes, so their last node must have an edge")
    count = counts[0] if counts else int(edges.max(initial=-1)) + 1
    if count > reader.options.scope:
        raise RecordError(f"it has {count} nodes, above graph.scope ({reader.options.scope})")
    renamed = {field_name(name) for key, name in reader.source.fields.items() if key.endswith("floats")}
    parts = {
        "node_values": None if renamed & {*reader.spellings("x")} else by_item("x", count),
        "edge_values": None if renamed & {*reader.spellings("edge_attr")} else by_item("edge_attr", len(edges)),
        "node_floats": by_item("node_floats", count),
        "edge_floats": by_item("edge_floats", len(edges)),
    }
    graph = make_graph(count, edges, reader.source.directed is not False, False, **parts)
    packed = (name for name in reader.label_names(record) if _is_packed(record.get(name), record.get(form)))
    labels = reader.labels([{**record, **{name: _array(record[name], name).tolist() for name in packed}}])
    return reader.example(record, graph, labels, _whole(array("root"), "root").ravel().tolist())


def _is_packed(label: Any, edges: Any) -> bool:
    """A class's name can look like base64, so a label is taken for it only where the edges are no list."""
    return isinstance(label, bytes) or (_is_base64(label) and not isinstance(_unpacked(edges), list))


def read_node_link(record: Item, reader: Reader) -> Example:
    """What networkx's `node_link_data` writes."""
    about = {**record, **(named(record["graph"]) if isinstance(record.get("graph"), dict) else {})}
    lists = _unpacked(reader.need(record, "nodes")), _unpacked(reader.get(record, "edges")) or []
    if not all(isinstance(items, list) for items in lists):
        raise RecordError("its 'nodes' and 'edges' must be lists")
    nodes, edges = ([named(item) for item in items] for items in lists)
    places = {node_key(node.get(reader.spellings("id")[0], at)): at for at, node in enumerate(nodes)}
    if len(places) < len(nodes):
        raise RecordError("two of its nodes have the same id")
    try:
        ends = [places[node_key(reader.need(edge, end))] for edge in edges for end in ("source", "target")]
        roots = [places[node_key(root)] for root in _spread(reader.get(about, "root")) if root is not None]
    except KeyError as error:
        raise RecordError(f"it names the node {error}, which is not among its nodes") from None
    each = reader.options.level == "all_nodes"
    hidden = reader.label_names({key for node in nodes for key in node}) if each else []
    parts = reader.attributes("node", nodes, [reader.spellings("id")[0], *hidden])
    parts |= reader.attributes("edge", edges, ["key", *reader.spellings("source"), *reader.spellings("target")])
    directed = as_number(record.get("directed")) == 1 if reader.source.directed is None else reader.source.directed
    graph = make_graph(len(nodes), np.array(ends), directed, as_number(record.get("multigraph")) == 1, **parts)
    return reader.example(about, graph, reader.labels(nodes if each else [about]), roots)
