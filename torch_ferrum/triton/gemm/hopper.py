"""gemm for 16-bit floats on Hopper, in Gluon: TMA feeds asynchronous tensor-core products (wgmma).

Programs are persistent, and their pipeline runs on across tiles, so the next tile loads during the epilogue.
Below 128 rows the operands swap sides: the weights then fill the tensor core's fixed 64 rows, and x may have just 8.
A norm is fused by weighing each stage of x where it lies, and scaling the product at the end.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch
from torch_ferrum.triton.common.hopper import sync_warps, tma_store
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    sum_eights,
)
from torch_ferrum.triton.gemm.edges import first_row
from torch_ferrum.triton.gemm.epilogue import finish, pieces_of, with_split_k
from torch_ferrum.triton.gemm.pipeline import Job, allocate, cursor_at, fetch, prefetch_at
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import locate
from torch_ferrum.triton.runtime.cluster import allocate_dsmem, await_cluster, cluster_sum
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.eviction import MAX_READ_ONCE_ROWS
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor, in_aligned_rows

_AT_ONCE = 2**31 - 1
_EPILOGUE_BYTES = 8 << 10
"""The shared memory beside the stages in a program that is small enough to share its SM."""
_LEAD_K = 1536
"""The part of K that lasts as long as the next kernel's start, which may have to pass through a sum and a norm."""


class Hopper(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1
    prefetch: int = 0
    buffers: int = 0
    """Shared-memory buffers through which the output leaves asynchronously; with none, threads store it."""
    clustered: bool = False
    """Whether the splits of a swapped product meet in distributed shared memory, with no second kernel to sum them."""

    def plan(self, problem: Problem) -> Launch:
        return self._product(problem) if self.clustered else with_split_k(problem, self.split_k, self._product)

    def _product(self, problem: Problem) -> Launch:
        out, x, weight, bias, residual, norm_weight, *_ = problem
        parts, gpu, swapped = 2 if problem.gated else 1, hardware(out.device), self.block_m < 128
        stacked = weight._replace(
            shape=(parts, problem.n_out, problem.k), strides=(problem.n_out * weight.strides[0], *weight.strides)
        )
        works = triton.cdiv(problem.rows, self.block_m) * triton.cdiv(problem.n, self.block_n) * self.split_k
        pipeline_bytes = self.stages * (self.block_m + self.block_n) * self.block_k * x.dtype.itemsize
        piece = min(32 if swapped else 64, self.block_n // parts)
        buffers = self.buffers if self.split_k == 1 and in_aligned_rows(out) else 0
        waves = triton.cdiv(works, gpu.sm_count * max(gpu.shared_bytes // (pipeline_bytes + _EPILOGUE_BYTES), 1))
        kernel = Kernel(
            _gemm,
            works if self.clustered else triton.cdiv(works, waves),
            TmaDescriptor(out, [self.block_m, piece]) if buffers else out,
            TmaDescriptor(x, [self.block_m, self.block_k]),
            TmaDescriptor(stacked, [parts, self.block_n // parts, self.block_k]),
            norm_weight and TmaDescriptor(norm_weight, [self.block_k]),
            *(weight, bias, residual),
            eps=problem.eps,
            stagger=int(swapped and self.split_k == 1 and self.block_m < self.block_n and not is_batch_invariant()),
            ONCE=problem.rows <= MAX_READ_ONCE_ROWS,
            works=works,
            steps=triton.cdiv(problem.k, self.block_k * self.split_k),
            K=problem.k,
            prefetch_k=self.prefetch,
            lead=self._lead(problem.constant_weight, works > gpu.sm_count),
            weight_stride=weight.strides[0],
            CONSTANT=problem.constant_weight,
            SWAPPED=swapped,
            CLUSTER=self.split_k if self.clustered else 1,
            STAGES=self.stages,
            PIECE=piece,
            BUFFERS=buffers,
            num_warps=self.warps,
            **problem.epilogue,
        )

        def run(
            out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, norm_weight: Tensor | None = None
        ) -> None:
            kernel(out, x, weight, norm_weight, weight, bias, residual)

        return run

    def _lead(self, constant_weight: bool, in_waves: bool) -> int:
        """How many steps before our end the next kernel may start, so that it prefetches as memory would fall idle."""
        if constant_weight:
            return _AT_ONCE if in_waves else _LEAD_K // self.block_k
        return _AT_ONCE if self.split_k > 1 and not self.clustered else self.stages + (-1 if in_waves else 2)


@gluon.jit
def _weigh(values: Pointer, scales: Pointer, LAYOUT: Const) -> Block:
    """Multiplies a stage of x by the norm's weight, where it lies. Returns the values from before."""
    raw = values.load(LAYOUT)
    values.store((raw * scales.load(gl.SliceLayout(0, LAYOUT))[None, :]).to(raw.dtype))
    hopper.fence_async_shared()
    sync_warps()
    return raw


@gluon.jit
def _gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    norm_weight: Pointer,
    weight_start: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    K: Count,
    works: Count,
    steps: Count,
    prefetch_k: Count,
    lead: Count,
    stagger: Count,
    weight_stride: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    eps: Real,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    ONCE: Const,
    SWAPPED: Const,
    CLUSTER: Const,
    STAGES: Const,
    PIECE: Const,
    BUFFERS: Const,
    PDL: Const,
) -> None:
    own = gl.program_id(0) % CLUSTER * (works // CLUSTER) + gl.program_id(0) // CLUSTER
    remaining = gl.cdiv(works - own, gl.num_programs(0)) * steps
    if not SWAPPED or remaining <= lead:
        let_next_kernel_start(PDL)
    BLOCK_M: Const = x.block_shape[0]
    BLOCK_K: Const = x.block_shape[1]
    COLUMNS: Const = weight.block_shape[1]
    BLOCK_N: Const = weight.block_shape[0] * COLUMNS
    SHAPE: Const = (BLOCK_N, BLOCK_M) if SWAPPED else (BLOCK_M, BLOCK_N)
    PRODUCT: Const = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M if SWAPPED else BLOCK_N, 16])
    OUTPUT: Const = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0]) if SWAPPED else PRODUCT
    NORMING: Const = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])

    if CLUSTER > 1:  # OUTPUT has four rows for each warp, and repeats fewer
        dsmem = allocate_dsmem(CLUSTER, max(BLOCK_M, 4 * gl.num_warps()) * BLOCK_N)
    pipeline, job = allocate(x, weight, norm_weight, STAGES), Job(rows, N_out, works, steps, stagger)
    if BUFFERS:
        leaving = gl.allocate_shared_memory(x.dtype, [BUFFERS, BLOCK_M, PIECE], out.layout)

    cursor = cursor_at(pipeline, job, own)
    if CONSTANT:
        weights_cursor = cursor
        for early in range(STAGES - 1):
            weights_cursor = fetch(pipeline, job, weights_cursor, early, True, False, ONCE)
    if PDL and SWAPPED:
        prefetch_at(pipeline, cursor, weight_start, (N_out, K, weight_stride), (STAGES - 1) * CONSTANT, prefetch_k)
    if CLUSTER > 1:
        await_cluster()
    await_earlier_kernels(PDL)
    for early in range(STAGES - 1):
        cursor = fetch(pipeline, job, cursor, early, not CONSTANT, True, ONCE)

    free, turn, phase = STAGES - 1, 0, 0
    for work in range(own, works, gl.num_programs(0)):
        product = hopper.warpgroup_mma_init(gl.zeros(SHAPE, gl.float32, PRODUCT))
        squares = sum_eights(gl.zeros((BLOCK_M, BLOCK_K), gl.float32, NORMING))
        for _ in range(steps):
            mbarrier.wait(pipeline.barriers.index(turn), phase)
            values, weights = (
                pipeline.x.stages.index(turn),
                pipeline.weight.stages.index(turn).reshape([BLOCK_N, BLOCK_K]),
            )
            if norm_weight is not None:
                raw = _weigh(values, pipeline.norm.stages.index(turn), NORMING)
            if SWAPPED:
                product = hopper.warpgroup_mma(weights, values.permute((1, 0)), product, is_async=True)
            else:
                product = hopper.warpgroup_mma(values, weights.permute((1, 0)), product, is_async=True)
            if norm_weight is not None:
                squares += sum_eights(raw.to(gl.float32) * raw.to(gl.float32))
            # With the step before finished in every warp, its stage is free.
            product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(product,)))
            sync_warps()
            if SWAPPED:
                remaining -= 1
                if remaining == lead:
                    let_next_kernel_start(PDL)
            cursor = fetch(pipeline, job, cursor, free, True, True, ONCE)
            free, turn, phase = turn, gl.where(turn == STAGES - 1, 0, turn + 1), phase ^ (turn == STAGES - 1)

        down, across, split = locate(work, rows, N_out, BLOCK_M, BLOCK_N, GATED)
        top = first_row(down, rows, BLOCK_M)
        row = top.to(gl.int64) + gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
        if CLUSTER > 1:
            row = gl.where(split == 0, row, rows)  # only rank 0 writes
        first = across.to(gl.int64) * COLUMNS + gl.arange(0, PIECE, gl.SliceLayout(0, OUTPUT))[None, :]
        added = ()
        for at in gl.static_range(COLUMNS // PIECE):
            if residual is not None:
                column = first + at * PIECE
                added += (gl.load(residual + row * residual_stride + column, (row < rows) & (column < N_out)),)
        result = hopper.warpgroup_mma_wait(0, deps=(product,))
        result = gl.convert_layout(result.permute(1, 0), OUTPUT) if SWAPPED else result
        if norm_weight is not None:
            result *= gl.convert_layout(gl.rsqrt(gl.sum(squares, 1) / K + eps), gl.SliceLayout(1, OUTPUT))[:, None]
        if CLUSTER > 1:
            result = cluster_sum(dsmem, result, split, CLUSTER)
        pieces = pieces_of(result, PIECE)
        for at in gl.static_range(COLUMNS // PIECE):
            column = first + at * PIECE
            inside = (row < rows) & (column < N_out)
            more = added[at] if residual is not None else None
            up = gl.convert_layout(pieces[at + COLUMNS // PIECE], OUTPUT) if GATED else None
            value = finish(gl.convert_layout(pieces[at], OUTPUT), up, bias, more, column, N_out, ACTIVATION)
            if BUFFERS:
                corner = [top, across * COLUMNS + at * PIECE]
                tma_store(out, corner, value, leaving.index(at % BUFFERS), min(BUFFERS, COLUMNS // PIECE) - 1)
            else:
                gl.store(out + (split * rows + row) * out_stride + column, value, inside)
    if BUFFERS:
        tma.store_wait(0)
