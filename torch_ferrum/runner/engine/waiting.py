"""The order in which requests are admitted."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from torch_ferrum.runner.engine.request import Request


class WaitingQueue:
    """Calls take turns, a request at a time, so that a short call never waits for the whole of a long one."""

    def __init__(self) -> None:
        self._calls: deque[deque[Request]] = deque()

    def __bool__(self) -> bool:
        return self.first() is not None

    def __iter__(self) -> Iterator[Request]:
        """In the order of their turns."""
        turns = itertools.chain.from_iterable(itertools.zip_longest(*self._calls))
        return (request for request in turns if request and not request.finish_reason)

    def add(self, call: Iterable[Request]) -> None:
        self._calls.append(deque(call))

    def put_back(self, request: Request) -> None:
        """A preempted request goes before all others."""
        self._calls.appendleft(deque([request]))

    def first(self) -> Request | None:
        """The request whose turn it is. Aborted ones drop out here."""
        while self._calls:
            if not (call := self._calls[0]):
                self._calls.popleft()
            elif call[0].finish_reason:
                call.popleft()
            else:
                return call[0]
        return None

    def pop(self) -> Request:
        """Takes out the request that `first` gave."""
        request = self._calls[0].popleft()
        self._calls.rotate(-1)
        return request
