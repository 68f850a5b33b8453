"""The formats with a graph in each record: `smiles`, `table` and `node_link`."""

import base64
from typing import Any

import numpy as np

from raytune_vlm.data.tables import field_name
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.graph.graph import LIMIT, MISSING, Example, as_number, make_graph
from raytune_vlm.tasks.graph.readers import descriptors
from raytune_vlm.tasks.graph.readers.fields import Item, Reader, named, node_key, spread, unpacked, with_graph_fields
from raytune_vlm.tasks.graph.readers.molecules import molecule_graph


def read_smiles(record: Item, reader: Reader) -> Example:
    graph = molecule_graph(reader.need(record, "smiles"))
    roots = _whole(_array(reader.get(record, "root"), "root"), "root").ravel().tolist()
    if wanted := descriptors.chosen(*reader.options.descriptors):
        labels: np.ndarray | None = descriptors.compute(reader.need(record, "smiles"), wanted)
        reader.columns = list(wanted)
    else:
        labels = reader.labels([record])
    example = reader.example(record, graph, labels, roots)
    example.molecule = True
    return example


def _array(value: Any, name: str) -> np.ndarray:
    """From a list, its JSON, or URL-safe base64 of little-endian int64."""
    value = unpacked(value)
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
    spelled = text.isascii() and text.replace("-", "A").replace("_", "A").isalnum()
    return spelled and len(text) > 0 and 3 * len(text) // 4 % 8 == 0 and as_number(text) is None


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
    return isinstance(label, bytes) or (_is_base64(label) and not isinstance(unpacked(edges), list))


def read_node_link(record: Item, reader: Reader) -> Example:
    """What networkx's `node_link_data` writes."""
    about = with_graph_fields(record)
    lists = unpacked(reader.need(record, "nodes")), unpacked(reader.get(record, "edges")) or []
    if not all(isinstance(items, list) for items in lists):
        raise RecordError("its 'nodes' and 'edges' must be lists")
    nodes, edges = ([named(item) for item in items] for items in lists)
    places = {node_key(node.get(reader.spellings("id")[0], at)): at for at, node in enumerate(nodes)}
    if len(places) < len(nodes):
        raise RecordError("two of its nodes have the same id")
    try:
        ends = [places[node_key(reader.need(edge, end))] for edge in edges for end in ("source", "target")]
        roots = [places[node_key(root)] for root in spread(reader.get(about, "root")) if root is not None]
    except KeyError as error:
        raise RecordError(f"it names the node {error}, which is not among its nodes") from None
    each = reader.options.level == "all_nodes"
    hidden = reader.label_names({key for node in nodes for key in node}) if each else []
    parts = reader.attributes("node", nodes, [reader.spellings("id")[0], *hidden])
    parts |= reader.attributes("edge", edges, ["key", *reader.spellings("source"), *reader.spellings("target")])
    directed = as_number(record.get("directed")) == 1 if reader.source.directed is None else reader.source.directed
    reader.used |= {"graph", "directed", "multigraph"}
    graph = make_graph(len(nodes), np.array(ends), directed, as_number(record.get("multigraph")) == 1, **parts)
    return reader.example(about, graph, reader.labels(nodes if each else [about]), roots)
