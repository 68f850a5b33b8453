"""Files that carry their own checksum, so that one write makes them whole and any later damage shows.

A file is made with `BLANK` in it, wherever its format takes free text. `sealed` then puts the file's digest there.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import RunError

KEY = "checksum"
_MARK, _DIGITS = b"raytune_vlm-sha256-v1:", 32
BLANK = _MARK.decode() + "0" * _DIGITS


def _digest(content: bytes, at: int) -> bytes:
    digest, view = hashlib.sha256(), memoryview(content)
    digest.update(view[:at])
    digest.update(view[at + _DIGITS :])
    return digest.hexdigest()[:_DIGITS].encode()


def sealed(content: bytes) -> bytes:
    at = content.rindex(_MARK) + len(_MARK)
    return content[:at] + _digest(content, at) + content[at + _DIGITS :]


def is_sound(content: bytes, unsealed: bool = False) -> bool:
    """`unsealed` is the answer for a file without a checksum, as earlier releases wrote them."""
    if (start := content.rfind(_MARK)) < 0:
        return unsealed
    at = start + len(_MARK)
    return content[at : at + _DIGITS] == _digest(content, at)


def write_json(uri: str, value: Mapping[str, Any]) -> None:
    storage.write(uri, sealed(json.dumps({**value, KEY: BLANK}, separators=(",", ":")).encode()))


def read_json(uri: str, unsealed: bool = False) -> dict[str, Any] | None:
    """None for a file that is missing or damaged: either way, it is made again."""
    with suppress(FileNotFoundError, ValueError):
        if is_sound(content := storage.read(uri), unsealed) and isinstance(value := json.loads(content), dict):
            value.pop(KEY, None)
            return value
    return None


def discard(uri: str, what: str | None = None) -> RunError:
    """Remove this from the cache, so that the next start makes it again, and return the error to raise."""
    try:
        storage.delete(uri)
    except OSError:
        return RunError(f"{what or uri} is damaged or gone, and the cache cannot be written; choose another data.cache")
    return RunError(f"{what or uri} is damaged or gone; run the command again, which rebuilds it")
