"""The stages through which x and the weight reach the tensor cores, and the warp that fills them with TMA.

In a cluster, two programs lie side by side, and each copies half of every piece of x for both.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from torch_ferrum.triton.common.hopper import advance, barriers, buffers_for, tma_load
from torch_ferrum.triton.common.language import Block, Const, Pointer, await_earlier_kernels
from torch_ferrum.triton.gemm.output import ROWS
from torch_ferrum.triton.gemm.tiled import Job, locate
from torch_ferrum.triton.quantized.eight_bit.operands import LINE_BYTES
from torch_ferrum.triton.runtime import multicast
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once
from torch_ferrum.triton.runtime.internals import reinterpreted


class Sources(NamedTuple):
    """TMA descriptors."""

    x: Pointer
    codes: Pointer
    scales: Pointer


class Stages(NamedTuple):
    """In each stage, `x` has a buffer for each piece of its rows, and `codes` and `scales` one for each warpgroup."""

    x: Pointer
    codes: Pointer
    scales: Pointer
    full: Pointer
    releases: Block


@gluon.jit
def allocate(
    sources: Sources, STAGES: Const, PIECES: Const, BLOCK_K: Const, WARPGROUPS: Const, CLUSTER: Const
) -> Stages:
    codes, scales = buffers_for(sources.codes, STAGES * WARPGROUPS), buffers_for(sources.scales, STAGES * WARPGROUPS)
    PIECE: Const = CLUSTER * sources.x.block_shape[0]
    x = gl.allocate_shared_memory(sources.x.dtype, [STAGES * PIECES, PIECE, BLOCK_K], sources.x.layout)
    full = barriers(STAGES, 1)
    stages = Stages(x, codes, scales, full, multicast.allocate_releases(STAGES, 4 * WARPGROUPS, CLUSTER))
    fence_async_shared()
    return stages


@gluon.jit
def place_of(work: Block, job: Job, stages: Stages, CLUSTER: Const) -> tuple[Block, Block, Block]:
    """The first row of x, the first warpgroup's block of the weight, and the split."""
    WARPGROUPS: Const = stages.codes.shape[0] // stages.full.shape[0]
    BLOCK_M: Const = stages.x.shape[0] // stages.full.shape[0] * stages.x.shape[1]
    GATED: Const = stages.codes.shape[1] == 2
    down, across, split = locate(work, job.rows, job.N_out, BLOCK_M, CLUSTER * WARPGROUPS * ROWS, GATED)
    return down * BLOCK_M, (across * CLUSTER + gl.program_id(0) % CLUSTER) * WARPGROUPS, split


@gluon.jit
def expect(sources: Sources, stages: Stages, stage: Block, PIECES: Const, wanted: Block = True) -> None:
    """Announces a stage's weights and that many pieces of x."""
    WARPGROUPS: Const = stages.codes.shape[0] // stages.full.shape[0]
    WEIGHTS: Const = WARPGROUPS * (sources.codes.block_type.nbytes + sources.scales.block_type.nbytes)
    mbarrier.expect(stages.full.index(stage), PIECES * stages.x.numel // stages.x.shape[0] + WEIGHTS, pred=wanted)


@gluon.jit
def copy_weights(
    sources: Sources, stages: Stages, stage: Block, matrix: Block, block: Block, step: Block, LAYOUT: Const, ONCE: Const
) -> None:
    _, codes, scales = sources
    WARPGROUPS: Const = stages.codes.shape[0] // stages.full.shape[0]
    GROUP_STEPS: Const = LAYOUT.scales_start // LINE_BYTES // codes.block_shape[3]
    FIRST_SCALE: Const = LAYOUT.scales_start * 8 // LAYOUT.scale_bits
    full, group, line = stages.full.index(stage), step // GROUP_STEPS, step % GROUP_STEPS * codes.block_shape[3]
    part = matrix * codes.block_shape[0]
    begin_read_once(ONCE)
    for at in gl.static_range(WARPGROUPS):
        tile, buffer = (block + at) * codes.block_shape[1], stage * WARPGROUPS + at
        tma_load(codes, [part, tile, group, line, 0], full, stages.codes.index(buffer))
        tma_load(scales, [part, tile, group, FIRST_SCALE], full, stages.scales.index(buffer))
    end_read_once(ONCE)


@gluon.jit
def fill(sources: Sources, stages: Stages, job: Job, LAYOUT: Const, CONSTANT: Const, ONCE: Const, PDL: Const) -> None:
    """A constant weight fills the stages while the kernels before still run."""
    STAGES: Const = stages.full.shape[0]
    PIECES: Const = stages.x.shape[0] // STAGES
    SHARE: Const = sources.x.block_shape
    CLUSTER: Const = stages.x.shape[1] // SHARE[0]
    PANELS: Const = stages.x.shape[2] // SHARE[1]
    shares = reinterpreted(stages.x, stages.x.dtype, [STAGES * PIECES * PANELS * CLUSTER] + SHARE, sources.x.layout)
    multicast.meet_cluster(CLUSTER)
    first, rank = gl.program_id(0) // CLUSTER, gl.program_id(0) % CLUSTER
    early = gl.minimum(job.steps, STAGES if CONSTANT else 0)
    _, first_block, first_split = place_of(first, job, stages, CLUSTER)
    for ahead in range(early):
        expect(sources, stages, ahead, PIECES)
        copy_weights(sources, stages, ahead, 0, first_block, first_split * job.steps + ahead, LAYOUT, ONCE)
    await_earlier_kernels(PDL)
    stage, phase = 0, 1
    for work in range(first, job.works, gl.num_programs(0) // CLUSTER):
        row, block, split = place_of(work, job, stages, CLUSTER)
        for step in range(split * job.steps, (split + 1) * job.steps):
            if early > 0:
                early -= 1
            else:
                multicast.await_release(stages.releases, stage, phase)
                expect(sources, stages, stage, PIECES)
                copy_weights(sources, stages, stage, 0, block, step, LAYOUT, ONCE)
            for at in gl.static_range(PIECES * PANELS):
                corner = [row + (at // PANELS * CLUSTER + rank) * SHARE[0], (step * PANELS + at % PANELS) * SHARE[1]]
                buffer = shares.index((stage * PIECES * PANELS + at) * CLUSTER + rank)
                multicast.multicast_next_copy(CLUSTER)
                tma_load(sources.x, corner, stages.full.index(stage), buffer)
            stage, phase = advance(stage, phase, STAGES)
    multicast.await_all_releases(stages.releases, stage, phase, STAGES, CLUSTER)
