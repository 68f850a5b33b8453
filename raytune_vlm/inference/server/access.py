"""Who may call the server."""

import hashlib
import hmac
import ipaddress
import os
from contextlib import suppress
from urllib.parse import urlsplit

from raytune_vlm.errors import UserError
from raytune_vlm.inference.server.errors import ApiError

KEY_VARIABLE = "RAYTUNE_VLM_API_KEY"


def _digest(key: str) -> str:
    return hashlib.sha256(key.strip().encode()).hexdigest()


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def key_digest(host: str) -> str | None:
    """Of the key in the environment, for a server on `host`. Only this goes to Ray, which logs arguments."""
    if (key := os.environ.get(KEY_VARIABLE)) is None:
        if not _is_loopback(host):
            raise UserError(f"other machines can reach {host}, so set {KEY_VARIABLE} to the key that they must send")
        return None
    if not (key.strip() and key.isascii()):
        raise UserError(f"{KEY_VARIABLE} must be ASCII text, and not empty")
    return _digest(key)


def admit(digest: str | None, authorization: str, host: str) -> None:
    """By a request's two headers. Without a key, a web page could point a name of its own at this machine."""
    if digest is None:
        with suppress(ValueError):
            if _is_loopback(urlsplit(f"//{host}").hostname):
                return
        raise ApiError(f"without {KEY_VARIABLE}, the server answers only as localhost", None, "invalid_host", 403)
    scheme, _, key = authorization.partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key), digest):
        raise ApiError("send the server's key as `Authorization: Bearer KEY`", None, "invalid_api_key", 401)
