"""The fit pass: what the training shards say of attributes and labels. It is saved beside the weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data.shards import SampleSet, Shard, read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.graph.graph import Graph, from_columns, words_by_code
from raytune_vlm.tasks.graph.labels import Labels
from raytune_vlm.tasks.graph.molecules import ATOM_SIZES, BOND_SIZES
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.store import FOLDER, open_stored
from raytune_vlm.tasks.graph.vocabulary import KINDS, Vocabulary

VERSION = 1
FILE, VOCABULARY_FILE = "graph.json", "vocabulary.txt"
MAX_TOKENS, MAX_CLASSES = 1_000_000, 10_000
_PARTS = ("node_values", "edge_values", "node_floats", "edge_floats")
_WIDTHS = ("categorical node", "categorical edge", "continuous node", "continuous edge", "label")
_FIXED = {"tokens", "scope", "scope_base", "shared_vocabulary", "use_floats", "identity_block", "identity_group"}


@dataclass(frozen=True)
class Fitted:
    vocabulary: Vocabulary
    widths: list[int]  # as a Graph's
    scales: list[float]  # what each continuous attribute is divided by
    options: dict[str, Any]  # those that the vocabulary and the weights depend on
    labels: Labels | None = None

    def files(self) -> dict[str, Any]:
        about = {**vars(self), "vocabulary": fingerprint(self.vocabulary.tokens)}
        return {"version": VERSION, **about, "labels": self.labels and self.labels.model_dump()}

    def write(self, folder: str) -> None:
        storage.write(storage.join(folder, VOCABULARY_FILE), self.vocabulary.to_text().encode())
        storage.write_json(storage.join(folder, FILE), self.files())

    @classmethod
    def read(cls, folder: str, options: GraphOptions) -> "Fitted":
        about = storage.read_json(storage.join(folder, FILE))
        if about["version"] > VERSION:
            raise UserError(f"{folder} was written by a later release; upgrade raytune_vlm")
        file = storage.join(folder, VOCABULARY_FILE)
        vocabulary = Vocabulary.from_text(storage.read(file).decode(errors="replace") if storage.exists(file) else "")
        if fingerprint(vocabulary.tokens) != about["vocabulary"]:
            raise UserError(f"{file} is missing, or is not the vocabulary that the model was trained with")
        if changed := [f"graph.{k}: {v}" for k, v in about["options"].items() if getattr(options, k) != v]:
            raise UserError(f"the model in {folder} needs {', '.join(changed)}")
        labels = about["labels"] and Labels(**about["labels"])
        return cls(vocabulary, about["widths"], about["scales"], about["options"], labels)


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
        for part, name in enumerate(_PARTS):
            tables = {record: table for record, graph in graphs.items() if len(table := getattr(graph, name))}
            widths = {f"{part} {table.shape[1]}": record for record, table in reversed(tables.items())}
            self.widths |= widths
            if len(widths) == 1:
                whole = np.concatenate(list(tables.values())) if len(tables) > 1 else next(iter(tables.values()))
                found = map(np.unique, whole.T) if part < 2 else np.maximum(whole.max(0), -whole.min(0))[:, None]
                self.values |= {f"{part} {column}": values.tolist() for column, values in enumerate(found)}


def row_labels(row: Mapping[str, Any], options: GraphOptions) -> np.ndarray:
    """[items, columns]; without columns where the row has no labels."""
    return np.array(row["labels"], float).reshape(row["shape"][0] if options.level == "all_nodes" else 1, -1)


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

    def kept(key: Any, make: Any, *arguments: Any) -> Survey:
        uri = storage.join(cache, FOLDER, "surveys", f"{fingerprint(key, options.objective, options.level)}.json")
        if (known := storage.read_json(uri)) is None:
            storage.write_json(uri, known := asdict(make(*arguments)))
        return Survey(**known)

    def of_large(key: str) -> Survey:
        from raytune_vlm.tasks.graph.large import open_large

        survey = Survey(words=list(open_stored(cache, key).words.values()))
        survey.add_graphs({"of the large graph": open_large(cache, key).graph})
        return survey

    shards = [shard for one in sets for shard in one.shards]
    found = [kept([storage.name(s.uri), s.keep and s.keep.hex()], _survey_shard, s, options) for s in shards]
    return found + [kept(key, of_large, key) for key in sorted({key for one in found for key in one.large})]


def settle_widths(found: Sequence[Survey], expected: Sequence[int | None], whose: str) -> list[int]:
    """The number of each kind of column. Every record must have the same, and the `expected` where one is."""
    widths = [(width, whose) for width in expected]
    for key, record in (pair for survey in found for pair in survey.widths.items()):
        (part, width), name = map(int, key.split()), f"the record {record.partition(chr(0))[0]}"
        if widths[part][0] is None:
            widths[part] = width, name
        elif widths[part][0] != width:
            raise UserError(
                f"{name} has {width} {_WIDTHS[part]} column(s), but {widths[part][1]} has {widths[part][0]}"
            )
    return [width or 0 for width, _ in widths]


def _values(found: Sequence[Survey], part: int, width: int) -> Iterator[set[Any]]:
    return ({value for one in found for value in one.values.get(f"{part} {column}", ())} for column in range(width))


def _words(found: Sequence[Survey]) -> dict[int, str]:
    return words_by_code(word for one in found for word in one.words)


def fit_tokens(found: Sequence[Survey], options: GraphOptions) -> Fitted:
    widths = settle_widths(found, [None] * 5, "")[:4]
    seen = {kind: list(_values(found, part, widths[part])) for part, kind in enumerate(KINDS)}
    if any(one.molecules for one in found):  # every category, so that a pre-trained model suits any molecule
        for kind, sizes in zip(KINDS, (ATOM_SIZES, BOND_SIZES), strict=True):
            seen[kind] = [values | set(range(size)) for values, size in zip(seen[kind], sizes, strict=False)]
    if sum(len(values) for columns in seen.values() for values in columns) > MAX_TOKENS:
        raise UserError(f"the attributes have over {MAX_TOKENS:,} distinct values; give measurements as floats")
    scales = [max(values) or 1.0 for part in (2, 3) for values in _values(found, part, widths[part])]
    return Fitted(
        Vocabulary.of(options, widths, seen, _words(found)), widths, scales, options.model_dump(include=_FIXED)
    )


def fit_labels(found: Sequence[Survey], options: GraphOptions) -> Labels:
    columns = settle_widths(found, [None] * 5, "")[4]
    if options.objective == "clustering":
        return Labels(kind="clustering", columns=1, outputs=max(one.clusters for one in found))
    if options.objective == "regression":
        counts, means, squares = np.array([one.moments for one in found if one.moments]).transpose(2, 0, 1)
        total = counts.sum(0).clip(1)
        mean = (counts * means).sum(0) / total
        deviation = np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)
        spread = np.where(deviation > 1e-12 * np.abs(mean), deviation, 1).tolist()
        return Labels(kind="regression", columns=columns, outputs=columns, mean=mean.tolist(), deviation=spread)
    if columns > 1:
        return Labels(kind="multi", columns=columns, outputs=columns)
    words = _words(found)
    named = [words.get(code, code) for code in {int(code) for one in found for code in one.classes}]
    if not 2 <= len(named) <= MAX_CLASSES:
        raise UserError(f"the training labels have {len(named)} class(es); there must be 2 to {MAX_CLASSES:,}")
    if len({type(name) for name in named}) > 1 or len({str(name).lower() for name in named}) < len(named):
        shown = f"{', '.join(sorted(map(str, named))):.200}"
        raise UserError(
            f"the classes mix numbers with words, or differ only in case ({shown}); a missing label is blank"
        )
    classes = sorted(named, key=lambda name: (isinstance(name, str), name))
    return Labels(kind="single", columns=1, outputs=len(classes), classes=classes)
