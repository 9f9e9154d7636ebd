"""Asks L2 for a product's weights while the kernel before it still runs."""

import triton
import triton.language as tl

from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Pointer, prefetch, prefetch_vector, program
from torch_ferrum.triton.gemm.epilogue import weight_row

_FIRST_WAVE = tl.constexpr(2048)
"""Later programs start when the kernel before has ended, and gain nothing by a prefetch."""


@triton.jit
def prefetch_weight(
    weight: Pointer,
    stride: Extent,
    thread: Block,
    block: Block,
    start: Block,
    length: Block,
    N_out: Extent,
    BLOCK_N: Const,
    GATED: Const,
) -> None:
    """Asks for `length` elements from `start` on in each weight row of a block of columns."""
    row, exists = weight_row(block.to(tl.int64), thread, N_out, BLOCK_N, GATED)
    prefetch(weight + row * stride + start, (thread < BLOCK_N) & exists, length)


@triton.jit
def prefetch_rest(
    weight: Pointer,
    stride: Extent,
    norm_weight: Pointer,
    thread: Block,
    N_out: Extent,
    K: Count,
    prefetch_k: Count,
    LOADED: Const,
    HAS_REST: Const,
    BLOCK_N: Const,
    GATED: Const,
) -> None:
    """For a program that holds the first LOADED elements of its weight rows: asks for the next, and the norm's."""
    if HAS_REST:
        length = tl.minimum(K - LOADED, prefetch_k) * (program() < _FIRST_WAVE)
        prefetch_weight(weight, stride, thread, program(), LOADED, length, N_out, BLOCK_N, GATED)
    if tl.program_id(0) == 0:
        prefetch_vector(norm_weight, K, thread)
