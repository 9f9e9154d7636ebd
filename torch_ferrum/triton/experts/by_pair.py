"""For few tokens: each pair runs gemm's or quantized_gemm's one-row kernel, along the grid's second axis.

The first product lets the second start only once all earlier kernels have ended. So the second may read the ids and its
weights while it waits.
"""

from collections.abc import Sequence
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
from torch_ferrum.triton.experts.groups import bias_start
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm import vector
from torch_ferrum.triton.quantized import vector as quantized
from torch_ferrum.triton.runtime.launcher import Kernel

AnyVector = vector.Vector | quantized.PackedVector


class ByPair(NamedTuple):
    first: AnyVector
    second: AnyVector
    up: AnyVector | None = None

    def plan(self, products: Sequence[ExpertGemm]) -> list[Launch]:
        return list(map(_plan, filter(None, self), products))


def _plan(config: AnyVector, product: ExpertGemm) -> Launch:
    problem = product.for_one_expert
    if isinstance(config, vector.Vector):
        function, (programs, values) = _float_pairs, config.cut(problem)
    else:
        assert product.packed
        function, (programs, values) = _packed_pairs, config.cut(product.packed, problem)
    grid = (programs, product.ids.numel)
    return Kernel(function, grid, *product.pointers(product.ids), **values, **product.arguments)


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
    bias: Pointer,
    norm_weight: Pointer,
    ids: Pointer,
    experts: Count,
    pairs_per_row: Count,
    x_stride: Extent,
    expert_stride: Extent,
    N_out: Extent,
    K: Extent,
    weight_stride: Extent,
    eps: Real,
    prefetch_k: Count,
    ACTIVATION: Const,
    GATED: Const,
    FIRST: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    STEPS: Const,
    EARLY: Const,
    TOGETHER: Const,
    THREADS: Const,
    PDL: Const,
) -> None:
    pair, expert, exists = _find_pair(ids, experts, FIRST, PDL)
    if exists:
        own_bias = bias + bias_start(expert, N_out, GATED) if bias is not None else None
        vector.gemv(
            *(out + pair * N_out, x + pair // pairs_per_row * x_stride, stack + expert * expert_stride),
            own_bias,
            *(None, norm_weight, N_out, K, weight_stride, eps, prefetch_k),
            ACTIVATION,
            GATED,
            BLOCK_N,
            BLOCK_K,
            STEPS,
            EARLY,
            TOGETHER,
            THREADS,
            PDL and not FIRST,
        )
    else:
        await_earlier_kernels(PDL)  # a kernel must not end before those ahead of it


@gluon.jit
def _packed_pairs(
    out: Pointer,
    x: Pointer,
    stack: Pointer,
    bias: Pointer,
    norm_weight: Pointer,
    ids: Pointer,
    experts: Count,
    pairs_per_row: Count,
    x_stride: Extent,
    expert_stride: Extent,
    N_out: Extent,
    tiles: Count,
    eps: Real,
    X_STAGES: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    FIRST: Const,
    TILES: Const,
    STAGES: Const,
    BLOCKS: Const,
    PDL: Const,
) -> None:
    pair, expert, exists = _find_pair(ids, experts, FIRST, PDL)
    if exists:
        own_bias = bias + bias_start(expert, N_out, GATED) if bias is not None else None
        quantized.quantized_gemv(
            *(out + pair * N_out, x + pair // pairs_per_row * x_stride, stack + expert * expert_stride),
            own_bias,
            *(None, norm_weight, N_out, tiles, eps),
            X_STAGES,
            LAYOUT,
            ACTIVATION,
            GATED,
            True,
            TILES,
            STAGES,
            BLOCKS,
            PDL and not FIRST,
        )
    else:
        await_earlier_kernels(PDL)
