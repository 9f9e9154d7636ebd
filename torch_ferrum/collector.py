"""Spares large imports the garbage collector, which would search their objects again and again and find no garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """What the block makes counts as old from the start. A program that has its own plan for the collector keeps it."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # into the oldest generation
    finally:
        gc.enable()
