"""Put, get, list and delete on a local path or any URI that pyarrow opens.

Nothing here appends or renames, since object stores cannot. A write appears whole or not at all.
"""

import functools
import glob as globbing
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from pyarrow import ArrowInvalid, fs

from raytune_vlm.errors import UserError


def is_local(uri: str) -> bool:
    return "://" not in uri or uri.startswith("file://")


def _split(uri: str) -> tuple[str, str]:
    """A URI's path and its `?options`, which stay at the end when the path changes."""
    path, mark, options = (uri, "", "") if is_local(uri) else uri.rpartition("?")
    return (path, mark + options) if "=" in options else (uri, "")


@functools.cache
def _filesystem(root: str, options: str) -> tuple[fs.FileSystem, str]:
    chosen = dict(parse_qsl(options.lstrip("?")))
    if root.startswith("s3://") and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
        # Named outright, so that pyarrow does not ask AWS for the region of a bucket that is elsewhere.
        address = urlsplit(endpoint)
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        chosen = {"endpoint_override": address.netloc, "scheme": address.scheme, "region": region, **chosen}
    try:
        return fs.FileSystem.from_uri(f"{root}?{urlencode(chosen)}" if chosen else root)
    except (ArrowInvalid, OSError) as error:
        raise UserError(f"cannot open {root}: {error}") from None


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    if is_local(uri):
        return fs.LocalFileSystem(), uri.removeprefix("file://")
    path, options = _split(uri)
    scheme, _, rest = path.partition("://")
    host, _, inside = rest.partition("/")
    filesystem, root = _filesystem(f"{scheme}://{host}", options)
    return filesystem, f"{root}/{inside}".rstrip("/")


def join(uri: str, *names: str) -> str:
    path, options = _split(uri)
    return "/".join([path.rstrip("/"), *names]) + options


def parent(uri: str) -> str:
    path, options = _split(uri)
    return (path.rpartition("/")[0] or "/") + options


def name(uri: str) -> str:
    return _split(uri)[0].rpartition("/")[2]


def info(uri: str) -> fs.FileInfo:
    filesystem, path = locate(uri)
    return filesystem.get_file_info(path)


def exists(uri: str) -> bool:
    return bool(info(uri).type != fs.FileType.NotFound)


def is_folder(uri: str) -> bool:
    return bool(info(uri).type == fs.FileType.Directory)


def stamps(uris: Sequence[str]) -> list[list[int | None]]:
    """Size and modification time of each file, which tell cheaply that it has not changed."""
    return [[found.size, found.mtime_ns] for found in map(info, uris)]


def open_file(uri: str) -> Any:
    filesystem, path = locate(uri)
    return filesystem.open_input_file(path)


def read(uri: str) -> bytes:
    with open_file(uri) as file:
        return bytes(file.read())


def digest(uri: str) -> str:
    total = hashlib.sha256()
    with open_file(uri) as file:
        while block := file.read(1 << 22):
            total.update(block)
    return total.hexdigest()


@contextmanager
def _replacing(uri: str) -> Iterator[Any]:
    filesystem, path = locate(uri)
    if not is_local(uri):
        with filesystem.open_output_stream(path, compression=None) as stream:
            yield stream
        return
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.part")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(uri: str, content: bytes) -> None:
    with _replacing(uri) as file:
        file.write(content)


def copy(source: str, target: str) -> None:
    with open_file(source) as reader, _replacing(target) as writer:
        shutil.copyfileobj(reader, writer, 1 << 22)


def read_json(uri: str) -> Any:
    """The file's value, or None where there is no such file."""
    try:
        return json.loads(read(uri))
    except FileNotFoundError:
        return None


def write_json(uri: str, value: Any) -> None:
    write(uri, json.dumps(value, indent=1).encode() + b"\n")


def write_lines(uri: str, values: Any) -> None:
    with _replacing(uri) as file:
        for value in values:
            file.write(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def listing(uri: str, recursive: bool = False) -> list[str]:
    """Sorted paths relative to a folder: its entries, or every file below it. Hidden ones are left out."""
    filesystem, path = locate(uri)
    found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    names = [entry.path[len(path) :].lstrip("/") for entry in found if entry.is_file or not recursive]
    return sorted(entry for entry in names if "/." not in f"/{entry}")


def glob(pattern: str) -> list[str]:
    if is_local(pattern):
        return sorted(globbing.glob(locate(pattern)[1], recursive=True))
    path, options = _split(pattern)
    root = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    wanted = PurePosixPath(path[len(root) :])
    deep = "**" in wanted.parts
    match = wanted.name if deep else str(wanted)
    return [join(root + options, f) for f in listing(root + options, True) if PurePosixPath("/", f).match(match)]


def delete(uri: str) -> None:
    filesystem, path = locate(uri)
    with suppress(FileNotFoundError):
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
