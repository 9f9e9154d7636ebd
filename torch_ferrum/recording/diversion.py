"""Lets a thread's launches be recorded or skipped."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from torch_ferrum import interrupts

Sink = Callable[[Any, Sequence[Tensor | None]], None]
"""Takes a back end's description of a kernel, and the tensors of one launch."""


class Diversion(threading.local):
    sink: Sink | None = None

    def to(self, sink: Sink) -> AbstractContextManager[None]:
        """Hands the calling thread's launches to `sink` in place of running them."""
        return interrupts.assigned(self, "sink", sink)
