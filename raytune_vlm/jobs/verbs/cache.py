"""The verb `cache`."""

import errno
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.data.pruning import FOLDERS, Contents
from raytune_vlm.errors import UserError
from raytune_vlm.recipe import absolute, load_recipe
from raytune_vlm.reporting.terminal import quiet

_ROOM = 1 << 20
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024), ("", 1000), ("i", 1024))
}


def cache(
    folder: str | os.PathLike[str] | None = None,
    older_than: str | None = None,
    max_size: str | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """List a cache: a folder, a recipe's, or the default one. Running jobs keep what they need.

    `older_than`, such as "30d", deletes what has been unused for that long. `max_size`, such as "50GB", deletes the
    longest unused until the rest fits. Returns the `bytes` that are left, those `freed`, and the listed `entries`.
    """
    age = _amount(older_than, _SECONDS, "--older-than", "30d; the units are s, min, h, d and w")
    most = _amount(max_size, _BYTES, "--max-size", "50GB or 2TiB")
    if dry_run and math.isinf(min(age, most)):
        raise UserError("--dry-run goes with --older-than or --max-size")
    uri, prunes = _locate(folder), not dry_run and math.isfinite(min(age, most))
    since = time.time() - age
    with quiet() as (terminal, _):
        with claims.claimed(uri, "cache", terminal, claims.PRUNING) if prunes else nullcontext() as claim:
            freed = _announce(claim, since, most) if claim else 0
            contents = Contents(uri)
            chosen = contents.choose(since, most)
            if prunes:
                contents.delete(chosen)
        freed += sum(map(contents.bytes_of, chosen.values()))
        contents.entries = [entry for entry in contents.entries if entry.name not in chosen]
        rows = _by_job(contents)
        if rows:
            cells = [[one["job"] or "-", one["kind"], _size(one["bytes"]), _when(one)] for one in rows]
            terminal.table(["last used by", "kind", "size", "last used"], cells)
        left = sum(one["bytes"] for one in rows)
        if dry_run:
            terminal.say(f"This would free {_size(freed)}, and leave {_size(left)} in {uri}")
        else:
            terminal.say(f"Freed {_size(freed)}. " * prunes + f"{_size(left)} in {uri}")
        if left > most:
            terminal.say("The rest is in use by running jobs.")
    return {"folder": uri, "bytes": left, "freed": freed, "entries": rows}


def _announce(claim: claims.Claim, since: float, most: float) -> int:
    """On a full disk, where no job can start either, a little is deleted first. Returns how much."""
    try:
        claim.write()
        return 0
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
    contents, first, freed = Contents(claim.cache), {}, 0
    for name, files in contents.choose(since, most).items():
        if freed < _ROOM:
            first[name], freed = files, freed + contents.bytes_of(files)
    contents.delete(first)
    claim.write()
    return freed


def _locate(given: str | os.PathLike[str] | None) -> str:
    if given is None:
        return storage.user_cache()
    if not storage.exists(uri := absolute(given)):
        raise UserError(f"there is no {uri}; give a cache's folder, a run's folder or a recipe")
    if not storage.is_folder(uri):
        return load_recipe(uri).data.cache
    names = storage.listing(uri)
    if {claims.FOLDER, *FOLDERS} & {*names} or not names:
        return uri
    if "run.json" in names:
        return load_recipe(storage.join(uri, "recipe.yaml")).data.cache
    raise UserError(f"{uri} is no cache: it has no folder such as {FOLDERS[0]}")


def _amount(text: str | None, units: Mapping[str, int], option: str, example: str) -> float:
    """Infinite where none is given. Only 0 needs no unit."""
    if text is None:
        return math.inf
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", str(text).strip().lower())
    if not found or (found[2] not in units and (found[2] or float(found[1]))):
        raise UserError(f"{option}: cannot read '{text}'; write it as {example}")
    return float(found[1]) * units.get(found[2], 0)


def _by_job(contents: Contents) -> list[dict[str, Any]]:
    """The latest first."""
    rows: dict[tuple[str, str, bool], dict[str, Any]] = {}
    for entry, size in zip(contents.entries, contents.sizes(), strict=True):
        about = {"job": entry.job, "kind": entry.kind, "in_use": entry.held}
        row = rows.setdefault((entry.job, entry.kind, entry.held), about | {"bytes": 0})
        row |= {"bytes": row["bytes"] + size, "used": entry.used}
    return sorted(rows.values(), key=lambda row: (not row["in_use"], -row["used"], -row["bytes"]))


def _when(row: Mapping[str, Any]) -> str:
    return "in use" if row["in_use"] else time.strftime("%Y-%m-%d %H:%M", time.localtime(row["used"]))


def _size(count: int) -> str:
    power = min(len(str(count)) - 1, 14) // 3
    return f"{count / 1000**power:.{bool(power):d}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
