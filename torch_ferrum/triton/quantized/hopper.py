"""quantized_gemm for 16-bit floats on Hopper, in Gluon.

Each warp owns a tile of the weight. Asynchronous copies bring its packed bytes to shared memory some steps ahead, and
it decodes them into the registers that are the tensor core's left operand. TMA brings x.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from torch_ferrum.launch import Launch
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.common.hopper import barriers, sync_warps, tma_load
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.common.pieces import SWIZZLED
from torch_ferrum.triton.gemm.edges import first_row, in_halves, row_in_block
from torch_ferrum.triton.gemm.epilogue import halves, store_finished, with_split_k
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import locate
from torch_ferrum.triton.quantized import staging
from torch_ferrum.triton.quantized.decode import BLOCK, SHRINKAGE, TILE, tile_of, weights
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.internals import reinterpreted
from torch_ferrum.triton.runtime.launcher import Kernel, saved_as


@saved_as("hopper")
class PackedHopper(NamedTuple):
    block_m: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1

    def shared_bytes(self, layout: Layout) -> int:
        weights = self.warps * self.block_k // BLOCK.value * staging.block_bytes(layout)
        return self.stages * (2 * self.block_m * self.block_k + weights) + 1024

    def plan(self, weight: Packed, problem: Problem) -> Launch:
        return with_split_k(problem, self.split_k, lambda part: self._product(weight, part))

    def _product(self, weight: Packed, problem: Problem) -> Launch:
        across = triton.cdiv(weight.records.shape[0], self.warps)
        x = in_halves(problem.x, self.block_m, self.block_k)
        return Kernel(
            _quantized_gemm,
            triton.cdiv(problem.rows, self.block_m) * across * self.split_k,
            *(problem.out, x, weight.words, problem.bias, problem.residual),
            steps=triton.cdiv(problem.k, self.block_k * self.split_k),
            CONSTANT=problem.constant_weight,
            SHRUNK=weight.shrinks(problem.x.dtype),
            STAGES=self.stages,
            num_warps=self.warps,
            **weight.arguments,
            **problem.epilogue,
        )


@gluon.jit
def _interleave(block: Block, RUN: Const) -> Block:
    """Transposes each tile's rows, taken as runs of RUN. A tensor core gives a thread rows that are 8 apart."""
    runs = block.reshape(block.shape[0] // TILE, TILE // RUN, RUN, block.shape[1])
    return runs.permute(0, 2, 1, 3).reshape(block.shape)


@gluon.constexpr_function
def _product_layout(warps: int, rows: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 16])


@gluon.jit
def empty_product(BLOCK_M: Const) -> Block:
    """The accumulator of a tile for each warp, times BLOCK_M rows of x."""
    PRODUCT: Const = _product_layout(gl.num_warps(), BLOCK_M)
    return hopper.warpgroup_mma_init(gl.zeros((gl.num_warps() * TILE, BLOCK_M), gl.float32, PRODUCT))


@gluon.jit
def add_stage(
    product: Block, buffers: staging.Buffers, stage: Block, x: Pointer, LAYOUT: Const, SHRUNK: Const
) -> Block:
    """Decodes a stage of weights and multiplies it by a buffer of x. The last `wgmma` is left running."""
    PIECES: Const = x.shape[1] // BLOCK // staging.PIECE
    LEFT: Const = gl.DotOperandLayout(0, _product_layout(gl.num_warps(), x.shape[0]), 2)
    piece = staging.read(buffers, stage, 0)
    for at in gl.static_range(PIECES):
        decoded = _interleave(weights(piece.words, piece.stored, piece.t, LAYOUT, x.dtype, SHRUNK), 2)
        if at + 1 < PIECES:
            piece = staging.read(buffers, stage, at + 1)
        decoded = gl.convert_layout(decoded, LEFT, assert_trivial=True)
        values = x.slice(at * decoded.shape[1], decoded.shape[1], 1).permute((1, 0))
        product = hopper.warpgroup_mma(decoded, values, product, is_async=True)
        product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(product,)))
    return product


@gluon.jit
def in_order(product: Block) -> Block:
    """A finished accumulator, with its rows as the weight has them."""
    return _interleave(product, 8)


@gluon.jit
def by_rows(product: Block, OUTPUT: Const) -> Block:
    """A finished accumulator as `[rows of x, columns]`."""
    return gl.convert_layout(in_order(product).permute(1, 0), OUTPUT)


@gluon.jit
def _fetch_x(x: Pointer, stages: Pointer, arrived: Pointer, row: Block, step: Block, end: Block, stage: Block) -> None:
    mbarrier.expect(arrived.index(stage), x.block_type.nbytes, pred=step < end)
    halves = reinterpreted(stages, x.dtype, [stages.shape[0]] + x.block_shape, x.layout)
    tma_load(x, [0, row, step * x.block_shape[2]], arrived.index(stage), halves.index(stage), pred=step < end)


@gluon.jit
def _quantized_gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    steps: Count,
    tiles: Count,
    blocks: Count,
    tile_words: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    SHRUNK: Const,
    STAGES: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    WARPS: Const = gl.num_warps()
    BLOCK_M: Const = x.block_shape[0] * x.block_shape[1]
    BLOCKS: Const = x.block_shape[2] // BLOCK
    BLOCK_N: Const = WARPS * TILE
    OUTPUT: Const = gl.BlockedLayout([1, 4], [4, 8], [WARPS, 1], [1, 0])

    down, across, split = locate(gl.program_id(0), rows, N_out, BLOCK_M, BLOCK_N, GATED)
    top, first, end = first_row(down, rows, BLOCK_M), split * steps, (split + 1) * steps
    blocks = gl.minimum(blocks, end * BLOCKS)
    source = (weight + tile_of(across, staging.warps(), tiles, WARPS, GATED) * tile_words, blocks)
    buffers = staging.allocate(weight, STAGES, BLOCKS, LAYOUT)
    x_stages = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCKS * BLOCK], SWIZZLED)
    arrived = barriers(STAGES, 1)
    hopper.fence_async_shared()

    if not CONSTANT:
        await_earlier_kernels(PDL)
    for stage in range(STAGES - 1):
        staging.fetch(buffers, stage, source, (first + stage) * BLOCKS, LAYOUT)
    if CONSTANT:
        await_earlier_kernels(PDL)
    for stage in range(STAGES - 2):
        _fetch_x(x, x_stages, arrived, top, first + stage, end, stage)

    product = empty_product(BLOCK_M)
    older, old, turn, phase = STAGES - 2, STAGES - 1, 0, 0
    gl.assume(first < end)  # a path around the loop would make ptxas wait for each product
    for step in range(first, end):
        mbarrier.wait(arrived.index(turn), phase)
        async_copy.wait_group(STAGES - 2)
        sync_warps()
        # The last product of the step before may still be reading its x, but its weights are in registers.
        _fetch_x(x, x_stages, arrived, top, step + STAGES - 2, end, older)
        staging.fetch(buffers, old, source, (step + STAGES - 1) * BLOCKS, LAYOUT)
        product = add_stage(product, buffers, turn, x_stages.index(turn), LAYOUT, SHRUNK)
        older, old, turn, phase = old, turn, gl.where(turn == STAGES - 1, 0, turn + 1), phase ^ (turn == STAGES - 1)
    product = hopper.warpgroup_mma_wait(0, deps=(product,)) * (SHRINKAGE if SHRUNK else 1.0)
    async_copy.wait_group(0)
    sync_warps()

    value, up = by_rows(product, OUTPUT), None
    if GATED:
        value, up = halves(value)
        up = gl.convert_layout(up, OUTPUT)
    value = gl.convert_layout(value, OUTPUT)
    index = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    row = top.to(gl.int64) + row_in_block(index, rows, x.block_shape[0], x.block_shape[1])
    column = across.to(gl.int64) * value.shape[1] + gl.arange(0, value.shape[1], gl.SliceLayout(0, OUTPUT))[None, :]
    store_finished(
        out, bias, residual, value, up, (split, row, column), (rows, N_out, out_stride, residual_stride), ACTIVATION
    )
