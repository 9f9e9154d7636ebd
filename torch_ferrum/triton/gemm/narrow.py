"""gemm for up to 16 rows of 16-bit floats, in Gluon, with the norm fused.

A program takes a few weight rows, and its warps share out K, so that no second kernel has to sum splits.

The tensor core takes eight rows of x. With fewer, each row is dealt out in runs to several slices, which pass for rows
of their own, and so are the weight's. Of the products, only those of two slices of the same number count.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from torch_ferrum.launch import Launch, bucket
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    program,
    start_loads,
    widened,
)
from torch_ferrum.triton.common.warps import along, product_layout, threads
from torch_ferrum.triton.gemm.across_warps import finish_parts, output_place
from torch_ferrum.triton.gemm.epilogue import weight_row
from torch_ferrum.triton.gemm.prefetch import prefetch_rest
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.runtime.launcher import Kernel

RUN = gl.constexpr(32)
"""The elements of a row that four threads load at once."""


class Narrow(NamedTuple):
    block_n: int
    slices: int
    warps: int
    stages: int
    """Steps whose loads start together."""
    early: int
    """Those of them for which a constant weight is loaded while the kernel before still runs."""
    prefetch: int
    """Further elements of each weight row that are asked for meanwhile."""

    def plan(self, problem: Problem) -> Launch:
        return Kernel(
            _gemm,
            triton.cdiv(problem.n, self.block_n),
            *problem.tensors,
            K=problem.k,
            x_stride=problem.x.strides[0],
            weight_stride=problem.weight.strides[0],
            eps=problem.eps,
            per_element=1 / problem.k,
            prefetch_k=self.prefetch,
            BLOCK_M=max(bucket(problem.rows), 8 // self.slices),
            BLOCK_N=self.block_n,
            SLICES=self.slices,
            STEPS=triton.cdiv(problem.k, RUN.value * self.slices * self.warps),
            STAGES=self.stages,
            EARLY=self.early * problem.constant_weight,
            num_warps=self.warps,
            **problem.epilogue,
        )


@gluon.jit
def _weights(source: Pointer, k: Block, live: Block, length: Count, START: Const) -> Block:
    return gl.load(source + START, live & (k < length - START), 0.0, eviction_policy="evict_first")


@gluon.jit
def _sum_slices(products: Block, SLICES: Const) -> Block:
    LAYOUT: Const = product_layout(gl.num_warps())
    warps: Const = products.shape[0]
    down: Const = products.shape[1]
    across: Const = products.shape[2]
    meets = along(down, 1, LAYOUT) % SLICES == along(across, 2, LAYOUT) % SLICES
    products = gl.where(meets, products, 0.0).reshape(warps, down // SLICES, SLICES, across // SLICES, SLICES)
    return gl.sum(gl.sum(products, 4), 2)


@gluon.jit
def _gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    norm_weight: Pointer,
    rows: Count,
    N_out: Extent,
    K: Extent,
    x_stride: Extent,
    weight_stride: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    eps: Real,
    per_element: Real,
    prefetch_k: Count,
    ACTIVATION: Const,
    GATED: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    SLICES: Const,
    STEPS: Const,
    STAGES: Const,
    EARLY: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL and (EARLY > 0 or STEPS == 1))
    WARPS: Const = gl.num_warps()
    STEP: Const = WARPS * SLICES * RUN
    PRODUCT: Const = product_layout(WARPS)
    LEFT: Const = gl.DotOperandLayout(0, PRODUCT, 8)
    RIGHT: Const = gl.DotOperandLayout(1, PRODUCT, 8)
    length, thread = gl.cast(K, gl.int32), threads(32 * WARPS)

    down, across = along(BLOCK_N * SLICES, 1, LEFT), along(BLOCK_M * SLICES, 2, RIGHT)
    n, live = weight_row(program(), down // SLICES, N_out, BLOCK_N, GATED)
    k = (along(WARPS, 0, LEFT) * SLICES + down % SLICES) * RUN + along(RUN, 2, LEFT)
    m, j = across // SLICES, (along(WARPS, 0, RIGHT) * SLICES + across % SLICES) * RUN + along(RUN, 1, RIGHT)
    source, x = weight + n * weight_stride + k, x + m * x_stride + j
    tiles = ()
    for step in gl.static_range(min(EARLY, STEPS)):
        tiles += (_weights(source, k, live, length, step * STEP),)
    if PDL:
        prefetch_rest(
            weight,
            weight_stride,
            norm_weight,
            thread,
            N_out,
            length,
            prefetch_k,
            EARLY * STEP,
            EARLY < STEPS,
            BLOCK_N,
            GATED,
        )
    await_earlier_kernels(PDL)

    row, column = output_place(BLOCK_M, BLOCK_N // 2 if GATED else BLOCK_N)
    inside = (row < rows) & (column < N_out)
    added = gl.load(residual + row * residual_stride + column, inside) if residual is not None else None
    products = gl.zeros((WARPS, BLOCK_N * SLICES, BLOCK_M * SLICES), gl.float32, PRODUCT)
    inputs, gains, squares = (), (), None
    for step in gl.static_range(STEPS):
        for later in gl.static_range(len(inputs), min(step + STAGES, STEPS)):
            inputs += (gl.load(x + later * STEP, (m < rows) & (j < length - later * STEP), 0.0),)
            if norm_weight is not None:
                gains += (gl.load(norm_weight + later * STEP + j, j < length - later * STEP, 0.0),)
            if later >= EARLY:
                tiles += (_weights(source, k, live, length, later * STEP),)
        if step % STAGES == 0:
            start_loads(length)
        values = inputs[step]
        if norm_weight is not None:
            more = gl.sum((widened(values) * widened(values)).reshape(WARPS, RUN // 8, 8, BLOCK_M * SLICES), 2)
            squares = squares + more if step else more
            values = (values * gains[step]).to(values.dtype)
        products = mma_v2(tiles[step], values, products)
        let_next_kernel_start(PDL and EARLY == 0 and step == STEPS - 2)  # for the reason given in `hopper._gemm`

    if norm_weight is not None:
        squares = gl.sum(gl.sum(squares, 1).reshape(WARPS, BLOCK_M, SLICES), 2)
    products = _sum_slices(products, SLICES)
    value = finish_parts(products, squares, per_element, eps, bias, added, column, N_out, ACTIVATION, GATED)
    gl.store(out + row * out_stride + column, value, inside)
