"""Does jobs in forked processes. Threads would gain little, as most of a compilation holds Python's lock."""

import contextlib
import gc
import os
import signal
import warnings
from collections.abc import Callable, Sequence

_SECONDS_PER_JOB = 60
"""A lock that another thread held during the fork is never released in the child. This ends such a child."""


def in_processes(jobs: Sequence[Callable[[], object]], processes: int) -> None:
    """The jobs leave their results on disk, and must not touch the GPU. One that fails is simply left undone."""
    children = []
    with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for first in range(min(processes, len(jobs))):
            if not (child := os.fork()):
                _work(jobs[first::processes])
            children.append(child)
    for child in children:
        with contextlib.suppress(ChildProcessError):  # the program may reap its children itself
            os.waitpid(child, 0)


def _work(jobs: Sequence[Callable[[], object]]) -> None:
    try:
        gc.disable()  # a collection could free a tensor of the parent's through its CUDA context
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        for job in jobs:
            signal.alarm(_SECONDS_PER_JOB)
            with contextlib.suppress(Exception):
                job()
    finally:
        os._exit(0)
