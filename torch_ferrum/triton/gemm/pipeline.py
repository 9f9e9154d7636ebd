"""Keeps the pipeline stages of `hopper._gemm` filled through TMA, across its pieces of work."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from torch_ferrum.triton.common.hopper import barriers, tma_load
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Extents, Pointer
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.gemm.edges import first_row
from torch_ferrum.triton.gemm.prefetch import prefetch_weight
from torch_ferrum.triton.gemm.tiled import locate
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once


class Operand(NamedTuple):
    descriptor: Pointer
    stages: Pointer


class Pipeline(NamedTuple):
    barriers: Pointer
    x: Operand
    weight: Operand
    """In blocks of `[PARTS, COLUMNS, BLOCK_K]`. A gated product has two parts."""
    norm: Operand
    """The norm's weight. Empty if there is none, as a Triton function cannot return None."""


class Job(NamedTuple):
    rows: Count
    N_out: Extent
    works: Count
    steps: Count
    """In each piece of work."""
    stagger: Count
    """With 1, pieces start at different places in K and wrap around, so that not all want one part of x at once."""


class Cursor(NamedTuple):
    """Where copying stands."""

    work: Block
    steps_left: Block
    row: Block
    column: Block
    k: Block
    end: Block


@gluon.jit
def _staged(descriptor: Pointer, STAGES: Const) -> Operand:
    return Operand(
        descriptor, gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_shape, descriptor.layout)
    )


@gluon.jit
def allocate(x: Pointer, weight: Pointer, norm_weight: Pointer, STAGES: Const) -> Pipeline:
    pipeline = Pipeline(
        barriers(STAGES, 1),
        _staged(x, STAGES),
        _staged(weight, STAGES),
        _staged(norm_weight, STAGES) if norm_weight is not None else (),  # type: ignore[arg-type]
    )
    fence_async_shared()
    return pipeline


@gluon.jit
def cursor_at(pipeline: Pipeline, job: Job, work: Block) -> Cursor:
    """The start of a piece of work."""
    BLOCK_M: Const = pipeline.x.descriptor.block_shape[0]
    BLOCK_K: Const = pipeline.x.descriptor.block_shape[1]
    PARTS: Const = pipeline.weight.descriptor.block_shape[0]
    COLUMNS: Const = pipeline.weight.descriptor.block_shape[1]
    down, across, split = locate(work, job.rows, job.N_out, BLOCK_M, PARTS * COLUMNS, PARTS == 2)
    first = split * job.steps + across * job.stagger % job.steps
    row = first_row(down, job.rows, BLOCK_M)
    return Cursor(work, job.steps, row, across * COLUMNS, first * BLOCK_K, (split + 1) * job.steps * BLOCK_K)


@gluon.jit
def fetch(pipeline: Pipeline, job: Job, cursor: Cursor, stage: Block, WEIGHT: Const, X: Const, ONCE: Const) -> Cursor:
    """Starts the copies at the cursor, if any work is left, and moves it on."""
    x, x_stages = pipeline.x
    weight, weight_stages = pipeline.weight
    work, left, row, column, k, end = cursor
    barrier, wanted = pipeline.barriers.index(stage), work < job.works
    if WEIGHT:
        NORM_BYTES: Const = pipeline.norm.descriptor.block_type.nbytes if len(pipeline.norm) else 0
        mbarrier.expect(barrier, x.block_type.nbytes + weight.block_type.nbytes + NORM_BYTES, pred=wanted)
        begin_read_once(ONCE)
        tma_load(weight, [0, column, k], barrier, weight_stages.index(stage), pred=wanted)
        end_read_once(ONCE)
    if X:
        tma_load(x, [row, k], barrier, x_stages.index(stage), pred=wanted)
        if len(pipeline.norm):
            tma_load(pipeline.norm.descriptor, [k], barrier, pipeline.norm.stages.index(stage), pred=wanted)
    left, k = left - 1, k + x.block_shape[1]
    k = gl.where(k == end, end - job.steps * x.block_shape[1], k)
    if left == 0:
        work, left, row, column, k, end = cursor_at(pipeline, job, work + gl.num_programs(0))
    return Cursor(work, left, row, column, k, end)


@gluon.jit
def prefetch_at(
    pipeline: Pipeline, cursor: Cursor, weight: Pointer, sizes: Extents, SKIPPED: Const, prefetch_k: Count
) -> None:
    """Asks L2 for up to `prefetch_k` elements of each weight row, from SKIPPED steps past the cursor on."""
    BLOCK_K: Const = pipeline.x.descriptor.block_shape[1]
    PARTS: Const = pipeline.weight.descriptor.block_shape[0]
    COLUMNS: Const = pipeline.weight.descriptor.block_shape[1]
    N_out, K, stride = sizes
    start = cursor.k + SKIPPED * BLOCK_K
    length, thread = gl.minimum(gl.minimum(K, cursor.end) - start, prefetch_k), threads(32 * gl.num_warps())
    block = cursor.column // COLUMNS
    prefetch_weight(weight, stride, thread, block, start, length, N_out, PARTS * COLUMNS, PARTS == 2)
