"""quantized_gemm for many rows of 16-bit floats on Hopper, in Gluon: one warpgroup copies, and two decode and multiply.

Programs are persistent. Each warpgroup has 64 rows of the weight, and any multiple of 32 rows of x, so that some height
fills the last wave of any product. In a cluster, two programs lie side by side and share their copies of x.
"""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from torch_ferrum.launch import Launch, bucket
from torch_ferrum.triton.common import pieces
from torch_ferrum.triton.common.hopper import advance, barriers, previous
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
from torch_ferrum.triton.gemm.output import ROWS, Output, paired, prefetch_residual, store, swapped_place
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Job
from torch_ferrum.triton.quantized import staging
from torch_ferrum.triton.quantized.decode import BLOCK, SHRINKAGE, tile_of
from torch_ferrum.triton.quantized.hopper import add_stage, empty_product, in_order
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime import multicast
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel
from torch_ferrum.triton.runtime.narrowing import use_columns

BLOCK_N = gl.constexpr(2 * ROWS.value)
_STORED_ROWS, _COPIERS = gl.constexpr(32), gl.constexpr(128)
_MOST_STAGES, _OTHER_BYTES = 8, 20 << 10
_PASS_K = 256
"""In one pass of the loop, which ends with a wait. Otherwise ptxas would wait after every `wgmma`."""
_CONSUMER_REGISTERS, _COPIER_REGISTERS = gl.constexpr(224), gl.constexpr(56)


class PackedCooperative(NamedTuple):
    block_m: int
    cluster: int = 1
    split_k: int = 1

    @property
    def block_k(self) -> int:
        return 128 if self.block_m <= 128 else 64

    def works(self, rows: int, n: int) -> int:
        """The tiles and splits of each cluster, summed."""
        return cdiv(rows, self.block_m) * cdiv(n, BLOCK_N.value * self.cluster) * self.split_k

    def plan(self, weight: Packed, problem: Problem) -> Launch:
        return with_split_k(problem, self.split_k, lambda part: self._product(weight, part))

    def _product(self, weight: Packed, problem: Problem) -> Launch:
        gpu, works = hardware(problem.out.device), self.works(problem.rows, problem.n)
        stage_bytes = self.block_k * (2 * bucket(self.block_m) + 8 * staging.block_bytes(weight.layout) // BLOCK.value)
        x, together = pieces.describe(problem.x, self.block_m, self.cluster > 1), _PASS_K // self.block_k
        kernel = Kernel(
            _cooperative_quantized_gemm,
            cdiv(works, cdiv(works, gpu.sm_count // self.cluster)) * self.cluster,
            *(problem.out, *x, weight.words, problem.bias, problem.residual),
            works=works,
            steps=cdiv(problem.k, together * self.block_k * self.split_k) * together,
            CONSTANT=problem.constant_weight,
            CLUSTER=self.cluster,
            SHAPE=_Shape(self.block_m, bucket(self.block_m), self.block_k, together, self.cluster, problem.gated),
            SHRUNK=weight.shrinks(problem.x.dtype),
            STAGES=gpu.stages(stage_bytes, _MOST_STAGES, _OTHER_BYTES),
            **weight.arguments,
            **problem.epilogue,
        )

        def run(out: Tensor, rows: Tensor, records: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            kernel(out, *(None if piece is None else rows for piece in x), records, bias, residual)

        return run


class _Shape(NamedTuple):
    block_m: int
    buffer_rows: int
    block_k: int
    together: int
    """Steps in one pass of the loop."""
    cluster: int
    gated: bool


class _Stages(NamedTuple):
    x: Pointer
    words: Extents
    terms: Extents
    """As in `staging.Buffers`, with two buffers for each stage."""
    full: Pointer
    releases: Block


class _Weight(NamedTuple):
    words: Pointer
    tiles: Count
    blocks: Count
    tile_words: Extent


@gluon.jit
def _sources(weight: _Weight, block: Block, GATED: Const) -> tuple[Pointer, Pointer]:
    """Each warpgroup's tiles."""
    first = weight.words + tile_of(block, staging.warps(), weight.tiles, 4, GATED) * weight.tile_words
    return first, weight.words + tile_of(block + 1, staging.warps(), weight.tiles, 4, GATED) * weight.tile_words


@gluon.jit
def _copy_weights(sources: Extents, weight: _Weight, stages: _Stages, stage: Block, step: Block, LAYOUT: Const) -> None:
    buffers, first = staging.Buffers(stages.words, stages.terms), step * (stages.x.shape[2] // BLOCK)
    for own in gl.static_range(2):
        staging.fetch(buffers, 2 * stage + own, (sources[own], weight.blocks), first, LAYOUT)
    async_copy.mbarrier_arrive(stages.full.index(stage), increment_count=False)


@gluon.jit
def _fill(
    x: Extents, weight: _Weight, stages: _Stages, job: Job, SHAPE: Const, LAYOUT: Const, CONSTANT: Const, PDL: Const
) -> None:
    """A constant weight fills the stages while the kernels before still run."""
    STAGES: Const = stages.full.shape[0]
    multicast.meet_cluster(SHAPE.cluster)
    first, early = gl.program_id(0) // SHAPE.cluster, gl.minimum(job.steps, STAGES if CONSTANT else 0)
    _, first_block, first_split = swapped_place(first, job, SHAPE.block_m, SHAPE.gated, SHAPE.cluster)
    for ahead in range(early):
        first_sources = _sources(weight, first_block, SHAPE.gated)
        _copy_weights(first_sources, weight, stages, ahead, first_split * job.steps + ahead, LAYOUT)
    await_earlier_kernels(PDL)
    stage, phase = 0, 1
    for work in range(first, job.works, gl.num_programs(0) // SHAPE.cluster):
        row, block, split = swapped_place(work, job, SHAPE.block_m, SHAPE.gated, SHAPE.cluster)
        sources = _sources(weight, block, SHAPE.gated)
        for step in range(split * job.steps, (split + 1) * job.steps):
            if early <= 0:
                multicast.await_release(stages.releases, stage, phase)
            full = stages.full.index(stage)
            mbarrier.expect(full, 2 * SHAPE.block_m * SHAPE.block_k)
            pieces.copy_pieces(x, (row, step * SHAPE.block_k), None, stages.x, stage, full, SHAPE.cluster)
            if early <= 0:
                _copy_weights(sources, weight, stages, stage, step, LAYOUT)
            early -= 1
            stage, phase = advance(stage, phase, STAGES)
    async_copy.wait_group(0)
    multicast.await_all_releases(stages.releases, stage, phase, STAGES, SHAPE.cluster)


@gluon.jit
def _multiply(
    output: Output,
    stages: _Stages,
    job: Job,
    OWN: Const,
    SHAPE: Const,
    LAYOUT: Const,
    SHRUNK: Const,
    ACTIVATION: Const,
    PDL: Const,
) -> None:
    STAGES: Const = stages.full.shape[0]
    TOGETHER: Const = SHAPE.together
    RUNS: Const = SHAPE.block_m // _STORED_ROWS
    multicast.meet_cluster(SHAPE.cluster)
    await_earlier_kernels(PDL)
    buffers, stage, phase = staging.Buffers(stages.words, stages.terms), 0, 0
    gl.assume(job.steps > 0)
    for work in range(gl.program_id(0) // SHAPE.cluster, job.works, gl.num_programs(0) // SHAPE.cluster):
        row, block, split = swapped_place(work, job, SHAPE.block_m, SHAPE.gated, SHAPE.cluster)
        prefetch_residual(output, job, row, block + OWN, SHAPE.buffer_rows, SHAPE.gated)
        result = hopper.warpgroup_mma_wait(0, deps=(empty_product(SHAPE.buffer_rows),))
        for _ in range(0, job.steps, TOGETHER):
            product = hopper.warpgroup_mma_init(result)
            for within in gl.static_range(TOGETHER):
                mbarrier.wait(stages.full.index(stage), phase)
                product = add_stage(product, buffers, 2 * stage + OWN, stages.x.index(stage), LAYOUT, SHRUNK)
                if within:
                    multicast.release(stages.releases, previous(stage, STAGES), True, SHAPE.cluster)
                stage, phase = advance(stage, phase, STAGES)
            result = hopper.warpgroup_mma_wait(0, deps=(product,))
            multicast.release(stages.releases, previous(stage, STAGES), True, SHAPE.cluster)
        runs = pieces_of(paired(in_order(result * SHRINKAGE if SHRUNK else result), SHAPE.gated), _STORED_ROWS)
        store(output, job, None, runs[:RUNS], (row, block + OWN, split), SHAPE.gated, ACTIVATION)


@gluon.jit
def _cooperative_quantized_gemm(
    out: Pointer,
    first: Pointer,
    second: Pointer,
    third: Pointer,
    words: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    works: Count,
    steps: Count,
    tiles: Count,
    blocks: Count,
    tile_words: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    CONSTANT: Const,
    CLUSTER: Const,
    SHAPE: Const,
    SHRUNK: Const,
    STAGES: Const,
    PDL: Const,
) -> None:
    """`first`, `second` and `third` are the pieces of x."""
    let_next_kernel_start(PDL)
    use_columns(SHAPE.block_m)
    x = gl.allocate_shared_memory(first.dtype, [STAGES, SHAPE.buffer_rows, SHAPE.block_k], pieces.SWIZZLED)
    buffers = staging.allocate(words, 2 * STAGES, SHAPE.block_k // BLOCK, LAYOUT)
    full = barriers(STAGES, _COPIERS + 1)
    stages = _Stages(x, buffers.words, buffers.terms, full, multicast.allocate_releases(STAGES, 8, CLUSTER))
    hopper.fence_async_shared()
    output, job = Output(out, None, bias, residual, out_stride, residual_stride), Job(rows, N_out, works, steps)
    weight = _Weight(words, tiles, blocks, tile_words)
    gl.warp_specialize(
        [
            (_multiply, (output, stages, job, 0, SHAPE, LAYOUT, SHRUNK, ACTIVATION, PDL)),
            (_multiply, (output, stages, job, 1, SHAPE, LAYOUT, SHRUNK, ACTIVATION, PDL)),
            (_fill, (pieces.present(first, second, third), weight, stages, job, SHAPE, LAYOUT, CONSTANT, PDL)),
        ],
        [4, 4],
        [_CONSUMER_REGISTERS, _COPIER_REGISTERS],
    )
