"""The files of a data set that is a folder or a zip archive, and the tables of numbers among them."""

import gzip
import io
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from raytune_vlm import storage
from raytune_vlm.data import compression
from raytune_vlm.data.changes import changed
from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.graph import LIMIT

FILE_LIMIT = 1 << 32  # unpacked
Files = dict[str, str]  # URIs by their lower-case path inside the folder


def _find(folder: str, pattern: str) -> Files:
    names = (name for name in storage.listing(folder, recursive=True) if re.search(pattern, name.lower()))
    return {name.lower(): storage.join(folder, name) for name in names}


def _files(path: str, pattern: str) -> Files:
    if not storage.exists(path):
        raise UserError(f"no data at {path}: expected a folder or a zip archive")
    return _find(path, pattern) if storage.is_folder(path) else {"": path}


def digests(path: str, pattern: str) -> dict[str, str]:
    """Of the files whose path matches. Anything else in the folder, such as a run, does not count."""
    files = _files(path, pattern)
    for file in files.values():
        if (size := storage.info(file).size) is None:
            raise UserError(f"{file} is a link to a file that is missing")
        refuse_large(file, size)
    return {name: storage.digest(file) for name, file in files.items()}


@contextmanager
def unchanged(path: str, pattern: str, expected: dict[str, str]) -> Iterator[None]:
    """The digests tell of a change before the block, and the stamps of one that was undone within it."""
    stamps = storage.stamps(files := list(_files(path, pattern).values()))
    yield
    if digests(path, pattern) != expected or storage.stamps(files) != stamps:
        raise changed(path)


def refuse_large(file: str, size: int) -> None:
    if size > FILE_LIMIT:
        raise UserError(f"{file} is over 4 GiB unpacked, the limit for a file that is parsed whole")


@contextmanager
def opened(path: str, pattern: str) -> Iterator[Files]:
    if storage.is_folder(path):
        yield _find(path, pattern)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(storage.open_file(path)) as archive:
                members = [one for one in archive.infolist() if re.search(pattern, one.filename.lower())]
                refuse_large(path, sum(one.file_size for one in members))
                archive.extractall(folder, members)
        except RuntimeError as error:  # it is encrypted, or packed by a method that Python lacks
            reason = re.sub(r"<ZipInfo filename=('.*?') .*>", r"\1", str(error))
            raise UserError(f"{path} cannot be unpacked here ({reason}); unpack it, and give the folder") from None
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, EOFError, ValueError):
            raise UserError(f"{path} is not a readable zip archive; this format is a folder, or a zip of one") from None
        try:
            yield _find(folder, pattern)
        except UserError as error:
            raise UserError(str(error).replace(folder, path)) from None


def one_file(files: Files, pattern: str) -> str | None:
    found = [file for name, file in files.items() if re.search(pattern, name)]
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} play the same part; a folder holds one data set")
    return found[0] if found else None


def _unpacked(file: str) -> bytes:
    """A packed file is measured first, so that one over the limit is never held."""
    if not storage.name(file).lower().endswith(".gz"):
        return storage.read(file)
    with storage.open_file(file) as raw, gzip.open(raw) as stream:
        refuse_large(file, size := compression.skip(stream, FILE_LIMIT + 1))
        stream.seek(0)
        return stream.read(size)


def read_cells(file: str, keep_blank: bool = False, text: bool = False) -> np.ndarray:
    """[lines, columns] of a file without a header: int64, float64 with NaN for a blank, or the cells as `text`."""
    import pandas

    try:
        content = _unpacked(file)
        content = content if text else content.replace("\N{MINUS SIGN}".encode(), b"-")
        first = re.search(r"[^\s,;][^\r\n]*", head := content[: 1 << 22].decode("utf-8-sig", "ignore"))
        if first is None:
            return np.zeros((0, 0), np.int64)
        line = head[: first.end()].splitlines()[-1]
        separator = next((mark for mark in "\t;,|" if mark in line), r"\s+")
        table = pandas.read_csv(
            io.BytesIO(content),
            sep=separator,
            names=range(len(line.split(separator if len(separator) == 1 else None))),
            skipinitialspace=True,
            skip_blank_lines=False,
            encoding="utf-8-sig",
            dtype=str if text else None,
            keep_default_na=not text,
            na_values=[""],
            low_memory=False,
        )
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} is not a table in UTF-8 text: {str(error).strip()}") from None
    table = table if keep_blank else table.dropna(how="all").dropna(axis=1, how="all")
    if text:
        return table.fillna("").to_numpy(object)
    for _, column in table.select_dtypes(exclude="number").items():
        wrong = column[pandas.to_numeric(column, errors="coerce").isna() & column.notna()]
        if len(wrong):
            raise UserError(f"{file}, line {wrong.index[0] + 1}: {wrong.iloc[0]!r:.40} is not a number such as 1234.5")
    cells = table.to_numpy(float)
    written_whole = not re.search(rb"[.eEn]", content) and not np.isnan(cells).any()
    return cells.astype(np.int64) if written_whole and np.abs(cells).max(initial=0) < LIMIT else cells


def trimmed(cells: np.ndarray) -> np.ndarray:
    """Without the blank column that a separator at the end of every line makes."""
    last = cells[:, -1:]
    blank = last == "" if cells.dtype == object else np.isnan(last)
    return cells[:, :-1] if cells.shape[1] > 1 and blank.all() else cells


def read_rows(file: str, count: int, of: str, keep_blank: bool = False) -> np.ndarray:
    """A line for each of `count` things. With `keep_blank`, an empty line is a missing value."""
    cells = read_cells(file, keep_blank)
    if len(cells) > count:
        filled = ~np.isnan(cells).all(1)
        cells = cells[filled] if filled.sum() == count or filled[count:].any() else cells[:count]
    if keep_blank and not cells.size:
        return np.full((count, 1), np.nan)
    if len(cells) != count:
        raise UserError(f"{file} has {len(cells)} lines, but there are {count} {of}")
    return cells


def whole(cells: np.ndarray, file: str, columns: int | None = None) -> np.ndarray:
    if cells.size and columns and cells.shape[1] != columns:
        raise UserError(f"{file} has {cells.shape[1]} column(s) where {columns} are expected")
    if (wrong := np.flatnonzero(((cells != cells.round()) | (np.abs(cells) >= LIMIT)).any(1))).size:
        raise UserError(f"{file}: row {wrong[0] + 1} must hold whole numbers, below 2^40")
    return cells.astype(np.int64).reshape(-1, columns) if columns else cells.astype(np.int64)
