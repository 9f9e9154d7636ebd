"""gemm for a few hundred rows of 16-bit floats on Hopper, in Gluon: one warp copies, and two warpgroups multiply.

The operands swap sides, so that a tile may have any multiple of 32 rows, and up to 256 read the weight only once.
Programs are persistent. In a cluster, two lie side by side and share their copies of x.
"""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from torch_ferrum.launch import Launch
from torch_ferrum.triton.common import pieces
from torch_ferrum.triton.common.hopper import accumulator, advance, barriers, previous, tma_load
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
from torch_ferrum.triton.gemm.epilogue import pieces_of, with_split_k
from torch_ferrum.triton.gemm.output import ROWS, Output, prefetch_residual, store, swapped_place
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Job
from torch_ferrum.triton.runtime import multicast
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once
from torch_ferrum.triton.runtime.internals import reinterpreted
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor

BLOCK_N, BLOCK_K = 2 * ROWS.value, pieces.PANEL
ROW_UNIT, MOST_ROWS = gl.constexpr(32), gl.constexpr(256)
RUN = 8
"""Rows of the weight. A gated tile has runs of the gate and the value in turn, as `output.store` takes them."""
_MOST_STAGES, _BARRIER_BYTES = 8, 2048
_CONSUMER_REGISTERS, _COPIER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


class Swapped(NamedTuple):
    block_m: int
    cluster: int
    split_k: int

    def works(self, rows: int, n: int) -> int:
        """The tiles and splits of each cluster, summed."""
        return cdiv(rows, self.block_m) * cdiv(n, BLOCK_N * self.cluster) * self.split_k

    def plan(self, problem: Problem) -> Launch:
        return with_split_k(problem, self.split_k, self._product)

    def _product(self, problem: Problem) -> Launch:
        out, x, weight, bias, residual, *_ = problem
        gpu, works, parts = hardware(out.device), self.works(problem.rows, problem.n), 1 + problem.gated
        block_m, stride = self.block_m, weight.strides[0]
        runs = weight._replace(
            shape=(problem.n_out // RUN, parts, RUN, problem.k),
            strides=(RUN * stride, problem.n_out * stride, stride, 1),
        )
        described = pieces.describe(x, block_m, self.cluster > 1)
        stored_bytes = ROW_UNIT.value * BLOCK_N * out.dtype.itemsize
        kernel = Kernel(
            _swapped_gemm,
            cdiv(works, cdiv(works, gpu.sm_count // self.cluster)) * self.cluster,
            *(out, *described, TmaDescriptor(runs, [BLOCK_N // RUN // parts, parts, RUN, BLOCK_K.value])),
            *(bias, residual),
            works=works,
            steps=cdiv(problem.k, BLOCK_K.value * self.split_k),
            CONSTANT=problem.constant_weight,
            ONCE=problem.rows <= block_m,
            CLUSTER=self.cluster,
            BLOCK_M=block_m,
            STAGES=gpu.stages(2 * (block_m + BLOCK_N) * BLOCK_K.value, _MOST_STAGES, stored_bytes + _BARRIER_BYTES),
            **problem.epilogue,
        )

        def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            kernel(out, *(None if piece is None else x for piece in described), weight, bias, residual)

        return run


class _Stages(NamedTuple):
    x: Extents
    """Buffers for each piece."""
    weights: Pointer
    """Each warpgroup's in turn."""
    full: Pointer
    releases: Block


@gluon.jit
def _copy_weights(
    weight: Pointer, stages: _Stages, stage: Block, block: Block, step: Block, BLOCK_M: Const, ONCE: Const
) -> None:
    STAGES: Const = stages.full.shape[0]
    mbarrier.expect(stages.full.index(stage), 2 * (2 * ROWS + BLOCK_M) * BLOCK_K)
    boxes = reinterpreted(stages.weights, weight.dtype, [STAGES] + weight.block_shape, weight.layout)
    begin_read_once(ONCE)
    corner = [block // 2 * weight.block_shape[0], 0, 0, step * BLOCK_K]
    tma_load(weight, corner, stages.full.index(stage), boxes.index(stage))
    end_read_once(ONCE)


@gluon.jit
def _fill(
    x: Extents,
    weight: Pointer,
    stages: _Stages,
    job: Job,
    BLOCK_M: Const,
    CONSTANT: Const,
    ONCE: Const,
    CLUSTER: Const,
    PDL: Const,
) -> None:
    """A constant weight fills the stages while the kernels before still run."""
    STAGES: Const = stages.full.shape[0]
    GATED: Const = weight.block_shape[1] == 2
    multicast.meet_cluster(CLUSTER)
    first, early = gl.program_id(0) // CLUSTER, gl.minimum(job.steps, STAGES if CONSTANT else 0)
    _, first_block, first_split = swapped_place(first, job, BLOCK_M, GATED, CLUSTER)
    for ahead in range(early):
        _copy_weights(weight, stages, ahead, first_block, first_split * job.steps + ahead, BLOCK_M, ONCE)
    await_earlier_kernels(PDL)
    stage, phase = 0, 1
    for work in range(first, job.works, gl.num_programs(0) // CLUSTER):
        top, block, split = swapped_place(work, job, BLOCK_M, GATED, CLUSTER)
        for step in range(split * job.steps, (split + 1) * job.steps):
            if early <= 0:
                multicast.await_release(stages.releases, stage, phase)
                _copy_weights(weight, stages, stage, block, step, BLOCK_M, ONCE)
            row, full = top, stages.full.index(stage)
            for at in gl.static_range(len(x)):
                pieces.copy_pieces((x[at],), (row, step * BLOCK_K), None, stages.x[at], stage, full, CLUSTER)
                row += stages.x[at].shape[1]
            early -= 1
            stage, phase = advance(stage, phase, STAGES)
    multicast.await_all_releases(stages.releases, stage, phase, STAGES, CLUSTER)


@gluon.jit
def _empty_product(COLUMNS: Const) -> Block:
    return hopper.warpgroup_mma_init(gl.zeros((ROWS, COLUMNS), gl.float32, accumulator(COLUMNS)))


@gluon.jit
def _settled(products: Extents, PENDING: Const) -> Extents:
    waited = hopper.warpgroup_mma_wait(PENDING, deps=products)
    return (waited,) if len(products) == 1 else waited


@gluon.jit
def _multiply(
    output: Output,
    stages: _Stages,
    job: Job,
    OWN: Const,
    BLOCK_M: Const,
    GATED: Const,
    ACTIVATION: Const,
    CLUSTER: Const,
    PDL: Const,
) -> None:
    STAGES: Const = stages.full.shape[0]
    PIECES: Const = len(stages.x)
    multicast.meet_cluster(CLUSTER)
    await_earlier_kernels(PDL)
    stage, phase = 0, 0
    gl.assume(job.steps > 0)
    for work in range(gl.program_id(0) // CLUSTER, job.works, gl.num_programs(0) // CLUSTER):
        top, block, split = swapped_place(work, job, BLOCK_M, GATED, CLUSTER)
        prefetch_residual(output, job, top, block + OWN, MOST_ROWS, GATED)
        products = ()
        for at in gl.static_range(PIECES):
            products += (_empty_product(stages.x[at].shape[1]),)
        for step in range(job.steps):
            mbarrier.wait(stages.full.index(stage), phase)
            weights, running = stages.weights.index(2 * stage + OWN), ()
            for at in gl.static_range(PIECES):
                x = stages.x[at].index(stage).permute((1, 0))
                running += (hopper.warpgroup_mma(weights, x, products[at], is_async=True),)
            waited, products = _settled(running, PIECES), ()
            for at in gl.static_range(PIECES):
                products += (hopper.warpgroup_mma_init(waited[at]),)
            multicast.release(stages.releases, previous(stage, STAGES), step > 0, CLUSTER)
            stage, phase = advance(stage, phase, STAGES)
        results, runs = _settled(products, 0), ()
        multicast.release(stages.releases, previous(stage, STAGES), True, CLUSTER)
        for at in gl.static_range(PIECES):
            runs += pieces_of(results[at], ROW_UNIT)
        store(output, job, None, runs, (top, block + OWN, split), GATED, ACTIVATION)


@gluon.jit
def _swapped_gemm(
    out: Pointer,
    first: Pointer,
    second: Pointer,
    third: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    works: Count,
    steps: Count,
    out_stride: Extent,
    residual_stride: Extent,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    ONCE: Const,
    CLUSTER: Const,
    BLOCK_M: Const,
    STAGES: Const,
    PDL: Const,
) -> None:
    """`first`, `second` and `third` are the pieces of x."""
    let_next_kernel_start(PDL)
    x, buffers = pieces.present(first, second, third), ()
    for at in gl.static_range(len(x)):
        buffers += (
            gl.allocate_shared_memory(first.dtype, [STAGES, CLUSTER * x[at].block_shape[0], BLOCK_K], pieces.SWIZZLED),
        )
    weights = gl.allocate_shared_memory(first.dtype, [2 * STAGES, ROWS, BLOCK_K], pieces.SWIZZLED)
    stages = _Stages(buffers, weights, barriers(STAGES, 1), multicast.allocate_releases(STAGES, 8, CLUSTER))
    hopper.fence_async_shared()
    output, job = Output(out, None, bias, residual, out_stride, residual_stride), Job(rows, N_out, works, steps)
    gl.warp_specialize(
        [
            (_multiply, (output, stages, job, 0, BLOCK_M, GATED, ACTIVATION, CLUSTER, PDL)),
            (_multiply, (output, stages, job, 1, BLOCK_M, GATED, ACTIVATION, CLUSTER, PDL)),
            (_fill, (x, weight, stages, job, BLOCK_M, CONSTANT, ONCE, CLUSTER, PDL)),
            (multicast.meet_cluster, (CLUSTER,)),
            (multicast.meet_cluster, (CLUSTER,)),
        ],
        [4, 1, 1, 2],
        [_CONSUMER_REGISTERS, _COPIER_REGISTERS, _COPIER_REGISTERS, _COPIER_REGISTERS],
    )
