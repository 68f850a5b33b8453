"""Reads Cream's LMDB form: a database of pickled records, and one of encoded images."""

import io
import pickle
from typing import Any, NoReturn

from raytune_vlm import storage
from raytune_vlm.data.images import MAX_BYTES
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.tasks.sources import require_extra


class _PlainUnpickler(pickle.Unpickler):
    """Builds only what needs no import: dicts, lists, tuples, text, bytes and numbers."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise RecordError(f"its pickle asks for {module}.{name}; only dicts, lists, text and numbers are loaded")


def unpickle(content: bytes) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(content)).load()
    except RecordError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise RecordError(f"it is not a readable pickle: {error!r:.80}") from None


def data_file(database: str) -> str:
    return storage.join(database, "data.mdb")


def fetch(database: str, key: str) -> bytes:
    require_extra("lmdb", "lmdb", "the format `cream_lmdb`")
    import lmdb

    if not storage.is_local(database):
        raise UserError(f"{database}: LMDB cannot be read from a URI; copy it to a folder that every node mounts")
    try:
        opened = lmdb.open(storage.locate(database)[1], readonly=True, lock=False, readahead=False, create=False)
        with opened, opened.begin(buffers=True) as transaction:
            value = transaction.get(key.encode()) if 0 < len(key.encode()) <= opened.max_key_size() else None
            if value is None:
                raise RecordError(f"{storage.name(database)} has no key '{key:.60}'")
            if len(value) > MAX_BYTES:
                raise RecordError(f"the key '{key}' of {storage.name(database)} is over the limit of 64 MiB")
            return bytes(value)
    except lmdb.Error as error:
        raise UserError(f"{database} is not a readable LMDB database: {error}") from None


def count(database: str) -> int:
    try:
        value = fetch(database, "num_data")
        number = int(value) if value.strip().isdigit() else unpickle(value)
        if not isinstance(number, int) or not 0 <= number <= storage.info(data_file(database)).size:
            raise RecordError(f"it is {number!r:.40}")
    except RecordError as error:
        raise UserError(f"{database}: `num_data` must hold the number of records, but {error}") from None
    return number
