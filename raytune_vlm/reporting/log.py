"""train.log, which takes whatever this process and its children print."""

import os
import tempfile
from contextlib import suppress

from raytune_vlm import storage
from raytune_vlm.credentials import without_secrets


class Log:
    """Starts as a temporary file, because a run folder may not be touched until it is known to be ours."""

    def __init__(self) -> None:
        handle, self.path = tempfile.mkstemp(prefix="raytune-vlm-", suffix=".log")
        self._temporary, self._remote = True, ""
        self._point_at(handle)

    def _point_at(self, handle: int) -> None:
        for descriptor in (1, 2):
            os.dup2(handle, descriptor)
        os.close(handle)

    def move_to(self, uri: str) -> None:
        """Add to the file at `uri` from now on."""
        earlier = storage.read(uri) if storage.exists(uri) else b""
        so_far = earlier + storage.read(self.path)
        if storage.is_local(uri):
            os.unlink(self.path)
            self.path, self._temporary = storage.locate(uri)[1], False
        else:
            self._remote = uri
        storage.write(self.path, so_far)
        self._point_at(os.open(self.path, os.O_WRONLY | os.O_APPEND))

    def close(self) -> None:
        with suppress(OSError):  # a full disk must not hide the error that it has already caused
            text = storage.read(self.path).decode(errors="replace")
            if (clean := without_secrets(text)) != text or self._remote:
                storage.write(self._remote or self.path, clean.encode())
        if self._temporary:
            os.unlink(self.path)
