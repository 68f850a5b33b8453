"""Failures in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError


class ApiError(Exception):
    """`param` is the request's field that is at fault, such as `messages[0].content`."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self)[:2000], "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(why, param, "unsupported_parameter")


def explain(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.100}" for part in first["loc"]).lstrip(".")
    if first["type"] == "extra_forbidden":
        return unsupported(param, "this server does not support it")
    if first["type"] == "model_type":
        return ApiError(f"{'it' if param else 'the body'} must be a JSON object", param or None, "invalid_type")
    code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
    return ApiError(first["msg"].removeprefix("Value error, "), param or None, code)
