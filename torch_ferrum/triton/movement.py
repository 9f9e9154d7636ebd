"""Exact copies."""

import functools

import torch
import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, moving_safely
from torch_ferrum.triton.kernel import Kernel, tiling
from torch_ferrum.triton.language import Const, Count, Extent, Extents, Pointer, begin, program, tile

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COPY_BYTES = 8192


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
