"""Errors, in the form that OpenAI's clients read."""

import contextlib
import json
import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from starlette.responses import Response

log = logging.getLogger("torch_ferrum.server")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, which unlike UTF-8 can hold half a surrogate pair that a request brought along."""
    return Response(json.dumps(content), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Logs an unforeseen error, without its message: that may quote a prompt."""
        if isinstance(error, ApiError):
            return error
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed with %s:\n%s", type(error).__name__, frames)
        is_explained = isinstance(error, FloatingPointError | torch.OutOfMemoryError)
        return cls(str(error) if is_explained else f"the server failed with {type(error).__name__}", status=500)

    @classmethod
    def of_invalid_body(cls, problems: Sequence[Mapping[str, Any]]) -> "ApiError":
        """From pydantic's list. A union has an entry for each alternative, and the deepest came closest."""
        problem = max(problems, key=lambda each: len(each["loc"]))
        if problem["type"] == "json_invalid":
            return cls(f"the body is not valid JSON: {problem['ctx']['error']} at character {problem['loc'][1]}")
        path = ".".join(map(str, problem["loc"][1:]))
        if not path and problem["type"] != "value_error":
            return cls("the body must be a JSON object, sent with Content-Type: application/json")
        if problem["type"] == "extra_forbidden":
            return cls(f"{path} is not supported", path, code="unsupported_parameter")
        message = problem["msg"].removeprefix("Value error, ")
        return cls(f"{path}: {message}", path) if path else cls(message)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """`LLM` refuses a prompt or an option with one of these."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ApiError(str(error)) from None
