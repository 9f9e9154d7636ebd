"""How the programs of a grouped GEMM with packed weights find their work in `Grouped.table`.

As in by_pair.py, the first product lets the second start only once all earlier kernels have ended. So the second may
read the table and its weights while it waits.
"""

from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.runtime.launcher import Kernel


def packed_kernel(function: Any, product: ExpertGemm, table: Spec, tiles: int, **values: Any) -> Launch:
    """A program for each group and each block of `tiles` tiles."""
    weight, (groups, entries) = product.packed, table.shape
    assert weight
    values |= {"ROWS": entries - 1, "TILES": tiles, "BLOCKS": weight.blocks, "SHRUNK": weight.shrinks(product.x.dtype)}
    values |= weight.arguments | product.for_one_expert.epilogue | product.arguments
    programs = groups * triton.cdiv(weight.records.shape[0], tiles)
    return Kernel(function, programs, *product.pointers(table), **values)


@triton.jit
def find_group(table: Pointer, tiles: Count, ROWS: Const, TILES: Const, FIRST: Const, PDL: Const) -> tuple[Block, ...]:
    """This program's expert, or -1; where its pairs are listed; and which block of TILES tiles it has."""
    await_earlier_kernels(PDL and FIRST)
    let_next_kernel_start(PDL)
    blocks = (tiles + TILES - 1) // TILES
    group = table + tl.program_id(0) // blocks * (1 + ROWS)
    return tl.load(group, volatile=True), group + 1, tl.program_id(0) % blocks


@triton.jit
def bias_start(expert: Block, N_out: Extent, GATED: Const) -> Block:
    return expert * N_out * (2 if GATED else 1)
