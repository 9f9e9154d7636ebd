"""Does jobs in forked processes. Threads would gain little, as most of a compilation holds Python's lock."""

import contextlib
import gc
import os
import signal
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence

_INDEX = struct.Struct("I")
_SECONDS_PER_JOB = 60
"""A lock that another thread held during the fork is never released in the child. This ends such a child."""


def in_processes(jobs: Sequence[Callable[[], object]], processes: int) -> None:
    """The jobs leave their results on disk, and must not touch the GPU. One that fails is simply left undone."""
    children = []
    with (
        contextlib.suppress(OSError),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        tempfile.TemporaryFile(buffering=0) as queue,
    ):
        # The children share their place in this file, so each index goes to whichever is free first.
        queue.write(b"".join(map(_INDEX.pack, range(len(jobs)))))
        queue.seek(0)
        taken = (jobs[_INDEX.unpack(index)[0]] for index in iter(lambda: queue.read(_INDEX.size), b""))
        for _ in range(min(processes, len(jobs))):
            if not (child := os.fork()):
                _work(taken)
            children.append(child)
    for child in children:
        with contextlib.suppress(ChildProcessError):  # the program may reap its children itself
            os.waitpid(child, 0)


def _work(jobs: Iterable[Callable[[], object]]) -> None:
    try:
        gc.disable()  # a collection could free a tensor of the parent's through its CUDA context
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        for job in jobs:
            signal.alarm(_SECONDS_PER_JOB)
            with contextlib.suppress(Exception):
                job()
    finally:
        os._exit(0)
