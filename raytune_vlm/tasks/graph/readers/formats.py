"""Cuts a source of any graph format into units, whose records are Examples of the split that it asks for."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raytune_vlm.data import compression, tables
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import fingerprint, plug_in
from raytune_vlm.tasks.graph.cache.store import Stored, open_stored, store
from raytune_vlm.tasks.graph.graph import Example, has_decimal_comma
from raytune_vlm.tasks.graph.readers import (
    descriptors,
    edge_list,
    folders,
    molecules,
    ogb_sets,
    records,
    splits,
    sql,
    tu,
)
from raytune_vlm.tasks.graph.readers.fields import SPELLINGS, Reader, as_spelt, matching, named, with_graph_fields
from raytune_vlm.tasks.graph.readers.sets import LazyUnit, Records, stored_units
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.sources import check_fields, source_units

BY_RECORD = {"smiles": records.read_smiles, "table": records.read_table, "node_link": records.read_node_link}
BY_FOLDER = {"tu": tu.parse, "ogb": ogb_sets.parse, "edge_list": edge_list.parse}
FORMATS = BY_RECORD | BY_FOLDER
_PARSER_VERSION = 1  # raise it when the same files would give other arrays
_PARSED = {"objective", "level", "labels", "use_floats", "split_shares", "split_seed", "frequency_weights"}
_PARSED |= {"node_attributes", "edge_attributes", "node_floats", "edge_floats", "identity_block", "identity_group"}
_PARSED |= {"ranked_edges"}
_FORMATS_OF = {  # options, and the only formats on which they act
    "node_attributes edge_attributes node_floats edge_floats": ("node_link", "edge_list"),
    "neighbours identity_block identity_group negative_sampling frequency_weights": ("ogb", "edge_list"),
    "ranked_edges": ("ogb",),
    "descriptors": ("smiles",),
}


def _own_format(name: str) -> Callable[[Any], Any] | None:
    """A user's function from a record to the fields of the format `table`."""
    return None if name in FORMATS else plug_in(name, FORMATS, "format")


def check_source(source: GraphSource, options: GraphOptions) -> None:
    _own_format(source.format)  # an unknown format is named before anything else about the source
    check_fields(source.fields, SPELLINGS, source.format)
    for names, formats in _FORMATS_OF.items():
        for name in names.split() if source.format not in formats else ():
            if getattr(options, name) != GraphOptions.model_fields[name].default:
                own = f"format{'s' * (len(formats) > 1)} {' and '.join(formats)}"
                raise UserError(f"graph.{name} is for the {own}, not for {source.format}")
    if options.labels and source.format in ("tu", "ogb"):
        raise UserError(
            f"graph.labels cannot go with the format {source.format}, whose labels have a file to themselves"
        )
    if options.split_by == "random" and source.format == "ogb":
        raise UserError("graph.split_by cannot go with the format ogb, which has splits of its own; see `scheme`")
    if options.negatives > 1 and options.loss != "auc" and source.format not in BY_FOLDER:
        raise UserError(f"graph.negatives is for one large graph, and {source.format} has a graph in each record")
    if source.dataset and (source.table or source.format in BY_FOLDER):
        raise UserError(
            f"{source.path}: `dataset` is for tables with a graph in each record; download it and give `path`"
        )


def units(source: GraphSource, options: GraphOptions, cache: str, labelled: bool) -> Iterator[tables.Unit]:
    check_source(source, options)
    if source.format in BY_FOLDER:
        key = _parse_folder(source, options, cache)
        return stored_units(source, options, cache, key, labelled, functools.partial(_set_names, source, cache, key))
    return _record_units(source, options, cache, labelled)


def _set_names(source: GraphSource, cache: str, key: str) -> Sequence[str]:
    return ogb_sets.label_names(source) if source.format == "ogb" else open_stored(cache, key).about.get("labels", ())


def _parse_folder(source: GraphSource, options: GraphOptions, cache: str) -> str:
    pattern = {"tu": tu.FILES, "ogb": ogb_sets.FILES}.get(source.format) or edge_list.files_for(source)
    settings = (
        source.model_dump(include={"format", "fields", "directed", "scheme"}),
        options.for_key(include=_PARSED),
    )
    directed = source.format == "ogb" and ogb_sets.is_directed(source)
    digests = folders.digests(source.path, pattern)
    key = fingerprint(_PARSER_VERSION, digests, settings, directed)

    def parse() -> Stored:
        with folders.unchanged(source.path, pattern, digests), folders.opened(source.path, pattern) as files:
            try:
                return BY_FOLDER[source.format](files, source, options)
            except RecordError as error:  # the one graph is no record that could be left out
                raise UserError(f"{source.path}: {error}") from None

    store(cache, key, parse)
    return key


def _record_units(source: GraphSource, options: GraphOptions, cache: str, labelled: bool) -> Iterator[tables.Unit]:
    reader = Reader(source, options, labelled)
    wanted = {"smiles": ["smiles"], "table": ["edge_index", "edges"], "node_link": ["nodes"]}.get(source.format)
    columns = [[spelling for name in wanted for spelling in reader.spellings(name)]] if wanted else []
    if source.format == "smiles":
        molecules.rdkit()
        descriptors.chosen(*options.descriptors)
    # As stored: a class is its number, and a null keeps an attribute's column in a graph that lacks it.
    if source.table:
        whole: Iterable[tables.Unit] = sql.table_units(source)
    elif source.format == "smiles" and compression.suffix(source.path) in molecules.LISTS:
        whole = tables.inline_units(source.path, molecules.listed(source.path, reader.spellings("smiles")))
    else:
        whole = source_units(source, columns, as_stored=True)
    key, sides = "", None
    if source.split and source.format == "smiles" and options.split_by == "auto":
        whole = list(whole)
        key = fingerprint(_PARSER_VERSION, [(u.first, u.digest) for u in whole], source.fields, options.split_shares)
        sides = store(cache, key, functools.partial(_by_scaffold, whole, reader)).arrays["sides"]
    for at, unit in enumerate(whole):
        own = None if sides is None else dict(sides[slice(*sides[:, 0].searchsorted([at, at + 1])), 1:].tolist())
        read = functools.partial(_read, unit, source, options, labelled, own)
        names = functools.partial(_record_names, unit, source, options)
        yield LazyUnit(unit.file, unit.first, unit.digest + key, records=read, label_names=names, count=unit.count)


def _record_names(unit: tables.Unit, source: GraphSource, options: GraphOptions) -> Sequence[str]:
    """Those of the first usable record, whatever its split."""
    found = (one for _, one in _read(unit, source.model_copy(update={"split": None}), options, True, None))
    for example in (one for one in found if isinstance(one, Example) and one.label_names):
        inner = about if isinstance(about := example.fields.get("graph"), dict) else {}
        return as_spelt(example.label_names, [*options.labels, *example.fields, *inner])
    return ()


def _by_scaffold(whole: Iterable[tables.Unit], reader: Reader) -> Stored:
    """[molecules, (unit, position, side)]."""
    places, scaffolds = [], []
    for at, unit in enumerate(whole):
        for position, record in unit.read():
            with suppress(RecordError):
                if reader.get(fields := named(record), "split") is None:
                    scaffolds.append(molecules.scaffold(reader.need(fields, "smiles")))
                    places.append((at, position))
    sides = splits.by_group(scaffolds, reader.options)
    return Stored({"sides": np.column_stack([np.array(places, np.int64).reshape(-1, 2), sides])})


def _split_of(record: Any, reader: Reader, side: int | None) -> str:
    """What is too broken to have a side counts as training data, and so is rejected once."""
    if not isinstance(record, dict):
        return "train"
    fields = named(record)
    about = with_graph_fields(fields)
    if any(name in about for name in reader.spellings("split")):
        return "" if (own := reader.get(about, "split")) is None else splits.split_name(own)
    if side is None:
        filled = {name: value for name, value in fields.items() if value is not None}
        content = reader.get(fields, "smiles") or json.dumps(filled, sort_keys=True, default=repr)
        side = splits.by_content(str(content), reader.options)
    return splits.SPLITS[side]


def _fields(unit: tables.Unit, source: GraphSource, options: GraphOptions) -> Iterable[tuple[int, Any, Any]]:
    """Each record's position, itself and its fields. A label that only its neighbours have is blank, as in a CSV."""
    own = _own_format(source.format)

    def convert(record: Any) -> Any:
        try:
            return record if isinstance(record, RecordError) else named(own(record) if own else record)
        except RecordError as error:
            return error

    rows = ((position, record, convert(record)) for position, record in unit.read())
    if compression.suffix(unit.file) in (".parquet", ".arrow") or not options.labels:  # these have every field
        return rows
    listed = list(rows)
    keys = {key for *_, record in listed if isinstance(record, dict) for key in record}
    blanks = dict.fromkeys(name for name in matching(options.labels, keys) if name in keys)
    return [(at, given, blanks | one if isinstance(one, dict) else one) for at, given, one in listed]


def _has_decimal_commas(unit: tables.Unit, reader: Reader) -> bool:
    """Whether a spreadsheet's labels have any. Then a point among them may set thousands apart."""
    if reader.options.objective != "regression" or compression.suffix(unit.file) not in (".csv", ".tsv"):
        return False
    rows = (record for _, record in unit.read() if isinstance(record, dict))
    return any(has_decimal_comma(row.get(name)) for row in rows for name in reader.label_names(row))


def _read(
    unit: tables.Unit, source: GraphSource, options: GraphOptions, labelled: bool, sides: Mapping[int, int] | None
) -> Records:
    wanted = source.split and splits.split_name(source.split)
    commas = _has_decimal_commas(unit, Reader(source, options, labelled))
    for position, original, record in _fields(unit, source, options):
        reader = Reader(source, options, labelled, decimal_commas=commas)
        split = wanted and _split_of(record, reader, None if sides is None else sides.get(position, 0))
        if wanted and (split or "train") != wanted:
            continue
        try:
            if isinstance(record, RecordError):
                raise record
            if split == "":
                raise RecordError("its 'split' is empty")
            example = BY_RECORD.get(source.format, records.read_table)(record, reader)
            example.fields = original if isinstance(original, dict) else {}
            yield position, example
        except RecordError as error:
            yield position, error
