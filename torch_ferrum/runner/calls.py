"""Calls that block: the thread that waits for a result takes the engine's steps."""

import functools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from torch_ferrum import interrupts
from torch_ferrum.runner.engine.loop import Engine
from torch_ferrum.runner.engine.request import Request

if TYPE_CHECKING:
    from torch_ferrum.runner.parallel.ranks import Ranks


class Call:
    """Its requests are in the engine from the first item that is asked for until the iterator ends or is dropped."""

    def __init__(self, requests: list[Request], engine: Engine, ranks: "Ranks | None") -> None:
        engine.check_mode()
        self.requests, self._engine, self._ranks = requests, engine, ranks
        self._is_closed = False

    def finished_requests(self) -> Generator[Request, None, None]:
        with self._serving():
            for request in self.requests:
                self._step_until(request)
                if self._is_closed:
                    return
                request.raise_fault()
                yield request

    def pieces(self) -> Generator[str, None, None]:
        (request,), sent = self.requests, 0
        assert request.text
        with self._serving():
            while not self._is_closed and (not request.finish_reason or sent < len(request.text.pieces)):
                if sent < len(pieces := request.text.pieces):
                    yield pieces[sent]
                    sent += 1
                else:
                    self._step_until(request, sent + 1)
        request.raise_fault()

    def close(self) -> None:
        """Another thread may be inside the iterator, which then ends after its step."""
        if self._ranks:
            self._ranks.check_thread()
        self._is_closed = True
        self._engine.abort(self.requests)

    @interrupts.contextmanager
    def _serving(self) -> Iterator[None]:
        if self._ranks and not self._is_closed:
            self._ranks.agree_on_requests(self.requests, self._engine)
        with interrupts.finishing(functools.partial(self._engine.abort, self.requests)):
            self._engine.add(self.requests)
            yield

    def _step_until(self, request: Request, pieces: int | None = None) -> None:
        """Steps until the request has finished, or has that many pieces of text."""
        is_first = True
        while not (request.finish_reason or (pieces and request.text and len(request.text.pieces) >= pieces)):
            if self._ranks:
                self._ranks.check_thread()
            self._engine.step(check_weights=is_first)
            is_first = False
