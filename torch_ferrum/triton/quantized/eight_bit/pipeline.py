"""The stages through which x and the weight reach the tensor cores, and the warp that fills them with TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from torch_ferrum.triton.common.hopper import advance, barriers, buffers_for, tma_load
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Pointer, await_earlier_kernels
from torch_ferrum.triton.gemm.tiled import locate
from torch_ferrum.triton.quantized.eight_bit.operands import LINE_BYTES
from torch_ferrum.triton.quantized.output import ROWS
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once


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
    empty: Pointer


class Job(NamedTuple):
    rows: Count
    N_out: Extent
    works: Count
    steps: Count
    """In each piece of work."""


@gluon.jit
def allocate(sources: Sources, STAGES: Const, PIECES: Const, WARPGROUPS: Const) -> Stages:
    codes, scales = buffers_for(sources.codes, STAGES * WARPGROUPS), buffers_for(sources.scales, STAGES * WARPGROUPS)
    x = buffers_for(sources.x, STAGES * PIECES)
    stages = Stages(x, codes, scales, barriers(STAGES, 1), barriers(STAGES, WARPGROUPS))
    fence_async_shared()
    return stages


@gluon.jit
def place_of(work: Block, job: Job, stages: Stages) -> tuple[Block, Block, Block]:
    """The first row of x, the first warpgroup's block of the weight, and the split."""
    WARPGROUPS: Const = stages.codes.shape[0] // stages.full.shape[0]
    BLOCK_M: Const = stages.x.shape[0] // stages.full.shape[0] * stages.x.shape[1]
    down, across, split = locate(work, job.rows, job.N_out, BLOCK_M, WARPGROUPS * ROWS, stages.codes.shape[1] == 2)
    return down * BLOCK_M, across * WARPGROUPS, split


@gluon.jit
def _copy_weights(
    sources: Sources, stages: Stages, stage: Block, block: Block, step: Block, LAYOUT: Const, ONCE: Const
) -> None:
    x, codes, scales = sources
    WARPGROUPS: Const = stages.codes.shape[0] // stages.full.shape[0]
    GROUP_STEPS: Const = LAYOUT.scales_start // LINE_BYTES // codes.block_shape[3]
    FIRST_SCALE: Const = LAYOUT.scales_start * 8 // LAYOUT.scale_bits
    full, group, line = stages.full.index(stage), step // GROUP_STEPS, step % GROUP_STEPS * codes.block_shape[3]
    X_BYTES: Const = stages.x.shape[0] // stages.full.shape[0] * x.block_type.nbytes
    mbarrier.expect(full, X_BYTES + WARPGROUPS * (codes.block_type.nbytes + scales.block_type.nbytes))
    begin_read_once(ONCE)
    for at in gl.static_range(WARPGROUPS):
        tile, buffer = (block + at) * codes.block_shape[1], stage * WARPGROUPS + at
        tma_load(codes, [0, tile, group, line, 0], full, stages.codes.index(buffer))
        tma_load(scales, [0, tile, group, FIRST_SCALE], full, stages.scales.index(buffer))
    end_read_once(ONCE)


@gluon.jit
def fill(sources: Sources, stages: Stages, job: Job, LAYOUT: Const, CONSTANT: Const, ONCE: Const, PDL: Const) -> None:
    """A constant weight fills the stages while the kernels before still run."""
    STAGES: Const = stages.full.shape[0]
    PIECES: Const = stages.x.shape[0] // STAGES
    early = gl.minimum(job.steps, STAGES if CONSTANT else 0)
    _, first_block, first_split = place_of(gl.program_id(0), job, stages)
    for ahead in range(early):
        _copy_weights(sources, stages, ahead, first_block, first_split * job.steps + ahead, LAYOUT, ONCE)
    await_earlier_kernels(PDL)
    stage, phase = 0, 1
    for work in range(gl.program_id(0), job.works, gl.num_programs(0)):
        row, block, split = place_of(work, job, stages)
        for step in range(split * job.steps, (split + 1) * job.steps):
            if early > 0:
                early -= 1
            else:
                mbarrier.wait(stages.empty.index(stage), phase)
                _copy_weights(sources, stages, stage, block, step, LAYOUT, ONCE)
            for at in gl.static_range(PIECES):
                corner = [row + at * stages.x.shape[1], step * stages.x.shape[2]]
                tma_load(sources.x, corner, stages.full.index(stage), stages.x.index(stage * PIECES + at))
            stage, phase = advance(stage, phase, STAGES)
