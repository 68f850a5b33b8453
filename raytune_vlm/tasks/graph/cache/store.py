"""Keeps a parsed data set in the cache as arrays, which all of a machine's processes map into one copy in memory."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data import claims
from raytune_vlm.storage import checksums
from raytune_vlm.tasks.protocol import Arrays

FOLDER = "graphs-v1"
_MOST_OPEN = 16


@dataclass
class Stored:
    arrays: Arrays
    words: dict[int, str] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)  # JSON values


_opened: dict[tuple[str, str], Stored] = {}


def _manifest(cache: str, key: str) -> str:
    return storage.join(cache, FOLDER, key, "manifest.json")


def store(cache: str, key: str, parse: Callable[[], Stored]) -> Stored:
    """The entry, which is made first if it is not whole and sound. It exists once its manifest does."""
    claims.hold(storage.join(cache, FOLDER, key))
    if _open(cache, key) is None:
        made, digests = parse(), {}
        files = {name: f"{at}.npy" for at, name in enumerate(made.arrays)}
        for name, array in made.arrays.items():
            np.save(buffer := io.BytesIO(), np.ascontiguousarray(array), allow_pickle=False)
            storage.write(storage.join(cache, FOLDER, key, files[name]), content := buffer.getvalue())
            digests[name] = hashlib.sha256(content).hexdigest()
        manifest = {"files": files, "digests": digests, "words": list(made.words.items()), "about": made.about}
        checksums.write_json(_manifest(cache, key), manifest)
    return open_stored(cache, key)


def open_stored(cache: str, key: str) -> Stored:
    """Each process verifies it once."""
    if (stored := _opened.get((cache, key)) or _open(cache, key)) is None:
        raise checksums.discard(_manifest(cache, key), storage.join(cache, FOLDER, key))
    return stored


def _open(cache: str, key: str) -> Stored | None:
    _opened.pop((cache, key), None)
    if (manifest := checksums.read_json(_manifest(cache, key), unsealed=True)) is None:
        return None
    folder, arrays = storage.join(cache, FOLDER, key), {}
    local = storage.locate(folder)[1] if storage.is_local(cache) else os.path.join(storage.user_cache(), FOLDER, key)
    for name, file in manifest["files"].items():
        path, digest = os.path.join(local, file), manifest.get("digests", {}).get(name)
        if (array := _mapped(path, digest)) is None and not storage.is_local(cache):
            with suppress(FileNotFoundError):
                storage.copy(storage.join(folder, file), path)
            array = _mapped(path, digest)
        if array is None:
            return None
        arrays[name] = array
    for old in list(_opened)[:-_MOST_OPEN]:
        _opened.pop(old, None)
    _opened[cache, key] = stored = Stored(arrays, dict(manifest["words"]), manifest["about"])
    return stored


def _mapped(path: str, digest: str | None) -> np.ndarray | None:
    """Earlier releases kept no digest."""
    with suppress(FileNotFoundError, ValueError, EOFError):
        return np.asarray(np.load(path, mmap_mode="r")) if digest in (None, storage.digest(path)) else None
    return None
