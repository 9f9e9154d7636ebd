"""What every request passes on its way in: the key, the limits, and a watch on its client."""

import asyncio
import contextlib
import hmac
import ipaddress
from collections.abc import Iterator
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torch_ferrum.server.errors import ApiError

HEALTH = "/health"


@dataclass
class Admission:
    """Counts the sequences that are running or waiting."""

    limit: int
    sequences: int = 0

    @contextlib.contextmanager
    def place(self, count: int) -> Iterator[None]:
        if self.sequences + count > self.limit:
            message = f"the server is at its limit of {self.limit} sequences; try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self.sequences += count
        try:
            yield
        finally:
            self.sequences -= count


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass
class Gate:
    app: ASGIApp
    api_key: str | None
    loopback_only: bool
    max_body_bytes: int
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_access(request)
            # A request counts as one sequence until its body tells more. The endpoint adds the others.
            with contextlib.ExitStack() as request.state.places, contextlib.suppress(ClientDisconnect):
                request.state.places.enter_context(self.admission.place(int(request.method == "POST")))
                await self._serve_while_connected(request, await self._body(request), send)
        except ApiError as error:
            await error.response()(scope, receive, send)

    def _check_access(self, request: Request) -> None:
        if self.api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        elif self.loopback_only and not is_loopback(request.url.hostname):
            # Any web page could otherwise reach this port, through a name of its own that points here.
            raise ApiError("without an API key, the server answers only to localhost and its addresses", status=403)

    async def _body(self, request: Request) -> bytes:
        too_large = ApiError(f"the body is over the limit of {self.max_body_bytes} bytes", status=413)
        if int(request.headers.get("content-length", 0)) > self.max_body_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self.max_body_bytes:
                raise too_large
        return bytes(body)

    async def _serve_while_connected(self, request: Request, body: bytes, send: Send) -> None:
        """After the body, the only message that can come is that the client has left."""

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def serve() -> None:
            with request.state.places:  # frees them before the client's next request can come
                await self.app(request.scope, replay, send)

        work, departure = asyncio.create_task(serve()), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            work.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await work
