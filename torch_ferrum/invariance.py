"""Batch invariance: each row of an op's result depends on that row's inputs alone, bit for bit.

The mode is part of a plan's key. A planner that sees it offers only kernels whose sums run in one order, which the
weight's shape and absolute key positions fix, and never the number of rows.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch_ferrum import interrupts

Result = TypeVar("Result")

_mode = contextvars.ContextVar("batch_invariant", default=False)

is_batch_invariant: Callable[[], bool] = _mode.get


@interrupts.contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """In this block, in this thread or asyncio task, a row's result has the same bits in any batch."""
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    with interrupts.finishing(functools.partial(_mode.set, _mode.get())):
        _mode.set(enabled)
        yield


def run_in_mode(enabled: bool, work: Callable[[], Result]) -> Result:
    """Like the block, for a hot path."""
    context = contextvars.copy_context()
    context.run(_mode.set, enabled)
    return context.run(work)
