"""Puts a file in its place whole, or leaves what was there."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.storage import s3
from raytune_vlm.storage.uris import is_local, locate

BLOCK = 1 << 24
_MOVE_LIMIT = 5 << 30  # S3 copies no more in one request


def publish(uri: str, file: Any) -> None:
    """`file` can seek. Only a few blocks of it are in memory at once."""
    if is_local(uri):
        return _on_disk(Path(locate(uri)[1]), file)
    file.seek(0, os.SEEK_END)
    size, found = file.tell(), s3.find(uri)
    file.seek(0)
    if found:
        bucket, key = found
        return bucket.write(key, file.read()) if size <= BLOCK else bucket.upload(key, file, size, BLOCK)
    if size > _MOVE_LIMIT and uri.startswith("s3://"):
        raise UserError(f"{uri}: a file over 5 GiB needs boto3 (the `s3` extra) and plain ?options to be written whole")
    _through_pyarrow(uri, file, size)


def _draft_name() -> str:
    return f".{uuid.uuid4().hex}.part"


def _on_disk(path: Path, file: Any) -> None:
    draft = path.with_name(_draft_name())
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as out:
            shutil.copyfileobj(file, out, BLOCK)
            out.flush()
            os.fsync(out.fileno())
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)  # a full disk names no file, and the draft's name says nothing
        raise
    finally:
        draft.unlink(missing_ok=True)


def _through_pyarrow(uri: str, file: Any, size: int) -> None:
    """pyarrow completes an upload even when it is left by an exception, so one of several blocks goes to a draft."""
    filesystem, path = locate(uri)
    if size <= BLOCK:
        content = file.read()
        with filesystem.open_output_stream(path, compression=None) as out:
            out.write(content)
        return
    draft = f"{path.rpartition('/')[0]}/{_draft_name()}"
    try:
        with filesystem.open_output_stream(draft, compression=None) as out:
            while block := file.read(BLOCK):
                out.write(block)
                out.flush()  # or blocks would queue in memory
        filesystem.move(draft, path)
    except BaseException:
        with suppress(OSError):
            filesystem.delete_file(draft)
        raise
