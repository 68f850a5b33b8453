"""Sums up what each shard and each large graph holds, once, for the fit pass."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.shards import SampleSet, Shard, read_rows
from raytune_vlm.settings import fingerprint
from raytune_vlm.storage import checksums
from raytune_vlm.tasks.graph.cache.rows import row_labels
from raytune_vlm.tasks.graph.cache.store import FOLDER, open_stored
from raytune_vlm.tasks.graph.graph import PARTS, Graph, from_columns
from raytune_vlm.tasks.graph.settings import GraphOptions


@dataclass
class Survey:
    """What some rows hold, in JSON values."""

    widths: dict[str, str] = field(default_factory=dict)  # "part width", and a record that has it
    values: dict[str, list[Any]] = field(default_factory=dict)  # by "part column": categories, or a largest size
    words: list[str] = field(default_factory=list)
    large: list[str] = field(default_factory=list)
    molecules: bool = False
    moments: list[list[float]] = field(default_factory=list)  # of each label column: count, mean, sum of squares
    classes: list[float] = field(default_factory=list)
    clusters: int = 0

    def add_graphs(self, graphs: Mapping[str, Graph]) -> None:
        for part, name in enumerate(PARTS):
            tables = {record: table for record, graph in graphs.items() if len(table := getattr(graph, name))}
            widths = {f"{part} {table.shape[1]}": record for record, table in reversed(tables.items())}
            self.widths |= widths
            if len(widths) == 1:
                whole = np.concatenate(list(tables.values())) if len(tables) > 1 else next(iter(tables.values()))
                found = map(np.unique, whole.T) if part < 2 else np.maximum(whole.max(0), -whole.min(0))[:, None]
                self.values |= {f"{part} {column}": values.tolist() for column, values in enumerate(found)}


def _survey_shard(shard: Shard, options: GraphOptions) -> Survey:
    rows = read_rows(shard.uri).take(shard.rows()).to_pylist()
    survey = Survey(
        words=sorted({word for row in rows for word in row["words"]}),
        large=sorted({row["large"] for row in rows} - {""}),
        molecules=any(row["molecule"] for row in rows),
    )
    survey.add_graphs({f"{row['id']}\0{at}": from_columns(row)[0] for at, row in enumerate(rows) if not row["large"]})
    labelled = [(row["id"], row_labels(row, options)) for row in rows if row["labels"]]
    survey.widths |= (widths := {f"4 {labels.shape[1]}": record for record, labels in reversed(labelled)})
    if len(widths) == 1:
        columns = [c[~np.isnan(c)] for c in np.concatenate([labels for _, labels in labelled]).T]
        survey.moments = [[len(c), c.mean(), c.var() * len(c)] if len(c) else [0, 0, 0] for c in columns]
        if options.objective == "classification":
            survey.classes = np.unique(columns[0]).tolist()
        elif options.objective == "clustering":
            survey.clusters = max(len(np.unique(labels[~np.isnan(labels)])) for _, labels in labelled)
    return survey


def surveys(sets: Sequence[SampleSet], options: GraphOptions, cache: str) -> list[Survey]:
    """One for each shard and each large graph. They are kept in the cache."""

    used: list[str] = []

    def kept(key: Any, make: Any, *arguments: Any) -> Survey:
        uri = storage.join(cache, FOLDER, "surveys-v2", f"{fingerprint(key, options.objective, options.level)}.json")
        used.append(uri)
        if (known := checksums.read_json(uri)) is None:
            checksums.write_json(uri, known := asdict(make(*arguments)))
        return Survey(**known)

    def of_large(key: str) -> Survey:
        from raytune_vlm.tasks.graph.cache.large import open_large

        survey = Survey(words=list(open_stored(cache, key).words.values()))
        survey.add_graphs({"of the large graph": open_large(cache, key).graph})
        return survey

    shards = [shard for one in sets for shard in one.shards]
    found = [kept([storage.name(s.uri), s.keep and s.keep.hex()], _survey_shard, s, options) for s in shards]
    found += [kept(key, of_large, key) for key in sorted({key for one in found for key in one.large})]
    claims.note(*used)
    return found
