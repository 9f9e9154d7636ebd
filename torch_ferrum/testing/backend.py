"""The places where a case can run."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ferrum.ops import backends
from torch_ferrum.ops.registry import triton_on_cpu
from torch_ferrum.testing.case import Arguments

INTERPRETER_ELEMENTS = 30_000
DEVICES = ("cpu", "cuda", "mps")


@dataclass(frozen=True)
class Backend:
    name: str
    device: torch.device
    absence: Callable[[], str | None] = lambda: None
    """Why nothing can run here, if so."""
    objection: Callable[[Arguments, torch.dtype], str | None] = lambda arguments, dtype: None
    """Why these arguments cannot run here, if so."""
    active: Callable[[], AbstractContextManager] = contextlib.nullcontext
    """Entered around each run."""


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _cuda_absence() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no CUDA device"
    if reason := backends.objection(torch.device("cuda")):
        return reason
    return "TRITON_INTERPRET=1 keeps Triton's kernels off the GPU" if _interpreting() else None


def _mps_absence() -> str | None:
    return None if torch.mps.is_available() else "torch sees no MPS device"


def _interpreter_absence() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None if _interpreting() else "needs TRITON_INTERPRET=1 before Triton is imported"


def _interpreter_objection(arguments: Arguments, dtype: torch.dtype) -> str | None:
    if dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    elements = sum(value.numel() for value in arguments.values() if isinstance(value, Tensor))
    return "too large for Triton's interpreter" if elements > INTERPRETER_ELEMENTS else None


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("cpu", torch.device("cpu")),
        Backend("cuda", torch.device("cuda"), _cuda_absence),
        Backend("mps", torch.device("mps"), _mps_absence),
        Backend("interpreter", torch.device("cpu"), _interpreter_absence, _interpreter_objection, triton_on_cpu),
    )
}
