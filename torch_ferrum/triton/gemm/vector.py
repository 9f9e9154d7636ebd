"""gemm for one row (GEMV): each program streams a few weight rows through registers, with the norm fused."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.launch import Launch
from torch_ferrum.triton.common.language import (
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    program,
    start_loads,
    sum_eights,
    widened,
)
from torch_ferrum.triton.gemm.epilogue import finish, halves, weight_rows
from torch_ferrum.triton.gemm.prefetch import prefetch_rest
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.runtime.launcher import Grid, Kernel, in_aligned_rows

MAX_UNROLLED_K = 32768
"""The greatest K for a kernel that unrolls its steps."""


class Vector(NamedTuple):
    block_n: int
    block_k: int
    warps: int
    early: int
    """Steps of a constant weight that are loaded while the kernel before still runs."""
    prefetch: int
    """Further elements of each weight row that are asked for meanwhile."""
    together: int = 1
    """Steps whose loads start together."""

    def plan(self, problem: Problem) -> Launch:
        programs, values = self.cut(problem)
        return Kernel(gemv, programs, *problem.tensors, **values)

    def cut(self, problem: Problem) -> Grid:
        values = dict(
            K=problem.k,
            weight_stride=problem.weight.strides[0],
            eps=problem.eps,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            STEPS=triton.cdiv(problem.k, self.block_k),
            EARLY=self.early * problem.constant_weight,
            TOGETHER=self.together,
            prefetch_k=self.prefetch * in_aligned_rows(problem.weight),
            THREADS=32 * self.warps,
            num_warps=self.warps,
            **problem.epilogue,
        )
        return Grid(triton.cdiv(problem.n, self.block_n), values)


@triton.jit
def gemv(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    norm_weight: Pointer,
    N_out: Extent,
    K: Extent,
    weight_stride: Extent,
    eps: Real,
    prefetch_k: Count,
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
    let_next_kernel_start(PDL)
    n, live = weight_rows(program(), N_out, BLOCK_N, GATED)
    k, length = tl.arange(0, BLOCK_K)[None, :], tl.cast(K, tl.int32)
    source, live = weight + n[:, None] * weight_stride + k, live[:, None]
    tiles = ()
    for step in tl.static_range(min(EARLY, STEPS)):
        tiles += (
            tl.load(source + step * BLOCK_K, live & (k < length - step * BLOCK_K), 0.0, eviction_policy="evict_first"),
        )
    if PDL:
        thread = tl.arange(0, THREADS)
        prefetch_rest(
            weight,
            weight_stride,
            norm_weight,
            thread,
            N_out,
            length,
            prefetch_k,
            EARLY * BLOCK_K,
            EARLY < STEPS,
            BLOCK_N,
            GATED,
        )
    await_earlier_kernels(PDL)

    columns: Const = BLOCK_N // 2 if GATED else BLOCK_N
    column = program() * columns + tl.arange(0, columns)[None, :]
    added = tl.load(residual + column, column < N_out) if residual is not None else None
    products, squares = tl.zeros((BLOCK_N, BLOCK_K // 8), tl.float32), tl.zeros((1, BLOCK_K // 8), tl.float32)
    inputs, gains = (), ()
    for first in tl.static_range(0, STEPS, TOGETHER):
        for step in tl.static_range(first, min(first + TOGETHER, STEPS)):
            inside = k < length - step * BLOCK_K
            inputs += (tl.load(x + step * BLOCK_K + k, inside, 0.0),)
            if norm_weight is not None:
                gains += (tl.load(norm_weight + step * BLOCK_K + k, inside, 0.0),)
            if step >= EARLY:
                tiles += (tl.load(source + step * BLOCK_K, live & inside, 0.0, eviction_policy="evict_first"),)
        if TOGETHER > 1:
            start_loads(length)
        for step in tl.static_range(first, min(first + TOGETHER, STEPS)):
            values = widened(inputs[step])
            if norm_weight is not None:
                squares += sum_eights(values * values)
                values *= widened(gains[step])
            products += sum_eights(widened(tiles[step]) * values)
    value, up = tl.sum(products, 1)[None, :], None
    if norm_weight is not None:
        value *= tl.rsqrt(tl.sum(squares) / length + eps)
    if GATED:
        value, up = halves(value)
    tl.store(out + column, finish(value, up, bias, added, column, N_out, ACTIVATION), column < N_out)
