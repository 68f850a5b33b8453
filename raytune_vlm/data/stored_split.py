"""Keeps the outcome of a split in the cache, since making it reads every shard."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.shards import SampleSet, Shard
from raytune_vlm.data.split import hold_out
from raytune_vlm.settings import fingerprint
from raytune_vlm.storage import checksums

VERSION = 2  # raise it too if `hold_out` would ever choose differently
_CHANGED = ("count", "tokens", "shortest", "longest")


def stored_hold_out(
    sets: Sequence[SampleSet], share: float, seed: int, cache: str, method: str = "hash"
) -> list[list[SampleSet]]:
    """What `hold_out` returns."""
    names = [[storage.name(shard.uri) for shard in one.shards] for one in sets]  # a shard is named by its content
    uri = storage.join(cache, f"splits-v{VERSION}", f"{fingerprint(names, share, seed, method)}.json")
    claims.note(uri)
    if (sides := (checksums.read_json(uri) or {}).get("sides")) is None:
        sides = [[list(map(_entry, one.shards)) for one in side] for side in hold_out(sets, share, seed, method)]
        with suppress(OSError):  # a cache that is only read still serves
            checksums.write_json(uri, {"sides": sides})
    whole = {storage.name(shard.uri): shard for one in sets for shard in one.shards}

    def part(entry: dict[str, Any]) -> Shard:
        return replace(whole[entry["shard"]], keep=bytes.fromhex(entry["keep"]), **{k: entry[k] for k in _CHANGED})

    return [[SampleSet(tuple(map(part, entries))) for entries in side] for side in sides]


def _entry(shard: Shard) -> dict[str, Any]:
    return {"shard": storage.name(shard.uri), "keep": (shard.keep or b"").hex()} | {
        name: getattr(shard, name) for name in _CHANGED
    }
