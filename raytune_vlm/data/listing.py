"""Chooses which of the files at a path hold records, and says which are passed over."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from raytune_vlm import storage
from raytune_vlm.data import compression
from raytune_vlm.data.settings import HUB
from raytune_vlm.data.webdataset import IMAGE_SUFFIXES
from raytune_vlm.errors import UserError

_TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_ARCHIVES = (".arrow", ".tar")  # beside tables, these are more likely a cache and the tables' images
ENDINGS = f"one of {', '.join(_TABLES + _ARCHIVES)} (text and tars may add {', '.join(compression.CODECS)})"
_NAMED_BY_RECORDS = (*IMAGE_SUFFIXES, ".pdf", ".hocr", ".mp4", ".mov", ".mkv", ".avi", ".webm")
_NO_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|_success|thumbs\.db|.*\.(md|py|sh|ipynb|lock)|recipe.*\.ya?ml")
_OF_A_CACHE = re.compile(r"(^|/)(shards|features|scores|splits|graphs|references|claims)-v\d+/(.*[/-])?[0-9a-f]{32}\b")
_BESIDE_ARROW = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-\w+\.arrow")


def is_readable(file: str) -> bool:
    kind = compression.suffix(file)
    return kind in _TABLES + _ARCHIVES and not (kind in (".parquet", ".arrow") and compression.codec(file))


def is_image(file: str) -> bool:
    return storage.name(file).lower().endswith(IMAGE_SUFFIXES)


def files_at(path: str) -> dict[str, str]:
    """Each file, with its path inside the folder if `path` is one. A cache or a run's folder in there is no data."""
    if path.startswith(HUB):
        raise UserError(f"{path}: this format reads a folder of its own; download the data set and give its `path`")
    if storage.is_folder(path):
        names = dict.fromkeys(storage.listing(path, recursive=True))
        folders = (name.removesuffix("run.json") for name in names if name.endswith("/run.json"))
        runs = tuple(folder for folder in folders if f"{folder}recipe.yaml" in names)
        return {storage.join(path, n): n for n in names if not n.startswith(runs) and not _OF_A_CACHE.search(n)}
    if storage.exists(path):
        return {path: ""}
    return {file: "" for file in storage.glob(path) if not _OF_A_CACHE.search(file)}


def data_files(files: Collection[str]) -> list[str]:
    """The tables or else the archives, without a compressed copy of one that is there unpacked too."""
    readable = [file for file in _without_bookkeeping(files) if is_readable(file)]
    found = [file for file in readable if compression.suffix(file) in _TABLES] or readable
    first: dict[tuple[str, str], str] = {}
    for file in sorted(found, key=len):
        first.setdefault((storage.parent(file) if "/" in file else "", compression.plain_name(file)), file)
    kept = set(first.values())
    return [file for file in found if file in kept]


def choose(path: str, files: Collection[str]) -> list[str]:
    if found := list(files) if list(files) == [path] else data_files(files):
        return found
    left = "".join(f"; {file}: {text}" for file, text in passed_over(files, ())[:3])
    raise UserError(
        f"no data at {path}: expected a file whose name ends in {ENDINGS}, a folder of them or a glob{left}"
    )


def passed_over(files: Collection[str], read: Sequence[str]) -> list[tuple[str, str]]:
    """For each kind of file that may hold records and is not read, the first of them and what to say."""
    kinds, taken = defaultdict(list), set(read)
    for file in _without_bookkeeping(files):
        kind = compression.suffix(file)
        if file not in taken and kind not in _NAMED_BY_RECORDS and not _NO_DATA.fullmatch(storage.name(file).lower()):
            kinds[kind, is_readable(file)].append(file)
    return [(first, _reason(first) + f" (and {len(more):,} more)" * bool(more)) for first, *more in kinds.values()]


def _reason(file: str) -> str:
    if not is_readable(file):
        return "the file is not read: its name does not end as a table's does"
    beside = "other data" if compression.suffix(file) in _ARCHIVES else "a table of the same name"
    return f"the file is not read, since it lies beside {beside}; a source's `path` may name it"


def _without_bookkeeping(files: Collection[str]) -> Collection[str]:
    """Without what the `datasets` library keeps beside its Arrow files."""
    if not any(re.fullmatch(r"data.*\.arrow", storage.name(file)) for file in files):
        return files
    return [file for file in files if not _BESIDE_ARROW.fullmatch(storage.name(file))]
