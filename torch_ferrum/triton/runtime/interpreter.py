"""Runs a kernel on CPU tensors in Triton's interpreter, with the types that it has on a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from torch_ferrum.triton.common import language
from torch_ferrum.triton.runtime import internals

_scalar = internals.interpreter_scalar()


def run(function: Any, grid: tuple[int, int], pointers: Sequence[Any], values: Sequence[Any]) -> None:
    typed = map(_typed, values, [*internals.parameters_of(function).values()][len(pointers) :])
    with np.errstate(all="ignore"):  # as on a GPU
        function[grid](*pointers, *typed)


def _typed(value: Any, kind: Any) -> Any:
    """Left alone, the interpreter would give a stride 32 bits."""
    if kind is language.Const and value is not None:
        return value if dataclasses.is_dataclass(value) else tl.constexpr(value)  # which would hide its attributes
    if value is None or kind is language.Count:
        return value
    if kind is language.Extents:
        return tuple(_typed(item, language.Extent) for item in value)
    return _scalar(np.array([value], np.float32 if kind is language.Real else np.int64), kind)
