"""Errors, in OpenAI's shape."""

import logging
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

_LONGEST = 2000  # characters of a message, which may quote a client's input
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
log = logging.getLogger("uvicorn.error")


class ApiError(Exception):
    """Raise it anywhere under a route. A `ValueError` there is a 400 too, and anything else a 500."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, dict(_HEADERS.get(status, {}))

    @classmethod
    def of(cls, error: Exception, request_id: str) -> "ApiError":
        traceback.clear_frames(error.__traceback__)  # they hold bodies or tensors, in a cycle that is seldom collected
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return cls.invalid(error.errors(include_url=False, include_input=False)[0])
        if isinstance(error, HTTPException):
            refusal = cls(error.status_code, error.detail)
            refusal.headers |= error.headers or {}
            return refusal
        if isinstance(error, ValueError):
            return cls(400, str(error))
        log.error("request %s failed", request_id, exc_info=error)
        return cls(500, f"{type(error).__name__} in the server, whose log has more under {request_id}")

    @classmethod
    def invalid(cls, fault: Any) -> "ApiError":
        """From one of pydantic's findings."""
        param = ".".join(map(str, fault["loc"]))[:_LONGEST]
        reason = "this field is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        return cls(400, f"{param}: {reason}" if param else reason, param=param or None)

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self)[:_LONGEST].encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
