"""Runs a kernel on CPU tensors in Triton's interpreter, with the types that it has on a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from torch_ferrum.triton.common import language

_splat = InterpreterBuilder.create_splat


def _splat_keeping_masks(builder: Any, kind: Any, scalar: TensorHandle) -> TensorHandle:
    """The interpreter labels a comparison with its operands' type, so broadcasting it would give integers."""
    return _splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)


InterpreterBuilder.create_splat = _splat_keeping_masks


def run(function: Any, grid: tuple[int, int], pointers: Sequence[Any], values: Sequence[Any]) -> None:
    named = zip(function.arg_names[len(pointers) :], values, strict=True)
    with np.errstate(all="ignore"):  # as on a GPU
        function[grid](*pointers, *(_typed(value, function.fn.__annotations__[name]) for name, value in named))


def _typed(value: Any, kind: Any) -> Any:
    """Left alone, the interpreter would give a stride 32 bits."""
    if kind is language.Const and value is not None:
        return value if dataclasses.is_dataclass(value) else tl.constexpr(value)  # which would hide its attributes
    if value is None or kind is language.Count:
        return value
    if kind is language.Extents:
        return tuple(_typed(item, language.Extent) for item in value)
    data = np.array([value], np.float32 if kind is language.Real else np.int64)
    return tl.tensor(TensorHandle(data, kind), kind)
