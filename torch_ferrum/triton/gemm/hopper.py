"""gemm for 16-bit floats on Hopper, in Gluon: bulk copies feed asynchronous tensor-core products.

Programs are persistent, and their ring of stages runs on across tiles, so the next tile loads during the epilogue.
Below 128 rows the operands swap sides: the weights then fill the tensor core's fixed 64 rows, and x may have just 8.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from torch_ferrum.launch import Launch
from torch_ferrum.triton.device import hardware
from torch_ferrum.triton.gemm.epilogue import finish, halves, split_depth
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import locate, prefetch_weight
from torch_ferrum.triton.hopper import barriers, load_tile, store_tile, sync_warps
from torch_ferrum.triton.kernel import Kernel, Tiles, in_aligned_rows
from torch_ferrum.triton.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.warps import threads


class Hopper(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: int = 0
    buffers: int = 0
    """Shared-memory buffers through which the output leaves asynchronously; with none, threads store it."""

    def plan(self, problem: Problem) -> Launch:
        return split_depth(problem, self.splits, self._product)

    def _product(self, problem: Problem) -> Launch:
        out, x, weight, bias, residual = problem[:5]
        parts, gpu, swapped = 2 if problem.gated else 1, hardware(out.device), self.block_m < 128
        stacked = weight._replace(
            shape=(parts, problem.width, problem.depth), strides=(problem.width * weight.strides[0], *weight.strides)
        )
        works = triton.cdiv(problem.rows, self.block_m) * triton.cdiv(weight.shape[0], self.block_n) * self.splits
        ring_bytes = self.stages * (self.block_m + self.block_n) * self.block_k * x.dtype.itemsize
        piece = min(32 if swapped else 64, self.block_n // parts)
        buffers = self.buffers if self.splits == 1 and in_aligned_rows(out) else 0
        waves = triton.cdiv(works, gpu.processors * max(gpu.shared_bytes // (ring_bytes + (8 << 10)), 1))
        early = problem.constant_weight or self.splits > 1
        kernel = Kernel(
            _gemm,
            triton.cdiv(works, waves),
            Tiles(out, [self.block_m, piece]) if buffers else out,
            Tiles(x, [self.block_m, self.block_k]),
            Tiles(stacked, [parts, self.block_n // parts, self.block_k]),
            *(weight, bias, residual),
            works=works,
            steps=triton.cdiv(problem.depth, self.block_k * self.splits),
            depth=problem.depth,
            ahead=self.prefetch,
            lead=2**31 - 1 if early else self.stages + (2 if works <= gpu.processors else -1),
            weight_stride=weight.strides[0],
            CONSTANT=problem.constant_weight,
            SWAPPED=swapped,
            STAGES=self.stages,
            PIECE=piece,
            BUFFERS=buffers,
            num_warps=self.warps,
            **problem.epilogue,
        )

        def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            kernel(out, x, weight, weight, bias, residual)

        return run


@gluon.jit
def _cursor(ring: Extents, job: Extents, work: Block) -> tuple[Block, ...]:
    """Where copying stands at the start of a piece of work: it, its steps left, and a row, column and depth."""
    rows, width, _, steps = job
    x: Const = ring[0].block_shape
    weight: Const = ring[1].block_shape
    down, across, split = locate(work, rows, width, x[0], weight[0] * weight[1], weight[0] == 2)
    return work, steps, down * x[0], across * weight[1], split * steps * x[1]


@gluon.jit
def _fetch(ring: Extents, job: Extents, cursor: Extents, stage: Block, WEIGHT: Const, X: Const) -> tuple[Block, ...]:
    """Starts the copies at the cursor, if any work is left, and moves it on."""
    x, weight, x_ring, weight_ring, arrived = ring
    work, left, row, column, k = cursor
    barrier, wanted = arrived.index(stage), work < job[2]
    if WEIGHT:
        mbarrier.expect(barrier, x.block_type.nbytes + weight.block_type.nbytes, pred=wanted)
        load_tile(weight, [0, column, k], barrier, weight_ring.index(stage), pred=wanted)
    if X:
        load_tile(x, [row, k], barrier, x_ring.index(stage), pred=wanted)
    left, k = left - 1, k + x.block_shape[1]
    if left == 0:
        work, left, row, column, k = _cursor(ring, job, work + gl.num_programs(0))
    return work, left, row, column, k


@gluon.jit
def _pieces(block: Block, WIDTH: Const) -> tuple[Block, ...]:
    """Cuts a matrix into runs of columns, within each thread's registers."""
    if block.shape[1] == WIDTH:
        return (block,)
    else:
        left, right = halves(block)
        return _pieces(left, WIDTH) + _pieces(right, WIDTH)


@gluon.jit
def _gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    weight_start: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    width: Extent,
    depth: Count,
    works: Count,
    steps: Count,
    ahead: Count,
    lead: Count,
    weight_stride: Extent,
    output_strides: Extents,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    SWAPPED: Const,
    STAGES: Const,
    PIECE: Const,
    BUFFERS: Const,
    PDL: Const,
) -> None:
    # A next kernel that starts `lead` steps before our end prefetches just when memory would fall idle.
    remaining = gl.cdiv(works - gl.program_id(0), gl.num_programs(0)) * steps
    if not SWAPPED or remaining <= lead:
        let_next_kernel_start(PDL)
    BLOCK_M: Const = x.block_shape[0]
    BLOCK_K: Const = x.block_shape[1]
    COLUMNS: Const = weight.block_shape[1]
    BLOCK_N: Const = weight.block_shape[0] * COLUMNS
    SHAPE: Const = (BLOCK_N, BLOCK_M) if SWAPPED else (BLOCK_M, BLOCK_N)
    PRODUCT: Const = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M if SWAPPED else BLOCK_N, 16])
    OUTPUT: Const = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0]) if SWAPPED else PRODUCT

    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_M, BLOCK_K], x.layout)
    weight_ring = gl.allocate_shared_memory(x.dtype, [STAGES, BLOCK_N // COLUMNS, COLUMNS, BLOCK_K], weight.layout)
    arrived = barriers(STAGES, 1)
    if BUFFERS:
        leaving = gl.allocate_shared_memory(x.dtype, [BUFFERS, BLOCK_M, PIECE], out.layout)
    hopper.fence_async_shared()
    ring, job = (x, weight, x_ring, weight_ring, arrived), (rows, width, works, steps)

    cursor = _cursor(ring, job, gl.program_id(0))
    if CONSTANT:
        weights_cursor = cursor
        for early in range(STAGES - 1):
            weights_cursor = _fetch(ring, job, weights_cursor, early, True, False)
    if PDL and SWAPPED:
        block, part = locate(gl.program_id(0), rows, width, BLOCK_M, BLOCK_N, GATED)[1:]
        start = (part * steps + (STAGES - 1) * CONSTANT) * BLOCK_K
        length = gl.minimum(gl.minimum(depth, (part + 1) * steps * BLOCK_K) - start, ahead)
        thread = threads(32 * gl.num_warps())
        prefetch_weight(weight_start, weight_stride, thread, block, start, length, width, BLOCK_N, GATED)
    await_earlier_kernels(PDL)
    for early in range(STAGES - 1):
        cursor = _fetch(ring, job, cursor, early, not CONSTANT, True)

    free, turn, phase = STAGES - 1, 0, 0
    for work in range(gl.program_id(0), works, gl.num_programs(0)):
        product = hopper.warpgroup_mma_init(gl.zeros(SHAPE, gl.float32, PRODUCT))
        for _ in range(steps):
            mbarrier.wait(arrived.index(turn), phase)
            values, weights = x_ring.index(turn), weight_ring.index(turn).reshape([BLOCK_N, BLOCK_K])
            if SWAPPED:
                product = hopper.warpgroup_mma(weights, values.permute((1, 0)), product, is_async=True)
            else:
                product = hopper.warpgroup_mma(values, weights.permute((1, 0)), product, is_async=True)
            # With the step before finished in every warp, its stage is free.
            product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(product,)))
            sync_warps()
            if SWAPPED:
                remaining -= 1
                if remaining == lead:
                    let_next_kernel_start(PDL)
            cursor = _fetch(ring, job, cursor, free, True, True)
            free, turn, phase = turn, gl.where(turn == STAGES - 1, 0, turn + 1), phase ^ (turn == STAGES - 1)

        down, across, split = locate(work, rows, width, BLOCK_M, BLOCK_N, GATED)
        row = down.to(gl.int64) * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
        first = across.to(gl.int64) * COLUMNS + gl.arange(0, PIECE, gl.SliceLayout(0, OUTPUT))[None, :]
        added = ()
        for at in gl.static_range(COLUMNS // PIECE):
            if residual is not None:
                column = first + at * PIECE
                added += (gl.load(residual + row * output_strides[1] + column, (row < rows) & (column < width)),)
        result = hopper.warpgroup_mma_wait(0, deps=(product,))
        pieces = _pieces(gl.convert_layout(result.permute(1, 0), OUTPUT) if SWAPPED else result, PIECE)
        for at in gl.static_range(COLUMNS // PIECE):
            column = first + at * PIECE
            inside = (row < rows) & (column < width)
            more = added[at] if residual is not None else None
            up = gl.convert_layout(pieces[at + COLUMNS // PIECE], OUTPUT) if GATED else None
            value = finish(gl.convert_layout(pieces[at], OUTPUT), up, bias, more, column, width, ACTIVATION)
            if BUFFERS:
                corner = [down * BLOCK_M, across * COLUMNS + at * PIECE]
                store_tile(out, corner, value, leaving.index(at % BUFFERS), min(BUFFERS, COLUMNS // PIECE) - 1)
            else:
                gl.store(out + (split * rows + row) * output_strides[0] + column, value, inside)
    if BUFFERS:
        tma.store_wait(0)
