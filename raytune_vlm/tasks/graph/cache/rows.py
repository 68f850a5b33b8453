"""A record's rows in a shard."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raytune_vlm.data.shards import Row, Shard, number, read_rows
from raytune_vlm.errors import RecordError
from raytune_vlm.tasks.graph.graph import MISSING, PARTS, Example, Graph, make_graph, to_columns
from raytune_vlm.tasks.graph.labels import check_labels
from raytune_vlm.tasks.graph.settings import GraphOptions

_GRAPH = {"shape": pa.list_(pa.int32()), "integers": pa.binary(), "floats": pa.binary(), "large": pa.string()}
# With a `draw` above 0, the row stands for a negative pair that is drawn at each visit.
_PLACE = {"targets": pa.list_(pa.int64()), "relation": pa.int64(), "draw": pa.int32(), "query": pa.int64()}
_LABELS = {"labels": pa.list_(pa.float64()), "weight": pa.float64()}
SCHEMA = pa.schema(_GRAPH | _PLACE | _LABELS | {"words": pa.list_(pa.string()), "molecule": pa.bool_()})


def make_rows(record: Example, options: GraphOptions, cache: str, labelled: bool) -> list[Row]:
    """The record's own row, and one for each negative pair that training draws beside it."""
    labels = None if options.pretrains else record.labels
    check_labels(labels, options, labelled and not options.pretrains)
    if not 0 <= record.weight < np.inf:
        raise RecordError(f"its weight is {record.weight}, not a number from 0 up")
    graph, columns, size = _measure(record, options, cache)
    about = json.dumps([columns["shape"], list(record.targets), record.relation]).encode()
    group = hashlib.sha256(about + columns["integers"] + columns["floats"]).hexdigest()
    columns |= {name: getattr(record, name) for name in ("large", "relation", "query", "weight", "molecule")}
    columns |= {"targets": list(record.targets), "words": sorted(record.words.values()), "draw": 0}
    columns["labels"] = [] if labels is None else labels.ravel().tolist()
    kinds = [{}, *({"draw": draw + 1, "labels": [0.0]} for draw in range(record.negatives))]
    notes = [*record.notes]
    if not options.type_slot and not graph.two_way.all():
        notes.append("have one-way edges, whose direction is lost without graph.type_slot")
    return [Row(columns | kind, size, group, id=record.id, notes=notes) for kind in kinds]


def _measure(record: Example, options: GraphOptions, cache: str) -> tuple[Graph, dict[str, Any], int]:
    """The graph, its columns, and the most positions that it can take. A subgraph is that of one draw."""
    from raytune_vlm.tasks.graph.cache.large import open_large
    from raytune_vlm.tasks.graph.tokenising.tokens import most_positions
    from raytune_vlm.tasks.graph.tokenising.walks import eulerise

    if (graph := record.graph) is None:
        rng = np.random.default_rng(record.targets)
        graph, _, _, size = open_large(cache, record.large).subgraph(record.targets, options, rng)
        return graph, {"shape": [], "integers": b"", "floats": b""}, size
    if len(graph) > options.scope:
        raise RecordError(f"it has {len(graph)} nodes, above graph.scope ({options.scope})")
    if len(graph.edges) > options.max_length:
        raise RecordError(f"it has {len(graph.edges)} edges, above graph.max_length ({options.max_length})")
    if not options.use_floats:
        graph = graph.without_floats()
    doubled, steps = eulerise(graph)
    if (size := most_positions(graph, doubled, steps, options)) > options.max_length:
        raise RecordError(f"its walk can take {size} positions, above graph.max_length ({options.max_length})")
    return graph, to_columns(graph, doubled), size


def row_labels(row: Mapping[str, Any], options: GraphOptions) -> np.ndarray:
    """[items, columns]; without columns where the row has no labels."""
    return np.array(row["labels"], float).reshape(row["shape"][0] if options.level == "all_nodes" else 1, -1)


def filler_row(widths: Sequence[int]) -> dict[str, Any]:
    """A triangle with blank attributes and no label."""
    parts = {name: np.full((3, n), MISSING if "values" in name else 1) for name, n in zip(PARTS, widths, strict=True)}
    graph = make_graph(3, np.array([[0, 1], [1, 2], [2, 0]]), True, False, **parts)
    row = {"large": "", "targets": [], "relation": MISSING, "labels": [], "weight": 1.0}
    return row | to_columns(graph, np.zeros(3, bool))


def subjects(shard: Shard) -> pa.ListArray:
    """The links of a place in a large graph say neither which graph it is, nor that a pair has no order."""
    rows = read_rows(shard.uri, ["links", "large", "targets", "relation"]).take(shard.rows()).to_pylist()
    return pa.array([[_place_key(row)] if row["large"] else row["links"] for row in rows], pa.list_(pa.int64()))


def _place_key(row: Mapping[str, Any]) -> int:
    targets = sorted(row["targets"]) if row["relation"] == MISSING else row["targets"]
    return number(f"{row['large']} {targets} {row['relation']}")
