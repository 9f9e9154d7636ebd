"""Sums in a fixed order. That of `tl.sum` follows the block's layout, which a stride or an alignment can change."""

import triton
import triton.language as tl

from torch_ferrum.triton.common.language import Block, Const


@triton.jit
def pairwise_sum(block: Block, RUN: Const = 1 << 30) -> Block:
    """Of each row, as a tree of sums of two. Halves meet until RUN columns remain, and from then on neighbours."""
    ROWS: Const = block.shape[0]
    HALF: Const = block.shape[1] // 2
    if HALF <= 1:
        return tl.sum(block, 1)
    elif HALF >= RUN:
        return pairwise_sum(tl.sum(block.reshape(ROWS, 2, HALF), 1), RUN)
    else:
        return pairwise_sum(tl.sum(block.reshape(ROWS, HALF, 2), 2), RUN)


@triton.jit
def row_sums(block: Block, INVARIANT: Const) -> Block:
    return pairwise_sum(block) if INVARIANT else tl.sum(block, 1)


@triton.jit
def block_sum(block: Block, INVARIANT: Const) -> Block:
    return tl.sum(pairwise_sum(block.reshape(1, block.numel))) if INVARIANT else tl.sum(block)
