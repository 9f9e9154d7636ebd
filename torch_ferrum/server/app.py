"""The routes."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

import fastapi
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from torch_ferrum.ops.checks import require
from torch_ferrum.runner import LLM
from torch_ferrum.server.chat import ChatGeneration
from torch_ferrum.server.completions import TextGeneration
from torch_ferrum.server.errors import ApiError, json_response, refusals
from torch_ferrum.server.gate import HEALTH, Admission, Gate
from torch_ferrum.server.generation import Generation
from torch_ferrum.server.protocol import ChatRequest, CompletionRequest, Request
from torch_ferrum.server.served_model import ServedModel

Body = TypeVar("Body", bound=Request)

_CHUNKS_PER_SECOND = 2000
"""For all streams together. Sending shares the GIL with the engine, so a busy server sends longer chunks instead."""
_SHORTEST_PAUSE = 0.002
_QUICK_BYTES = 16 << 10
"""The event loop tokenizes a body up to this size itself. More threads would leave the engine less of the GIL."""


def create_app(
    llm: LLM,
    name: str,
    *,
    api_key: str | None = None,
    loopback_only: bool = True,
    max_sequences: int = 2048,
    max_body_bytes: int = 16 << 20,
    response_template: dict[str, Any] | None = None,
) -> fastapi.FastAPI:
    """An ASGI application that serves `llm` as the model `name`.

    With `loopback_only` and no `api_key`, it refuses requests that were addressed to any host but this one's loopback.
    """
    require(api_key != "", "api_key", "not be empty", api_key)
    model, admission = ServedModel(llm, name, response_template), Admission(max_sequences)
    # FastAPI's pages of documentation load scripts from the web, and its telemetry would log what fails validation.
    app = fastapi.FastAPI(openapi_url=None, telemetry={"logs": False})
    app.add_middleware(Gate, api_key, loopback_only, max_body_bytes, admission)
    for kind in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)

    def pause() -> float:
        seconds = admission.sequences / _CHUNKS_PER_SECOND
        return seconds if seconds >= _SHORTEST_PAUSE else 0

    async def answer(kind: Callable[[ServedModel, Body], Generation], body: Body, http: fastapi.Request) -> Response:
        model.check_name(body.model)
        if body.sequences > max_sequences:
            raise ApiError(f"the request asks for {body.sequences} sequences, but the limit is {max_sequences}")
        http.state.places.enter_context(admission.place(body.sequences - 1))
        try:
            with refusals():
                is_quick = body.is_plain and len(await http.body()) <= _QUICK_BYTES
                generation = kind(model, body) if is_quick else await asyncio.to_thread(kind, model, body)
            return generation.streamed(pause) if body.stream else await generation.whole()
        except Exception as error:
            return model.failure(error).response()

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest, http: fastapi.Request) -> Response:
        return await answer(ChatGeneration, body, http)

    @app.post("/v1/completions")
    async def complete(body: CompletionRequest, http: fastapi.Request) -> Response:
        return await answer(TextGeneration, body, http)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model.description()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model.check_name(name)
        return json_response(model.description())

    @app.get(HEALTH)
    async def health() -> Response:
        await model.check_health()
        return json_response({"status": "ok", "sequences": admission.sequences})

    return app


async def _error_response(_: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = ApiError.of_invalid_body(error.errors())
    elif isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    return ApiError.of(error).response()
