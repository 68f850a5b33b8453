"""The parts of a path or URI, and the file system that it names."""

import functools
import os
import posixpath
import re
from urllib.parse import parse_qsl, urlencode, urlsplit

from pyarrow import ArrowInvalid, fs

from raytune_vlm.errors import UserError

_OPTIONS = re.compile(r"\?[a-z_]+=[^?]*$")  # any other `?` is a glob's, and any other `=` a name's


def is_local(uri: str) -> bool:
    return "://" not in uri or uri.startswith("file://")


def split(uri: str) -> tuple[str, str]:
    """A URI's path and its `?options`, which stay at the end when the path changes."""
    found = None if is_local(uri) else _OPTIONS.search(uri)
    return (uri[: found.start()], found[0]) if found else (uri, "")


def address(uri: str) -> tuple[str, str]:
    """A remote URI's store, with its options, and the path inside it, where `.`, `..` and `//` work as on a disk."""
    path, options = split(uri)
    scheme, _, rest = path.partition("://")
    host, _, inside = rest.partition("/")
    options = _with_endpoint(options, os.environ.get("AWS_ENDPOINT_URL")) if scheme == "s3" else options
    return f"{scheme}://{host}{options}", posixpath.normpath(f"/{inside}").lstrip("/")


@functools.cache
def _with_endpoint(options: str, endpoint: str | None) -> str:
    """Named outright, so that pyarrow does not ask AWS for the region of a bucket that is elsewhere."""
    if not endpoint:
        return options
    server, region = urlsplit(endpoint), os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    implied = {"endpoint_override": server.netloc, "scheme": server.scheme, "region": region or "us-east-1"}
    return "?" + urlencode(implied | dict(parse_qsl(options[1:])))


@functools.cache
def open_store(store: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(store)
    except (ArrowInvalid, OSError) as error:
        raise UserError(f"cannot open {split(store)[0]}: {error}") from None


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    if is_local(uri):
        return fs.LocalFileSystem(), uri.removeprefix("file://")
    store, inside = address(uri)
    filesystem, root = open_store(store)
    return filesystem, f"{root}/{inside}".rstrip("/")


def info(uri: str) -> fs.FileInfo:
    filesystem, path = locate(uri)
    return filesystem.get_file_info(path)


def join(uri: str, *names: str) -> str:
    path, options = split(uri)
    return "/".join([path.rstrip("/"), *names]) + options


def parent(uri: str) -> str:
    path, options = split(uri)
    return (path.rpartition("/")[0] or "/") + options


def name(uri: str) -> str:
    return split(uri)[0].rpartition("/")[2]
