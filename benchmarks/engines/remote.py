"""An object that lives in a fresh process, whose methods are called and timed there."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class Remote:
    """Calls can be queued with `send`, so that several processes work at once. Their output goes to `log`."""

    def __init__(self, subject: object, log: Path, timeout: float) -> None:
        # Killing an engine leaves its semaphores for Python to remove, which is no cause for a warning.
        os.environ.setdefault("PYTHONWARNINGS", "ignore::UserWarning:multiprocessing.resource_tracker")
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(subject, other_end, log))
        self._process.start()
        other_end.close()
        self._log, self._timeout = log, timeout

    def send(self, method: str, *args: object) -> None:
        self._deadline = time.monotonic() + self._timeout
        with contextlib.suppress(OSError):  # `receive` will tell
            self._pipe.send((method, args))

    def receive(self) -> tuple[Any, float]:
        """The result of the oldest call, and the seconds that it took."""
        result: Any
        try:
            answered = self._pipe.poll(max(self._deadline - time.monotonic(), 0))
            failure, result = self._pipe.recv() if answered else (f"no result within {self._timeout:.3g} s", None)
        except (EOFError, OSError):
            answered, failure = False, "the process died"
        if not answered:
            self.close()
        if failure:
            # vLLM raises a general error, having logged the cause in a process of its own.
            logged = re.findall(r"\w+Error: .{0,300}", self._log.read_text(errors="replace"))
            print(f"{self._log} has:", *list(dict.fromkeys(logged))[-5:], sep="\n    ", file=sys.stderr, flush=True)
            raise RuntimeError(failure)
        return result

    def call(self, method: str, *args: object) -> tuple[Any, float]:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            assert self._process.pid
            with contextlib.suppress(ProcessLookupError):  # it has no group of its own yet
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()


def _serve(subject: object, pipe: Connection, log: Path) -> None:
    os.setpgid(0, 0)  # so that the processes that an engine starts can be ended with it
    threading.Thread(target=_end_with_parent).start()
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    while True:
        method, args = pipe.recv()
        try:
            start = time.perf_counter()
            result = getattr(subject, method)(*args)
            pipe.send((None, (result, time.perf_counter() - start)))
        except Exception as error:
            traceback.print_exc()
            pipe.send((f"{type(error).__name__}: {error}", None))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
