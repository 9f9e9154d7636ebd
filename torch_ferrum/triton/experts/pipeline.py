"""The stages through which a group's rows and weights reach persistent.py's warps, and the warp that fills them.

A piece of *work* is a group and a block of its expert's tiles. Programs take them in turn.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from torch_ferrum.triton.common.hopper import advance, barriers, buffers_for, sync_warps, tma_load
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer, await_earlier_kernels
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once
from torch_ferrum.triton.runtime.internals import reinterpreted

GROUP_FIELDS = gl.constexpr(3)
_TALL = gl.constexpr(128)
"""From this many rows on, an expert often has several groups, and a program has its SM to itself."""


class Sources(NamedTuple):
    """TMA descriptors: of x for each height, from the tallest down, and of each section of the records."""

    x: Extents
    weights: Extents


class Stages(NamedTuple):
    x: Pointer
    weights: Extents
    full: Pointer
    empty: Pointer


class Job(NamedTuple):
    routes: Pointer
    """As in sorted_rows.py."""
    pairs: Count
    groups: Count
    """That the routes have room for."""


@gluon.jit
def allocate(sources: Sources, STAGES: Const) -> Stages:
    ARRIVALS: Const = 32 * gl.num_warps() if sources.x[0].block_shape[0] >= _TALL else 1  # see `release`
    weights = ()
    for at in gl.static_range(len(sources.weights)):
        weights += (buffers_for(sources.weights[at], STAGES),)
    stages = Stages(buffers_for(sources.x[0], STAGES), weights, barriers(STAGES, 1), barriers(STAGES, ARRIVALS))
    fence_async_shared()
    return stages


@gluon.jit
def release(stages: Stages, stage: Block) -> None:
    """With tall groups each thread arrives by itself, so that one warpgroup may decode while the other multiplies."""
    if stages.x.shape[1] >= _TALL:
        async_copy.mbarrier_arrive(stages.empty.index(stage), increment_count=False)
    else:
        sync_warps()
        mbarrier.arrive(stages.empty.index(stage))


@gluon.jit
def group_count(job: Job) -> Block:
    return gl.load(job.routes + 2 * job.pairs, volatile=True)


@gluon.jit
def group_at(job: Job, index: Block) -> tuple[Block, Block, Block]:
    """Its expert, its first row and its rows. Past the last group they mean nothing."""
    entry = job.routes + 2 * job.pairs + 1 + gl.minimum(index, job.groups - 1) * GROUP_FIELDS
    return gl.load(entry, volatile=True), gl.load(entry + 1, volatile=True), gl.load(entry + 2, volatile=True)


@gluon.jit
def takes_height(count: Block, ROWS: Const, AT: Const, HEIGHTS: Const) -> Block:
    """Whether `ROWS >> AT` is the least of the heights that holds `count` rows."""
    return (count <= ROWS >> AT) & ((count > ROWS >> AT + 1) | (AT == HEIGHTS - 1))


@gluon.jit
def x_stage(stages: Stages, stage: Block, HEIGHT: Const) -> Pointer:
    whole = stages.x.index(stage)
    PARTS: Const = whole.shape[0] // HEIGHT
    return reinterpreted(whole, whole.dtype, [PARTS, HEIGHT, whole.shape[1]], whole.layout).index(0)


@gluon.constexpr_function
def first_columns(k: int, block_k: int) -> int:
    """The first step takes what the others leave. It copies a whole stage all the same: TMA is slow past an edge."""
    return (k - 1) % block_k + 1


@gluon.jit
def _copy_weights(sources: Sources, stages: Stages, stage: Block, work: Extents, k: Block, LAYOUT: Const) -> None:
    expert, block, count = work
    codes, full = sources.weights[0], stages.full.index(stage)
    ROWS: Const = stages.x.shape[1]
    BYTES: Const = codes.block_type.nbytes // LAYOUT.scales_start * LAYOUT.record_bytes
    LAST: Const = len(sources.weights) - 1
    for at in gl.static_range(len(sources.x)):
        is_own = takes_height(count, ROWS, at, len(sources.x))
        mbarrier.expect(full, sources.x[at].block_type.nbytes + BYTES, pred=is_own)
    part, tile, record = expert * codes.block_shape[0], block * codes.block_shape[1], k // LAYOUT.group
    begin_read_once(ROWS < _TALL)
    tma_load(codes, [part, tile, record, 0, 0], full, stages.weights[0].index(stage))
    if LAYOUT.scales:
        corner = [part, tile, record, LAYOUT.scales_start * 8 // LAYOUT.scale_bits]
        tma_load(sources.weights[1], corner, full, stages.weights[1].index(stage))
    if LAYOUT.subgroup:
        corner = [part, tile, record, LAYOUT.factors_start]
        tma_load(sources.weights[LAST], corner, full, stages.weights[LAST].index(stage))
    end_read_once(ROWS < _TALL)


@gluon.jit
def fill(sources: Sources, stages: Stages, job: Job, K: Const, BLOCKS: Const, LAYOUT: Const, PDL: Const) -> None:
    """The first weights fill the stages while the kernel before still runs."""
    STAGES: Const = stages.full.shape[0]
    ROWS: Const = stages.x.shape[1]
    BLOCK_K: Const = stages.x.shape[2]
    STEPS: Const = (K + BLOCK_K - 1) // BLOCK_K
    BACK: Const = BLOCK_K - first_columns(K, BLOCK_K)
    works, following = group_count(job) * BLOCKS, group_at(job, gl.program_id(0) // BLOCKS)
    early = gl.where(gl.program_id(0) < works, min(STEPS, STAGES), 0)
    for ahead in range(early):
        first = (following[0], gl.program_id(0) % BLOCKS, following[2])
        _copy_weights(sources, stages, ahead, first, gl.maximum(ahead * BLOCK_K - BACK, 0), LAYOUT)
    await_earlier_kernels(PDL)
    stage, phase = 0, 1
    for work in range(gl.program_id(0), works, gl.num_programs(0)):
        expert, row, count = following
        following = group_at(job, (work + gl.num_programs(0)) // BLOCKS)
        for step in range(STEPS):
            k = gl.maximum(step * BLOCK_K - BACK, 0)
            if early > 0:
                early -= 1
            else:
                mbarrier.wait(stages.empty.index(stage), phase)
                _copy_weights(sources, stages, stage, (expert, work % BLOCKS, count), k, LAYOUT)
            for at in gl.static_range(len(sources.x)):
                is_own, buffer = takes_height(count, ROWS, at, len(sources.x)), x_stage(stages, stage, ROWS >> at)
                tma_load(sources.x[at], [row, k], stages.full.index(stage), buffer, pred=is_own)
            stage, phase = advance(stage, phase, STAGES)
