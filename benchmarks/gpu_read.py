"""A kernel that does nothing but read."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192


@triton.jit
def _sum_blocks(data: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(data + block * BLOCK + tl.arange(0, BLOCK))))


def read(data: Tensor) -> Tensor:
    """The sum of each whole block."""
    sums = data.new_empty(len(data) // BLOCK)
    _sum_blocks[(len(sums),)](data, sums, BLOCK, num_warps=8)
    return sums
