"""Runs the application under uvicorn."""

import contextlib
import gc
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, or they would send on one as it closes
_SWITCH_SECONDS = 2e-4
"""The engine's thread gives up the GIL in each op, and by default waits 5 ms for a busy event loop to return it."""
_OPEN_FILES = 10_240  # the most that macOS grants


def bind(host: str, port: int) -> socket.socket:
    """The socket does not listen yet, so a health check fails at once while the model loads."""
    try:
        *kind, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if the name has both
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {host!r}: {error.strerror}") from None
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def _server_of(app: ASGIApp, listener: socket.socket, drain_seconds: int = 10) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    listener.listen(config.backlog)
    return uvicorn.Server(config)


@contextlib.contextmanager
def in_background(app: ASGIApp) -> Iterator[str]:
    """Serves from a thread, on a free port of the loopback address. Gives the base URL."""
    with bind("127.0.0.1", 0) as listener:
        server = _server_of(app, listener)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield _url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def suit_process_to_serving() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # each client takes a file, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _OPEN_FILES), hard))
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # a full collection over all that torch and transformers have made stalls every stream


def run(app: ASGIApp, listener: socket.socket, drain_seconds: int) -> None:
    """Returns once SIGTERM has come and the requests under way are answered."""
    suit_process_to_serving()
    server = _server_of(app, listener, drain_seconds)
    # uvicorn raises the signal again after draining, which would make a clean stop look like a kill.
    signal.signal(signal.SIGTERM, server.handle_exit)
    print(f"Serving at {_url_of(listener)}", file=sys.stderr, flush=True)
    server.run([listener])
