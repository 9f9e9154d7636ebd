"""Lets a thread's launches be recorded or skipped."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

Sink = Callable[[Any, Sequence[Tensor | None]], None]
"""Takes a back end's description of a kernel, and the tensors of one launch."""


class Diversion(threading.local):
    sink: Sink | None = None

    @contextlib.contextmanager
    def to(self, sink: Sink) -> Iterator[None]:
        """Hands the calling thread's launches to `sink` in place of running them."""
        previous, self.sink = self.sink, sink
        try:
            yield
        finally:
            self.sink = previous
