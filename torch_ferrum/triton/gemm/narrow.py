"""gemm for up to 16 rows of 16-bit floats, in Gluon, with the norm folded in.

A program takes a few weight rows, and its warps share out the depth, so that no second kernel has to sum splits.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from torch_ferrum.launch import Launch, bucket
from torch_ferrum.triton.gemm.epilogue import halves, store_finished, weight_row
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import prefetch_weight
from torch_ferrum.triton.kernel import Kernel
from torch_ferrum.triton.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    prefetch_vector,
    program,
)
from torch_ferrum.triton.warps import along, product_layout, threads

PREFETCH = gl.constexpr(1024)


class Narrow(NamedTuple):
    block_n: int
    block_k: int
    """Of each warp."""
    warps: int
    stages: int

    def plan(self, problem: Problem) -> Launch:
        return Kernel(
            _gemm,
            triton.cdiv(problem.weight.shape[0], self.block_n),
            *problem[:6],
            depth=problem.depth,
            x_stride=problem.x.strides[0],
            weight_stride=problem.weight.strides[0],
            eps=problem.eps,
            CONSTANT=problem.constant_weight,
            BLOCK_M=max(bucket(problem.rows), 8),
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            STEPS=triton.cdiv(problem.depth, self.block_k * self.warps),
            STAGES=self.stages,
            num_warps=self.warps,
            **problem.epilogue,
        )


@gluon.jit
def _weights(source: Pointer, k: Block, live: Block, length: Count, START: Const) -> Block:
    return gl.load(source + START, live & (k < length - START), 0.0, eviction_policy="evict_first")


@gluon.jit
def _gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    norm_weight: Pointer,
    rows: Count,
    width: Extent,
    depth: Extent,
    x_stride: Extent,
    weight_stride: Extent,
    output_strides: Extents,
    eps: Real,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    STEPS: Const,
    STAGES: Const,
    PDL: Const,
) -> None:
    if CONSTANT or STEPS == 1:
        let_next_kernel_start(PDL)
    WARPS: Const = gl.num_warps()
    STEP: Const = WARPS * BLOCK_K
    PRODUCT: Const = product_layout(WARPS)
    LEFT: Const = gl.DotOperandLayout(0, PRODUCT, 8)
    RIGHT: Const = gl.DotOperandLayout(1, PRODUCT, 8)
    OUTPUT: Const = gl.BlockedLayout([WARPS, 1, 1], [1, 8, 4], [1, 1, WARPS], [1, 2, 0])
    length, thread = gl.cast(depth, gl.int32), threads(32 * WARPS)

    n, live = weight_row(program(), along(BLOCK_N, 1, LEFT), width, BLOCK_N, GATED)
    k = along(WARPS, 0, LEFT) * BLOCK_K + along(BLOCK_K, 2, LEFT)
    source = weight + n * weight_stride + k
    if PDL and not CONSTANT:
        prefetch_weight(
            weight, weight_stride, thread, program(), 0, gl.minimum(length, PREFETCH), width, BLOCK_N, GATED
        )
    if PDL and program() == 0:
        prefetch_vector(norm_weight, length, thread)
    await_earlier_kernels(PDL and not CONSTANT)
    queue = ()
    for step in gl.static_range(min(STAGES, STEPS)):
        queue += (_weights(source, k, live, length, step * STEP),)
    await_earlier_kernels(PDL and CONSTANT)

    m, j = along(BLOCK_M, 2, RIGHT), along(WARPS, 0, RIGHT) * BLOCK_K + along(BLOCK_K, 1, RIGHT)
    x += m * x_stride + j
    product = gl.zeros((WARPS, BLOCK_N, BLOCK_M), gl.float32, PRODUCT)
    squares = gl.zeros((WARPS, BLOCK_M), gl.float32, gl.SliceLayout(1, RIGHT))
    for step in gl.static_range(STEPS):
        inside = j < length - step * STEP
        values = gl.load(x + step * STEP, inside & (m < rows), 0.0)
        if norm_weight is not None:
            squares += gl.sum(values.to(gl.float32) * values.to(gl.float32), 1)
            values *= gl.load(norm_weight + step * STEP + j, inside, 0.0)
        product = mma_v2(queue[step], values, product)
        if step + STAGES < STEPS:
            queue += (_weights(source, k, live, length, (step + STAGES) * STEP),)
        if step == STEPS - 2 and not CONSTANT:  # for the reason given in `hopper._gemm`
            let_next_kernel_start(PDL)

    value, up = gl.sum(gl.convert_layout(product, OUTPUT), 0).permute(1, 0), None
    if norm_weight is not None:
        total = gl.sum(gl.convert_layout(squares, gl.SliceLayout(1, OUTPUT)), 0)
        value *= gl.convert_layout(gl.rsqrt(total / length + eps), gl.SliceLayout(1, value.type.layout))[:, None]
    if GATED:
        value, up = halves(value)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, value.type.layout))[:, None].to(gl.int64)
    column = program() * value.shape[1] + gl.arange(0, value.shape[1], gl.SliceLayout(0, value.type.layout))[None, :]
    store_finished(out, bias, residual, value, up, (0, row, column), (rows, width, output_strides), ACTIVATION)
