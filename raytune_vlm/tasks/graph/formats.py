"""Cuts a source of any graph format into units, whose records are Examples of the split that it asks for."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from raytune_vlm.data import tables
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.settings import fingerprint, plug_in, suggest
from raytune_vlm.tasks.graph import edge_list, folders, molecules, ogb_sets, records, splits, sql, tu
from raytune_vlm.tasks.graph.records import Reader
from raytune_vlm.tasks.graph.sets import LazyUnit, Records, stored_units
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.graph.store import Stored, store

BY_RECORD = {"smiles": records.read_smiles, "table": records.read_table, "node_link": records.read_node_link}
BY_FOLDER = {"tu": tu.parse, "ogb": ogb_sets.parse, "edge_list": edge_list.parse}
_PARSER_VERSION = 1  # raise it when the same files would give other arrays
_PARSED = {"objective", "level", "labels", "use_floats", "split_shares", "split_seed", "frequency_weights"}
_PARSED |= {"node_attributes", "edge_attributes", "node_floats", "edge_floats", "identity_block", "identity_group"}


def _own_format(name: str) -> Callable[[Any], Any] | None:
    """A user's function from a record to the fields of the format `table`."""
    return None if name in BY_RECORD | BY_FOLDER else plug_in(name, BY_RECORD | BY_FOLDER, "format")


def plug_in_source(name: str) -> str | None:
    module = inspect.getmodule(own) if (own := _own_format(name)) else None
    return inspect.getsource(module) if module else None


def units(source: GraphSource, options: GraphOptions, cache: str, labelled: bool) -> Iterator[tables.Unit]:
    for name in source.fields.keys() - records.SPELLINGS.keys():
        raise UserError(f"fields: a graph has no '{name}'; {suggest(name, records.SPELLINGS)}")
    for name in ("node_attributes", "edge_attributes", "node_floats", "edge_floats", "labels"):
        idle = ("tu", "ogb") if name == "labels" else ("tu", "ogb", "smiles", "table")
        if getattr(options, name) and source.format in idle:
            raise UserError(f"graph.{name} cannot go with the format {source.format}, which says itself what they are")
    if source.format in BY_FOLDER:
        return stored_units(source, options, cache, _parse_folder(source, options, cache), labelled)
    return _record_units(source, options, cache, labelled)


def _parse_folder(source: GraphSource, options: GraphOptions, cache: str) -> str:
    pattern = {"tu": tu.FILES, "ogb": ogb_sets.FILES}.get(source.format) or edge_list.files_for(source)
    settings = (
        source.model_dump(include={"format", "fields", "directed", "scheme"}),
        options.model_dump(include=_PARSED),
    )
    key = fingerprint(_PARSER_VERSION, folders.digests(source.path, pattern), settings, ogb_sets.is_directed(source))

    def parse() -> Stored:
        with folders.opened(source.path, pattern) as files:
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
    plain: Iterable[tables.Unit] = (
        sql.table_units(source)
        if source.table
        else (unit for file in tables.find_files(source.path) for unit in tables.units(file, columns))
    )
    key, sides = "", None
    if source.split and source.format == "smiles" and options.split_by == "auto":
        plain = list(plain)
        key = fingerprint(_PARSER_VERSION, [(u.first, u.digest) for u in plain], source.fields, options.split_shares)
        sides = store(cache, key, functools.partial(_by_scaffold, plain, reader)).arrays["sides"]
    for at, unit in enumerate(plain):
        own = None if sides is None else dict(sides[slice(*sides[:, 0].searchsorted([at, at + 1])), 1:].tolist())
        read = functools.partial(_read, unit, source, options, labelled, own)
        yield LazyUnit(unit.file, unit.first, unit.digest + key, records=read)


def _by_scaffold(plain: Iterable[tables.Unit], reader: Reader) -> Stored:
    """[molecules, (unit, position, side)]."""
    places, scaffolds = [], []
    for at, unit in enumerate(plain):
        for position, record in unit.read():
            with suppress(RecordError):
                if reader.get(fields := records.named(record), "split") is None:
                    scaffolds.append(molecules.scaffold(reader.need(fields, "smiles")))
                    places.append((at, position))
    sides = splits.by_group(scaffolds, reader.options)
    return Stored({"sides": np.column_stack([np.array(places, np.int64).reshape(-1, 2), sides])})


def _split_of(record: Any, reader: Reader, side: int | None) -> str:
    """What is too broken to have a side counts as training data, and so is rejected once."""
    if not isinstance(record, dict):
        return "train"
    fields = records.named(record)
    about = fields | (records.named(fields["graph"]) if isinstance(fields.get("graph"), dict) else {})
    if any(name in about for name in reader.spellings("split")):
        return splits.split_name(reader.get(about, "split") or "")
    if side is None:
        content = reader.get(fields, "smiles") or json.dumps(fields, sort_keys=True, default=repr)
        side = splits.by_content(str(content), reader.options)
    return splits.SPLITS[side]


def _read(
    unit: tables.Unit, source: GraphSource, options: GraphOptions, labelled: bool, sides: Mapping[int, int] | None
) -> Records:
    own, wanted = _own_format(source.format), source.split and splits.split_name(source.split)
    for position, record in unit.read():
        reader = Reader(source, options, labelled)
        split = wanted and _split_of(record, reader, None if sides is None else sides.get(position, 0))
        if wanted and (split or "train") != wanted:
            continue
        try:
            if isinstance(record, RecordError):
                raise record
            if split == "":
                raise RecordError("its 'split' is empty")
            fields = records.named(own(record) if own else record)
            yield position, BY_RECORD.get(source.format, records.read_table)(fields, reader)
        except RecordError as error:
            yield position, error
