"""Hands PyTorch Geometric's graphs to a recipe."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytune_vlm import storage
from raytune_vlm.data.tables import UNIT_RECORDS
from raytune_vlm.errors import UserError

_WHOLE, _FLOATS = pa.list_(pa.list_(pa.int64())), pa.list_(pa.list_(pa.float32()))
_ATTRIBUTES = {"x": _WHOLE, "edge_attr": _WHOLE, "node_floats": _FLOATS, "edge_floats": _FLOATS}
_LABELS = {"y": pa.list_(pa.float64()), "root": pa.list_(pa.int64()), "sample_weight": pa.float64()}
_SCHEMA = pa.schema({"num_nodes": pa.int64(), "edge_index": _WHOLE} | _ATTRIBUTES | _LABELS)


def _record(graph: Any) -> dict[str, Any]:
    def array(name: str) -> Any:
        value = getattr(graph, name, None)
        return None if value is None else np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)

    if (ends := array("edge_index")) is None:
        raise UserError(f"expected a torch_geometric.data.Data with an edge_index, not {graph!r:.60}")
    record: dict[str, Any] = {"num_nodes": int(graph.num_nodes), "edge_index": ends.tolist()}
    floats: dict[str, list[np.ndarray]] = {}
    for name, kind in (("x", "node"), ("embed", "node"), ("edge_attr", "edge")):
        if (table := array(name)) is not None and table.size:
            if table.dtype.kind == "f" or name == "embed":
                floats.setdefault(f"{kind}_floats", []).append(table.reshape(len(table), -1))
            else:
                record[name] = table.reshape(len(table), -1).astype(np.int64).tolist()
    record |= {name: np.hstack(tables).tolist() for name, tables in floats.items()}
    for ours, theirs, kind_of in (("y", "y", float), ("root", "root_n_id", int)):
        record[ours] = None if array(theirs) is None else array(theirs).astype(kind_of).ravel().tolist()
    return record | {"sample_weight": None if array("wgt") is None else float(array("wgt").item())}


def from_pyg(graphs: Iterable[Any], path: str | os.PathLike[str], split: str | None = None) -> dict[str, Any]:
    """Write `Data` objects to a Parquet file, and return the source that reads it.

    Integer `x` and `edge_attr` become categories, and floating-point ones raw vectors.
    """
    uri = str(path) if "://" in str(path) else os.path.abspath(path)
    if not storage.name(uri).lower().endswith(".parquet"):
        raise UserError(f"{path}: the file's name must end in .parquet")
    buffer, records = pa.BufferOutputStream(), map(_record, graphs)
    with pq.ParquetWriter(buffer, _SCHEMA) as writer:
        while chunk := list(itertools.islice(records, UNIT_RECORDS)):
            writer.write_table(pa.Table.from_pylist(chunk, _SCHEMA))
    storage.write(uri, buffer.getvalue())
    return {"path": uri, "format": "table", "split": split}
