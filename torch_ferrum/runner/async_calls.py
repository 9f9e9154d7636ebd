"""Calls from asyncio: one thread takes the engine's steps for all of them, so that no event loop blocks."""

import asyncio
import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from torch_ferrum.runner.engine.loop import Engine
from torch_ferrum.runner.engine.request import Request


class AsyncCall:
    """Its requests join the engine at the first wait. Cancelling a wait closes the call."""

    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, requests: list[Request], driver: "Driver", streams: bool = False) -> None:
        driver.engine.check_mode()
        self.requests, self._driver, self._streams = requests, driver, streams
        self.news = asyncio.Event()
        self.error: BaseException | None = None
        self.is_closed = self.has_left = False
        self._unfinished, self._announced = deque(requests), len(requests[0].tokens) if streams else 0

    async def wait(self, is_ready: Callable[[], object] = bool) -> None:
        """Until `is_ready()`, or until the requests have left the engine."""
        try:
            if not self.loop:
                self.loop = asyncio.get_running_loop()
                self._driver.add(self)
            while not (self.has_left or is_ready()):
                self.news.clear()
                await self.news.wait()
        except BaseException:
            self.close()
            raise
        if self.error:
            raise self.error

    def close(self) -> None:
        """Takes no lock, so it suits any thread, and a finalizer."""
        self.is_closed = True
        self._driver.engine.cancel(self.requests)

    def is_over(self) -> bool:
        while self._unfinished and self._unfinished[0].finish_reason:
            if self._unfinished.popleft().fault:
                return True
        return not self._unfinished or bool(self.error) or bool(self.loop and self.loop.is_closed())

    def has_new_tokens(self) -> bool:
        if not self._streams:
            return False
        known, self._announced = self._announced, len(self.requests[0].tokens)
        return known != self._announced


class Driver:
    """Steps while there are calls, whether or not anyone reads their results."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._worker = ThreadPoolExecutor(1, "ferrum-engine")
        self._lock = threading.Lock()
        self._calls: list[AsyncCall] = []
        self._is_running = False

    def add(self, call: AsyncCall) -> None:
        with self._lock:
            if not self._is_running:
                self._worker.submit(self._run)
            self._is_running = True
            self._calls.append(call)
            self.engine.add(call.requests)

    def _run(self) -> None:
        while calls := self._current_calls():
            try:
                self.engine.step()
            except BaseException as error:
                # Out of memory, most likely. The newest call that took part gives way, and the others are recomputed.
                calls = self._current_calls()  # one may have joined since
                running = [call for call in calls if any(request.tables for request in call.requests)]
                (running or calls)[-1].error = error
            self._announce(calls)

    def _current_calls(self) -> list[AsyncCall]:
        with self._lock:
            self._calls = [call for call in self._calls if not call.has_left]
            self._is_running = bool(self._calls)
            return list(self._calls)

    def _announce(self, calls: list[AsyncCall]) -> None:
        """Wakes each event loop once, however many of its calls have news."""
        news = defaultdict(list)
        for call in calls:
            if call.is_over():
                self._remove(call)
            if call.has_left or call.has_new_tokens():
                news[call.loop].append(call.news)
        for loop, events in news.items():
            assert loop
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_set_all, events)

    def _remove(self, call: AsyncCall) -> None:
        try:
            self.engine.abort(call.requests)
        except BaseException as error:  # a device that has failed for good
            call.error = call.error or error
        call.has_left = True


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
