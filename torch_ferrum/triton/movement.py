"""Exact copies."""

import functools
import math

import torch
import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, in_memory_order, moving_safely
from torch_ferrum.triton.common.language import Const, Count, Extent, Extents, Pointer, begin, program, tile
from torch_ferrum.triton.runtime.launcher import Kernel, tiling

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COPY_BYTES = 8192
_SIDE = 64
_SHORTEST_TRANSPOSED = _SIDE // 4
"""With a shorter side, most of a tile would be empty."""


@triton.jit
def _embedding_lookup(
    out: Pointer,
    table: Pointer,
    ids: Pointer,
    rows: Count,
    width: Extent,
    table_rows: Count,
    table_strides: Extents,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, column, inside = tile(rows, width, ROWS, COLUMNS)
    index = tl.load(ids + row, row < rows, 0).to(tl.int64)
    known = (index >= 0) & (index < table_rows)
    values = tl.load(table + index * table_strides[0] + column * table_strides[1], inside & known, float("nan"))
    tl.store(out + row * width + column, values, inside)


@triton.jit
def _copy(
    src: Pointer, dst: Pointer, src_offset: Extent, dst_offset: Extent, length: Extent, BLOCK: Const, PDL: Const
) -> None:
    begin(PDL)
    at = program() * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + dst_offset + at, tl.load(src + src_offset + at, at < length), at < length)


@triton.jit
def _turn(
    target: Pointer,
    source: Pointer,
    shape: Extents,
    target_strides: Extents,
    source_strides: Extents,
    SIDE: Const,
    PDL: Const,
) -> None:
    """The first dimension is innermost in the target, and the second in the source."""
    begin(PDL)
    rest, inside = program(), tl.full((SIDE, SIDE), True, tl.int1)
    for axis in tl.static_range(len(shape)):
        if axis < 2:
            count = (shape[axis] + SIDE - 1) // SIDE
            index = rest % count * SIDE + tl.expand_dims(tl.arange(0, SIDE), axis)
            inside &= index < shape[axis]
        else:
            count, index = shape[axis], rest % shape[axis]
        target, source, rest = (
            target + index * target_strides[axis],
            source + index * source_strides[axis],
            rest // count,
        )
    tl.store(target, tl.load(source, inside), inside)


def relayout(target: Spec, source: Spec) -> Launch:
    """`target.copy_(source)`. Where their innermost dimensions differ, torch's accesses would be scattered."""
    target, source = in_memory_order(target, source)
    last, size = len(target.shape) - 1, target.dtype.itemsize
    if (
        1 not in source.strides[:last]
        or size not in _WORDS
        or min(target.shape[last], target.shape[source.strides.index(1)]) < _SHORTEST_TRANSPOSED
    ):
        return torch.Tensor.copy_  # type: ignore[return-value]
    first = (last, source.strides.index(1))
    axes = (*first, *(axis for axis in range(last) if axis not in first))
    shape, to, of = (tuple(values[axis] for axis in axes) for values in (target.shape, target.strides, source.strides))
    programs = triton.cdiv(shape[0], _SIDE) * triton.cdiv(shape[1], _SIDE) * math.prod(shape[2:])
    pointers = (spec._replace(dtype=_WORDS[size]) for spec in (target, source))
    return Kernel(_turn, programs, *pointers, shape=shape, target_strides=to, source_strides=of, SIDE=_SIDE)


def embedding_lookup(out: Spec, table: Spec, ids: Spec) -> Launch:
    programs, cut = tiling(ids.numel, table.shape[1], elements=1024)
    return Kernel(
        _embedding_lookup, programs, out, table, ids, table_rows=table.shape[0], table_strides=table.strides, **cut
    )


def _plan_copy(src: Spec, src_offset: int, dst: Spec, dst_offset: int, length: int) -> Launch:
    # Moves bits as integers, so every dtype of one size shares a kernel.
    size = min(src.dtype.itemsize, 8)
    words, block = src.dtype.itemsize // size, _COPY_BYTES // size
    span = {"src_offset": src_offset * words, "dst_offset": dst_offset * words, "length": length * words}
    src, dst = (spec._replace(dtype=_WORDS[size]) for spec in (src, dst))
    return Kernel(_copy, triton.cdiv(length * words, block), src, dst, BLOCK=block, **span)


copy_slice = functools.partial(moving_safely, _plan_copy)
