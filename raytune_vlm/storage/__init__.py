"""Put, get, list and delete on a local path or any URI that pyarrow opens, with the same results on each.

Nothing here appends or renames, since object stores cannot. A write appears whole or not at all.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pyarrow import BufferReader, fs

from raytune_vlm.storage import s3
from raytune_vlm.storage.listings import glob as glob
from raytune_vlm.storage.listings import listing as listing
from raytune_vlm.storage.publishing import BLOCK, publish
from raytune_vlm.storage.stamping import for_each as for_each
from raytune_vlm.storage.stamping import looking_ahead as looking_ahead
from raytune_vlm.storage.stamping import stamps as stamps
from raytune_vlm.storage.uris import info as info
from raytune_vlm.storage.uris import is_local as is_local
from raytune_vlm.storage.uris import join as join
from raytune_vlm.storage.uris import locate as locate
from raytune_vlm.storage.uris import name as name
from raytune_vlm.storage.uris import parent as parent


def exists(uri: str) -> bool:
    return bool(info(uri).type != fs.FileType.NotFound)


def is_folder(uri: str) -> bool:
    return bool(info(uri).type == fs.FileType.Directory)


def open_file(uri: str) -> Any:
    filesystem, path = locate(uri)
    try:
        return filesystem.open_input_file(path)
    except OSError as error:
        if isinstance(error, NotADirectoryError) or (is_local(uri) and os.path.isdir(path)):
            raise FileNotFoundError(f"{uri} is not a file") from None
        raise


def read(uri: str) -> bytes:
    if found := s3.find(uri):
        return found[0].read(found[1])
    with open_file(uri) as file:
        return bytes(file.read())


def read_range(uri: str, start: int, size: int) -> bytes:
    """Of a file that is too short, fewer bytes or FileNotFoundError."""
    if found := s3.find(uri):
        return found[0].read(found[1], Range=f"bytes={start}-{start + size - 1}")
    with open_file(uri) as file:
        return bytes(file.read_at(size, min(start, file.size())))


def digest(uri: str) -> str:
    total = hashlib.sha256()
    with open_file(uri) as file:
        while block := file.read(BLOCK):
            total.update(block)
    return total.hexdigest()


def write(uri: str, content: bytes) -> None:
    publish(uri, BufferReader(content))


def copy(source: str, target: str) -> None:
    with open_file(source) as file:
        publish(target, file)


def read_json(uri: str) -> Any:
    """The file's value, or None where there is no such file."""
    try:
        return json.loads(read(uri))
    except FileNotFoundError:
        return None


def write_json(uri: str, value: Any) -> None:
    write(uri, json.dumps(value, indent=1).encode() + b"\n")


def write_lines(uri: str, values: Any) -> None:
    with tempfile.SpooledTemporaryFile(BLOCK) as file:
        for value in values:
            file.write(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        file.seek(0)
        publish(uri, file)


def delete(uri: str) -> None:
    filesystem, path = locate(uri)
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_folder(uri):
            filesystem.delete_dir(path)
        else:
            filesystem.delete_file(path)


def copy_folder(source: str, target: str) -> None:
    for file in listing(source, recursive=True):
        copy(join(source, file), join(target, file))


@contextmanager
def fetched(uri: str) -> Iterator[str]:
    """A local folder with the contents of `uri`, for libraries that read only those."""
    if is_local(uri):
        yield locate(uri)[1]
        return
    with tempfile.TemporaryDirectory() as folder:
        copy_folder(uri, folder)
        yield folder


def user_cache() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raytune_vlm")
