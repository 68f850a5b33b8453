"""What a folder holds, and what a pattern matches."""

import glob as globbing
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from pyarrow import fs

from raytune_vlm.errors import UserError
from raytune_vlm.storage.uris import info, is_local, join, locate, split

_FEW_FOLDERS = 32  # up to this many are listed one by one; more share a listing of everything below their parent


def _entries(uri: str, recursive: bool) -> dict[str, bool]:
    """Paths relative to a folder, and whether each is a file."""
    filesystem, path = locate(uri)
    try:
        found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    except NotADirectoryError:
        return {}
    return {entry.path[len(path) :].lstrip("/"): entry.is_file for entry in found}


def _on_disk(folder: str, recursive: bool, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Unlike pyarrow's listing, it has the links whose files are missing, such as data that is yet to be pulled."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return
    if (real := os.path.realpath(folder)) in above:  # a link back to a folder that is being listed
        return
    for entry in entries:
        _require_text(entry.path)
        if recursive and (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            yield from (f"{entry.name}/{name}" for name in _on_disk(entry.path, True, (*above, real)))
        elif not recursive or entry.is_symlink() or entry.is_file():
            yield entry.name


def _require_text(path: str) -> str:
    if (shown := os.fsencode(path).decode(errors="backslashreplace")) != path:
        raise UserError(f"the name of {shown} is not UTF-8 text; rename it")
    return path


def listing(uri: str, recursive: bool = False) -> list[str]:
    """Sorted paths relative to a folder: its entries, or every file below it. Hidden ones are left out."""
    if is_local(uri):
        return sorted(_on_disk(locate(uri)[1], recursive))
    found = _entries(uri, recursive).items()
    return sorted(path for path, is_file in found if (is_file or not recursive) and "/." not in f"/{path}")


def glob(pattern: str) -> list[str]:
    """Sorted files and folders. `**` is any number of folders, and only a leading `.` matches a hidden name.

    The leading folders that exist as they are spelled are no pattern, since a recipe may lie in `exp[1]/`.
    """
    if is_local(pattern):
        folder = path = locate(pattern)[1].rstrip("/")
        while (folder := os.path.dirname(folder)) and not os.path.isdir(folder):
            pass
        found = globbing.glob(globbing.escape(folder) + path[len(folder) :], recursive=True)
        return sorted({_require_text(one).rstrip("/") for one in found if os.path.lexists(one)})
    path, options = split(pattern)
    scheme, _, host, *rest = path.split("/")
    folder, parts = f"{scheme}//{host}{options}", [part for part in rest if part]
    while parts[1:] and not re.search(r"[*?]", parts[0]):
        if "[" in parts[0] and info(join(folder, parts[0])).type != fs.FileType.Directory:
            break
        folder = join(folder, parts.pop(0))
    return sorted(_expand(folder, parts), key=split)


def _expand(folder: str, parts: Sequence[str]) -> list[str]:
    """Lists no more than the pattern can reach, since a bucket may hold much else."""
    while parts and not re.search(r"[*?\[]", parts[0]):
        folder, parts = join(folder, parts[0]), parts[1:]
    if not parts:
        return [folder] if info(folder).type != fs.FileType.NotFound else []
    if parts[0] != "**":
        here = {name: is_file for name, is_file in _entries(folder, False).items() if _fits(name, parts[0])}
        if len(parts) == 1:
            return [join(folder, name) for name in here]
        if len(inner := [name for name, is_file in here.items() if not is_file]) <= _FEW_FOLDERS:
            return [found for name in inner for found in _expand(join(folder, name), parts[1:])]
    below = _entries(folder, True).items()
    itself = [folder] if set(parts) == {"**"} and info(folder).type == fs.FileType.Directory else []
    return itself + [join(folder, path) for path, is_file in below if _matches(path.split("/"), parts, is_file)]


def _fits(name: str, part: str) -> bool:
    return fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))


def _matches(names: Sequence[str], parts: Sequence[str], is_file: bool) -> bool:
    if not names or not parts:
        return not names and (not parts or (not is_file and set(parts) == {"**"}))
    taken = _fits(names[0], parts[0])
    if taken and _matches(names[1:], parts[1:], is_file):
        return True
    return parts[0] == "**" and (_matches(names, parts[1:], is_file) or (taken and _matches(names[1:], parts, is_file)))
