"""The files of an OGB folder: which were read, and the arrays in NumPy's and torch's archives."""

import io
import pickle
import re
import zipfile
import zlib
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.readers.folders import Files, one_file, refuse_large, whole
from raytune_vlm.tasks.protocol import Arrays

_KINDS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 str object"


class Folder:
    """Hands out files by their path inside the set, and knows which were never asked for."""

    def __init__(self, path: str, files: Files) -> None:
        self.path, self.files = path, files
        self.left_out: list[str] = []  # arrays that have no use, in files that were read
        self._taken: set[str] = set()

    def find(self, name: str) -> str | None:
        """A table's name ends in `.csv`, whether or not its file is gzipped."""
        file = one_file(self.files, rf"(^|/){re.escape(name.lower())}(\.gz)?$")
        self._taken.add(file or "")
        return file

    def need(self, name: str) -> str:
        if not (file := self.find(name)):
            raise UserError(f"{self.path} lacks {name}{'.gz' * name.endswith('.csv')}")
        return file

    def names(self, folder: str, pattern: str) -> list[str]:
        """What `pattern`'s first group matches at the start of the paths inside `folder`."""
        found = (re.search(rf"(?:^|/){re.escape(folder.lower())}/{pattern}", name) for name in self.files)
        return sorted({one[1] for one in found if one})

    def notes(self, scheme: str) -> list[str]:
        """Another scheme's splits are left out on purpose."""
        own = rf"(?:^|/)((raw|split/{re.escape(scheme)})/.*)"
        left = (re.search(own, name) for name, file in self.files.items() if file not in self._taken)
        names = ", ".join(sorted({*(one[1] for one in left if one), *self.left_out}))
        return [f"are from a set in which these are not read: {names:.300}"] if names else []


def read_npz(file: str) -> Arrays:
    """It is measured before it is unpacked. Arrays of objects are pickles, and so are refused."""
    try:
        with storage.open_file(file) as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            assert archive.zip
            refuse_large(file, sum(member.file_size for member in archive.zip.infolist()))
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (zipfile.BadZipFile, zlib.error, ValueError, OSError, EOFError, RuntimeError, MemoryError) as error:
        raise UserError(f"{file} is not a NumPy archive of numbers: {error}") from None
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise UserError(f"{file}: '{name}' is not an array of numbers")
    return arrays


def read_pickled(file: str) -> Any:
    """Only containers, texts, numbers, tensors and NumPy's arrays of those are let through."""
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    kinds = [type(np.dtype(name)) for name in _KINDS.split()]
    allowed = [np.ndarray, np.dtype, *kinds, rebuild, (rebuild, "numpy.core.multiarray._reconstruct")]
    allowed.append(bytes)  # which an empty array is pickled with
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(io.BytesIO(storage.read(file)), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError, ValueError, OSError):
        raise UserError(f"{file} is not a dictionary of plain arrays, and nothing else is unpickled") from None


def integers(value: Any, what: str, *shape: int | None) -> np.ndarray:
    """An array of this shape, where None is any length. A mask of booleans is refused, or it would name 0 and 1."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.shape == (0,) and not shape[0]:
        return np.zeros([size or 0 for size in shape], np.int64)
    array = array[:, 0] if len(shape) == 1 and array.shape[1:] == (1,) else array
    fits = array.ndim == len(shape) and all(size in (None, own) for size, own in zip(shape, array.shape, strict=True))
    if not fits or array.dtype.kind not in "iuf":
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise UserError(f"{what} must be whole numbers of shape [{wanted}], not {array.dtype} of {list(array.shape)}")
    return whole(array if array.ndim > 1 else array[:, None], what).reshape(array.shape)
