"""For few tokens: each pair runs gemm's or quantized_gemm's one-row kernel, along the grid's second axis.

The first product lets the second start only once all earlier kernels have ended. So the second may read the ids and its
weights while it waits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon

from torch_ferrum.launch import Launch
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.experts.problem import Product
from torch_ferrum.triton.gemm import vector
from torch_ferrum.triton.quantized import vector as quantized
from torch_ferrum.triton.runtime.launcher import Kernel

Vector = vector.Vector | quantized.Vector


class ByPair(NamedTuple):
    first: Vector
    second: Vector

    def plan(self, first: Product, second: Product) -> tuple[Launch, Launch]:
        return _plan(self.first, first), _plan(self.second, second)


def _plan(config: Vector, product: Product) -> Launch:
    problem, pointers = product.for_one_expert, (product.out, product.x, product.weight, product.ids)
    if isinstance(config, vector.Vector):
        function, (programs, values) = _float_pairs, config.cut(problem)
    else:
        assert product.packed
        function, (programs, values) = _packed_pairs, config.cut(product.packed, problem)
    grid = (programs, product.ids.numel)
    return Kernel(function, grid, *pointers, product.norm_weight, **values, **product.arguments)


@triton.jit
def _find_pair(ids: Pointer, experts: Count, FIRST: Const, PDL: Const) -> tuple[Block, Block, Block]:
    """This program's pair, its expert, and whether that exists."""
    if FIRST:
        await_earlier_kernels(PDL)
        let_next_kernel_start(PDL)
    expert = tl.load(ids + tl.program_id(1), volatile=True).to(tl.int64)
    exists = (expert >= 0) & (expert < experts)
    return tl.program_id(1), tl.where(exists, expert, 0), exists


@triton.jit
def _float_pairs(
    out: Pointer,
    x: Pointer,
    stack: Pointer,
    ids: Pointer,
    norm_weight: Pointer,
    experts: Count,
    sharing: Count,
    x_stride: Extent,
    expert_stride: Extent,
    width: Extent,
    depth: Extent,
    weight_stride: Extent,
    eps: Real,
    ahead: Count,
    ACTIVATION: Const,
    GATED: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    STEPS: Const,
    EARLY: Const,
    TOGETHER: Const,
    THREADS: Const,
    PDL: Const,
) -> None:
    pair, expert, exists = _find_pair(ids, experts, GATED, PDL)
    if exists:
        vector.gemv(
            *(out + pair * width, x + pair // sharing * x_stride, stack + expert * expert_stride, None, None),
            *(norm_weight, width, depth, weight_stride, eps, ahead),
            ACTIVATION,
            GATED,
            BLOCK_N,
            BLOCK_K,
            STEPS,
            EARLY,
            TOGETHER,
            THREADS,
            PDL and not GATED,
        )
    else:
        await_earlier_kernels(PDL)  # a kernel must not end before those ahead of it


@gluon.jit
def _packed_pairs(
    out: Pointer,
    x: Pointer,
    stack: Pointer,
    ids: Pointer,
    norm_weight: Pointer,
    experts: Count,
    sharing: Count,
    x_stride: Extent,
    expert_stride: Extent,
    width: Extent,
    tiles: Count,
    eps: Real,
    X_AHEAD: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    TILES: Const,
    AHEAD: Const,
    BLOCKS: Const,
    PDL: Const,
) -> None:
    pair, expert, exists = _find_pair(ids, experts, GATED, PDL)
    if exists:
        quantized.quantized_gemv(
            *(out + pair * width, x + pair // sharing * x_stride, stack + expert * expert_stride, None, None),
            *(norm_weight, width, tiles, eps),
            X_AHEAD,
            LAYOUT,
            ACTIVATION,
            GATED,
            True,
            TILES,
            AHEAD,
            BLOCKS,
            PDL and not GATED,
        )
    else:
        await_earlier_kernels(PDL)
