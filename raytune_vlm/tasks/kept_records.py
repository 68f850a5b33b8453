"""What a row keeps of its record where a user's reward will read it."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from raytune_vlm.data.shards import SampleSet, read_rows
from raytune_vlm.data.tables import field_name
from raytune_vlm.data.unread import Unread, is_media

VERSION = 1
SCHEMA = pa.schema({"record": pa.string(), "prompt_turns": pa.string()})  # both JSON
_LONGEST_PATH = 4096


def _portable(value: Any, unit: str) -> Any:
    if isinstance(value, dict):
        return {str(key): _portable(inner, unit) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(inner, unit) for inner in value]
    if isinstance(value, str):
        is_file = len(value) > _LONGEST_PATH and " " not in value and is_media(value)
        return None if is_file else value.removeprefix(f"{unit}/")
    return None if isinstance(value, bytes) else value


def as_json(record: Any, unit: str) -> str:
    """Its columns, with null for each file that it holds. A record that is a folder's files has none.

    Where the `unit` is a folder, paths start from it, so that moving the data leaves a run's identity.
    """
    return json.dumps(_portable(record, unit) if isinstance(record, dict) else {}, default=str)


def still_unread(unread: Sequence[Unread], record: Any) -> list[Unread]:
    """A reward may read any column, but an image that the model is not shown is still missed."""
    columns = record if isinstance(record, dict) else {}
    kept = {field_name(key) for key, value in columns.items() if not is_media(value)}
    return [one for one in unread if one.name not in kept]


def column_names(sets: Sequence[SampleSet]) -> list[str]:
    shards = (shard for one in sets for shard in one.shards)
    records = (text for shard in shards for text in read_rows(shard.uri, ["record"])[0].unique().to_pylist())
    return sorted({name for text in records for name in json.loads(text)})
