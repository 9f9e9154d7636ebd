"""gemm in tiles, for any card, dtype and weight strides."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.launch import Launch
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.gemm.epilogue import halves, store_finished, weight_rows, with_split_k
from torch_ferrum.triton.gemm.prefetch import prefetch_weight
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.runtime.launcher import Kernel, at_matmul_precision, in_aligned_rows

GROUP_M = tl.constexpr(16)
"""The row blocks of a band. Programs go through one band at a time, which keeps their operands in L2."""


class Tiled(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1
    prefetch: int = 0

    def plan(self, problem: Problem) -> Launch:
        def product(part: Problem) -> Launch:
            return at_matmul_precision(part.x.dtype, lambda precision: self._kernel(part, precision))

        return with_split_k(problem, self.split_k, product)

    def _kernel(self, problem: Problem, precision: str) -> Launch:
        tiles = triton.cdiv(problem.rows, self.block_m) * triton.cdiv(problem.n, self.block_n)
        return Kernel(
            _gemm,
            tiles * self.split_k,
            *(problem.out, problem.x, problem.weight, problem.bias, problem.residual),
            K=problem.k,
            steps=triton.cdiv(problem.k, self.block_k * self.split_k),
            x_stride=problem.x.strides[0],
            weight_strides=problem.weight.strides,
            prefetch_k=self.prefetch * in_aligned_rows(problem.weight),
            PRECISION=precision,
            BLOCK_M=self.block_m,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            THREADS=32 * self.warps,
            num_warps=self.warps,
            num_stages=self.stages,
            **problem.epilogue,
        )


class Job(NamedTuple):
    rows: Count
    N_out: Extent
    works: Count
    steps: Count
    """In each piece of work."""


@triton.jit
def locate(
    work: Block, rows: Count, N_out: Extent, BLOCK_M: Const, BLOCK_N: Const, GATED: Const
) -> tuple[Block, Block, Block]:
    """The row block, column block and split of a piece of work."""
    columns: Const = BLOCK_N // 2 if GATED else BLOCK_N
    down, across = (rows + BLOCK_M - 1) // BLOCK_M, tl.cast((N_out + columns - 1) // columns, tl.int32)
    split, tile = work // (down * across), work % (down * across)
    band, place = tile // (GROUP_M * across) * GROUP_M, tile % (GROUP_M * across)
    height = tl.minimum(down - band, GROUP_M)
    return band + place % height, place // height, split


@triton.jit
def _gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    K: Extent,
    steps: Count,
    prefetch_k: Count,
    x_stride: Extent,
    weight_strides: Extents,
    out_stride: Extent,
    residual_stride: Extent,
    ACTIVATION: Const,
    GATED: Const,
    PRECISION: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    THREADS: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    down, across, split = locate(tl.program_id(0), rows, N_out, BLOCK_M, BLOCK_N, GATED)
    start = split * steps * BLOCK_K
    length = tl.minimum(tl.cast(K, tl.int32) - start, steps * BLOCK_K)
    if PDL:
        thread, wanted = tl.arange(0, THREADS), tl.minimum(length, prefetch_k)
        prefetch_weight(weight, weight_strides[0], thread, across, start, wanted, N_out, BLOCK_N, GATED)
    row, k = down.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    n, live = weight_rows(across.to(tl.int64), N_out, BLOCK_N, GATED)
    x += row * x_stride + (start + k)[None, :]
    weight += n[None, :] * weight_strides[0] + (start + k).to(tl.int64)[:, None] * weight_strides[1]
    await_earlier_kernels(PDL)

    value, up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), None
    for step in range(steps):
        inside = k < length - step * BLOCK_K
        values = tl.load(x, (row < rows) & inside[None, :], 0.0)
        weights = tl.load(weight, live[None, :] & inside[:, None], 0.0)
        value = tl.dot(values, weights, value, input_precision=PRECISION)
        x += BLOCK_K
        weight += BLOCK_K * weight_strides[1]

    if GATED:
        value, up = halves(value)
    column = across.to(tl.int64) * value.shape[1] + tl.arange(0, value.shape[1])[None, :]
    store_finished(
        out, bias, residual, value, up, (split, row, column), (rows, N_out, out_stride, residual_stride), ACTIVATION
    )
