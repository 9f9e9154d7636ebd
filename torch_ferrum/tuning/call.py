"""What the tuner knows about a call, and how it speaks of one."""

import logging
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

log = logging.getLogger("torch_ferrum.tuning")

CIRCUMSTANCES = (IndexError, torch.OutOfMemoryError)
"""Errors that speak of the caller's indices or of the machine, not of a kernel."""


class TunedCall(NamedTuple):
    """The call for which a candidate is needed. Positions count the tensors that its launch takes."""

    op: str
    device: torch.device
    outputs: int
    """This many leading tensors are fresh outputs."""
    written: Sequence[int]
    """Positions of the arguments that the op mutates."""
    backend: Callable[[str], ModuleType]
    """Finds the back end's `runtime.device` or `runtime.capture` module."""
    exact: bool = False
    """Whether a candidate must give the fallback's very bits."""


class TuningError(RuntimeError):
    """An op's fallback is missing or broken, so there is nothing to trust."""


class Inconclusive(Exception):
    """This call cannot settle its problem, though another call might."""


def summary(error: BaseException) -> str:
    """One line: a compiler's message can run to pages, and ends with the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0] if len(lines) == 1 else f'{lines[0]} ... {lines[-1]}'}"
