"""Elementwise updates in place, on any strides."""

import math
from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, in_memory_order
from torch_ferrum.triton.common.language import Const, Count, Extent, Extents, Pointer, Real, begin, load_float, tile
from torch_ferrum.triton.runtime.launcher import Kernel, tiling


@triton.jit
def _update(
    x: Pointer,
    y: Pointer,
    factor: Real,
    rows: Count,
    width: Extent,
    shape: Extents,
    x_strides: Extents,
    y_strides: Extents,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    """`x += factor * y`, or `x *= factor` without y. Dimensions are listed innermost first."""
    begin(PDL)
    row, column, inside = tile(rows, width, ROWS, COLUMNS)
    x_at, y_at = column * x_strides[0] + 0 * row, column * y_strides[0] + 0 * row
    for axis in tl.static_range(1, len(shape)):
        index = row if axis == len(shape) - 1 else row % shape[axis]
        x_at += index * x_strides[axis]
        y_at += index * y_strides[axis]
        row //= shape[axis]
    value = load_float(x + x_at, inside)
    if y is None:
        value *= factor
    else:
        value += factor * load_float(y + y_at, inside)
    tl.store(x + x_at, value, inside)


def add_inplace(x: Spec, y: Spec | None, alpha: float) -> Launch:
    target, source = in_memory_order(x, y or x)
    shape, strides = target.shape, (target.strides, source.strides)
    programs, cut = tiling(math.prod(shape[:-1]), shape[-1])
    walk: dict[str, Any] = {"shape": shape[::-1], "x_strides": strides[0][::-1], "y_strides": strides[1][::-1]}
    return Kernel(_update, programs, x, y, factor=alpha, **walk, **cut)


def scale_inplace(x: Spec, scale: float) -> Launch:
    update = add_inplace(x, None, scale)
    return lambda x: update(x, None)
