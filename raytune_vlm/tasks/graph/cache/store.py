"""Keeps a parsed data set in the cache as arrays, which all of a machine's processes map into one copy in memory."""

import functools
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.tasks.protocol import Arrays

FOLDER = "graphs-v1"


@dataclass
class Stored:
    arrays: Arrays
    words: dict[int, str] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)  # JSON values


def store(cache: str, key: str, parse: Callable[[], Stored]) -> Stored:
    """The entry, which is made first if it is not whole. It exists once its manifest does."""
    folder = storage.join(cache, FOLDER, key)
    manifest = storage.read_json(storage.join(folder, "manifest.json"))
    if manifest is None or not all(storage.exists(storage.join(folder, file)) for file in manifest["files"].values()):
        made = parse()
        files = {name: f"{at}.npy" for at, name in enumerate(made.arrays)}
        for name, array in made.arrays.items():
            np.save(buffer := io.BytesIO(), np.ascontiguousarray(array), allow_pickle=False)
            storage.write(storage.join(folder, files[name]), buffer.getvalue())
        manifest = {"files": files, "words": list(made.words.items()), "about": made.about}
        storage.write_json(storage.join(folder, "manifest.json"), manifest)
    return open_stored(cache, key)


@functools.lru_cache(16)
def open_stored(cache: str, key: str) -> Stored:
    folder = storage.join(cache, FOLDER, key)
    manifest = storage.read_json(storage.join(folder, "manifest.json"))
    local = storage.locate(folder)[1] if storage.is_local(cache) else os.path.join(storage.user_cache(), FOLDER, key)
    arrays = {}
    for name, file in manifest["files"].items():
        if not os.path.exists(path := os.path.join(local, file)):
            storage.copy(storage.join(folder, file), path)
        arrays[name] = np.asarray(np.load(path, mmap_mode="r"))
    return Stored(arrays, dict(manifest["words"]), manifest["about"])
