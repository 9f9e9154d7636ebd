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
    prefetch,
)
from torch_ferrum.triton.gemm.epilogue import halves, split_depth, store_finished, weight_row, weight_rows
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.runtime.launcher import Kernel, at_matmul_precision, in_aligned_rows

BAND = tl.constexpr(16)


class Tiled(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: int = 0

    def plan(self, problem: Problem) -> Launch:
        def product(part: Problem) -> Launch:
            return at_matmul_precision(part.x.dtype, lambda precision: self._kernel(part, precision))

        return split_depth(problem, self.splits, product)

    def _kernel(self, problem: Problem, precision: str) -> Launch:
        tiles = triton.cdiv(problem.rows, self.block_m) * triton.cdiv(problem.weight.shape[0], self.block_n)
        return Kernel(
            _gemm,
            tiles * self.splits,
            *problem[:5],
            depth=problem.depth,
            steps=triton.cdiv(problem.depth, self.block_k * self.splits),
            x_stride=problem.x.strides[0],
            weight_strides=problem.weight.strides,
            ahead=self.prefetch * in_aligned_rows(problem.weight),
            PRECISION=precision,
            BLOCK_M=self.block_m,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            THREADS=32 * self.warps,
            num_warps=self.warps,
            num_stages=self.stages,
            **problem.epilogue,
        )


@triton.jit
def locate(
    work: Block, rows: Count, width: Extent, BLOCK_M: Const, BLOCK_N: Const, GATED: Const
) -> tuple[Block, Block, Block]:
    """The row block, column block and split of a piece of work. Going by bands of rows keeps operands in L2."""
    columns: Const = BLOCK_N // 2 if GATED else BLOCK_N
    down, across = (rows + BLOCK_M - 1) // BLOCK_M, tl.cast((width + columns - 1) // columns, tl.int32)
    split, tile = work // (down * across), work % (down * across)
    band, place = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(down - band, BAND)
    return band + place % height, place // height, split


@triton.jit
def prefetch_weight(
    weight: Pointer,
    stride: Extent,
    thread: Block,
    block: Block,
    start: Block,
    length: Block,
    width: Extent,
    BLOCK_N: Const,
    GATED: Const,
) -> None:
    """Asks for `length` elements from `start` on in each weight row of a block of columns."""
    row, exists = weight_row(block.to(tl.int64), thread, width, BLOCK_N, GATED)
    prefetch(weight + row * stride + start, (thread < BLOCK_N) & exists, length)


@triton.jit
def _gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    width: Extent,
    depth: Extent,
    steps: Count,
    ahead: Count,
    x_stride: Extent,
    weight_strides: Extents,
    output_strides: Extents,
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
    down, across, split = locate(tl.program_id(0), rows, width, BLOCK_M, BLOCK_N, GATED)
    start = split * steps * BLOCK_K
    length = tl.minimum(tl.cast(depth, tl.int32) - start, steps * BLOCK_K)
    if PDL:
        thread, wanted = tl.arange(0, THREADS), tl.minimum(length, ahead)
        prefetch_weight(weight, weight_strides[0], thread, across, start, wanted, width, BLOCK_N, GATED)
    row, k = down.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    n, live = weight_rows(across.to(tl.int64), width, BLOCK_N, GATED)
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
    store_finished(out, bias, residual, value, up, (split, row, column), (rows, width, output_strides), ACTIVATION)
