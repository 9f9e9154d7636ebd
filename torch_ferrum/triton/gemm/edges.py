"""Keeps TMA's blocks of x inside it. Filling a row past the end with zeros takes four times as long as copying one.

The last block moves back over the one before, and a block that is taller than x is two halves that overlap. A row that
is computed twice gets the same values both times.
"""

import triton
import triton.language as tl

from torch_ferrum.launch import Spec
from torch_ferrum.triton.common.language import Block, Const, Count
from torch_ferrum.triton.runtime.launcher import TmaDescriptor

_MIN_HALF = 16


def in_halves(x: Spec, block_m: int, block_k: int) -> TmaDescriptor:
    """Of `[half, row, k]`, with one or two halves in a block."""
    (rows, k), half = x.shape, block_m // 2
    halves, distance = (2, min(half, rows - half)) if _MIN_HALF <= half < rows else (1, 0)
    stacked = x._replace(shape=(halves, rows - distance, k), strides=(distance * x.strides[0], *x.strides))
    return TmaDescriptor(stacked, [halves, block_m // halves, block_k])


@triton.jit
def first_row(down: Block, rows: Count, BLOCK_M: Const) -> Block:
    return tl.maximum(tl.minimum(down * BLOCK_M, rows - BLOCK_M), 0)


@triton.jit
def row_in_block(index: Block, rows: Count, HALVES: Const, HEIGHT: Const) -> Block:
    """Which row of x, counted from the first, is at `index` in a block of `in_halves`."""
    return index - index // HEIGHT * tl.maximum(HALVES * HEIGHT - rows, 0)
