"""Dense attention on Hopper's `pipeline`. One warp feeds it through the TMA, and programs are persistent."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.attention.choices import Config, Work
from torch_ferrum.triton.attention.pipeline import CONSUMERS, ROWS, Pipeline, Stages, Task, acquire, attend, pass_turn
from torch_ferrum.triton.attention.softmax import Band, Scoring, finished, visible_keys
from torch_ferrum.triton.common.hopper import barriers, tma_load, tma_store
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer, Real, begin
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor


class _Job(NamedTuple):
    out: Pointer
    q: Pointer
    k: Pointer
    v: Pointer
    tiles: Count
    window: Count
    lookahead: Count


def plan(work: Work, config: Config, out: Spec, q: Spec, k: Spec, v: Spec) -> Launch:
    """The launch takes what `flash_attention`'s does."""
    batch, heads, queries, _ = q.shape
    tiles = batch * heads * triton.cdiv(queries, config.rows)
    # The TMA moves one head at a time, so none are packed.
    shape = work._replace(kv_heads=heads).tile_shape(config)
    blocks = (
        (ROWS.value, shape.block_dv),
        (ROWS.value, shape.block_d),
        (shape.keys, shape.block_d),
        (shape.keys, shape.block_dv),
    )
    descriptors = (TmaDescriptor(spec, [1, 1, *block]) for spec, block in zip((out, q, k, v), blocks, strict=True))
    programs = min(tiles, hardware(out.device).sm_count)
    arguments = {**work.arguments(config), "tiles": tiles, "STAGES": config.stages, "TILE": shape}
    launch = Kernel(_flash_attention, programs, *descriptors, work.lse, work.sinks, **arguments)
    return lambda out, lse, q, k, v, mask, sinks: launch(out, q, k, v, lse, sinks)


@gluon.jit
def _tile(lap: Block) -> Block:
    """Tiles are sorted by length, so dealing them back and forth evens out the programs' loads."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _laps(job: _Job) -> Block:
    whole = job.tiles // gl.num_programs(0)
    return whole + (_tile(whole) < job.tiles)


@gluon.jit
def _locate(job: _Job, lap: Block, TILE: Const) -> tuple[Block, Block, Block, Task]:
    """The sequence, head and first query of a lap's tile, and its task."""
    batch, heads, queries, _ = job.q.shape
    tile, keys = _tile(lap), job.k.shape[2]
    token = (gl.cdiv(queries, TILE.rows) - 1 - tile // (batch * heads)) * TILE.rows
    position = keys - queries + token
    start, end = visible_keys(Band(job.window, job.lookahead, keys), position, position + TILE.rows - 1)
    if TILE.invariant:
        start = start // TILE.keys * TILE.keys
    task = Task(position, start, Band(job.window, job.lookahead, end), gl.to_tensor(True))
    return tile // heads % batch, tile % heads, token, task


@gluon.jit
def _put(stages: Stages, count: Block, source: Pointer, corner: Extents) -> None:
    stage = acquire(stages, count)
    mbarrier.expect(stages.full.index(stage), source.block_type.nbytes)
    tma_load(source, corner, stages.full.index(stage), stages.buffers.index(stage))


@gluon.jit
def _produce(job: _Job, pipeline: Pipeline, TILE: Const) -> None:
    count = gl.to_tensor(0)
    for lap in range(_laps(job)):
        sequence, head, token, task = _locate(job, lap, TILE)
        kv_head, end = head // (job.q.shape[1] // job.k.shape[1]), gl.maximum(task.band.end, task.first + 1)
        # Keys run one block ahead of values, as they are used.
        _put(pipeline.k, count, job.k, [sequence, kv_head, task.first, 0])
        for consumer in gl.static_range(CONSUMERS):
            _put(pipeline.q, lap * CONSUMERS + consumer, job.q, [sequence, head, token + consumer * ROWS, 0])
        for first in range(task.first, end, TILE.keys):
            if first + TILE.keys < end:
                _put(pipeline.k, count + 1, job.k, [sequence, kv_head, first + TILE.keys, 0])
            _put(pipeline.v, count, job.v, [sequence, kv_head, first, 0])
            count += 1


@gluon.jit
def _consume(
    job: _Job,
    pipeline: Pipeline,
    leaving: Pointer,
    lse: Pointer,
    sinks: Pointer,
    scale: Real,
    softcap: Real,
    TILE: Const,
    CONSUMER: Const,
) -> None:
    pass_turn(CONSUMER, CONSUMER == 1)
    count, queries = gl.to_tensor(0), job.q.shape[2]
    for lap in range(_laps(job)):
        sequence, head, token, task = _locate(job, lap, TILE)
        state, count = attend(
            pipeline, lap * CONSUMERS + CONSUMER, count, task, Scoring(scale, softcap), TILE, CONSUMER
        )
        token += CONSUMER * ROWS
        own = token + gl.arange(0, ROWS, state.row_max.type.layout)
        values, total = finished(state, sinks, head + own * 0, own < queries)
        if lse is not None:
            gl.store(lse + (sequence.to(gl.int64) * queries + own) * TILE.heads + head, total, own < queries)
        tma_store(job.out, [sequence, head, token, 0], values, leaving.index(CONSUMER), 0)
    tma.store_wait(0)


@gluon.jit
def _stages(source: Pointer, STAGES: Const, READERS: Const) -> Stages:
    buffers = gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)
    return Stages(buffers, barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def _flash_attention(
    out: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    lse: Pointer,
    sinks: Pointer,
    tiles: Count,
    window: Count,
    lookahead: Count,
    scale: Real,
    softcap: Real,
    STAGES: Const,
    TILE: Const,
    PDL: Const,
) -> None:
    job = _Job(out, q, k, v, tiles, window, lookahead)
    pipeline = Pipeline(_stages(q, CONSUMERS, 1), _stages(k, STAGES, CONSUMERS), _stages(v, STAGES, CONSUMERS))
    leaving = gl.allocate_shared_memory(out.dtype, [CONSUMERS] + out.block_shape, out.layout)
    hopper.fence_async_shared()
    begin(PDL)
    gl.warp_specialize(
        [
            (_consume, (job, pipeline, leaving, lse, sinks, scale, softcap, TILE, 0)),
            (_consume, (job, pipeline, leaving, lse, sinks, scale, softcap, TILE, 1)),
            (_produce, (job, pipeline, TILE)),
        ],
        [4, 1],
        [232, 40],
    )
