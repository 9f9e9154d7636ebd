"""Keeps a ring of stages in shared memory filled with the operands of `hopper._gemm`, across its pieces of work."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from torch_ferrum.triton.common.hopper import barriers, tma_load
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Extents, Pointer
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.gemm.tiled import locate, prefetch_weight
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once


class Operand(NamedTuple):
    tiles: Pointer
    stages: Pointer


class Ring(NamedTuple):
    barriers: Pointer
    x: Operand
    weight: Operand
    norms: tuple[Operand, ...]
    """The norm's weight, if there is one."""


class Job(NamedTuple):
    rows: Count
    width: Extent
    works: Count
    steps: Count
    """In each piece of work."""
    stagger: Count
    """With 1, pieces start at different depths and wrap around, so that not all want the same part of x at once."""


class Cursor(NamedTuple):
    """Where copying stands."""

    work: Block
    steps_left: Block
    row: Block
    column: Block
    k: Block
    end: Block


@gluon.jit
def _staged(tiles: Pointer, STAGES: Const) -> Operand:
    return Operand(tiles, gl.allocate_shared_memory(tiles.dtype, [STAGES] + tiles.block_shape, tiles.layout))


@gluon.jit
def allocate(x: Pointer, weight: Pointer, norm_weight: Pointer, STAGES: Const) -> Ring:
    ring = Ring(
        barriers(STAGES, 1),
        _staged(x, STAGES),
        _staged(weight, STAGES),
        (_staged(norm_weight, STAGES),) if norm_weight is not None else (),
    )
    fence_async_shared()
    return ring


@gluon.jit
def cursor_at(ring: Ring, job: Job, work: Block) -> Cursor:
    """The start of a piece of work."""
    x: Const = ring.x.tiles.block_shape
    weight: Const = ring.weight.tiles.block_shape
    down, across, split = locate(work, job.rows, job.width, x[0], weight[0] * weight[1], weight[0] == 2)
    first = split * job.steps + across * job.stagger % job.steps
    return Cursor(work, job.steps, down * x[0], across * weight[1], first * x[1], (split + 1) * job.steps * x[1])


@gluon.jit
def fetch(ring: Ring, job: Job, cursor: Cursor, stage: Block, WEIGHT: Const, X: Const, ONCE: Const) -> Cursor:
    """Starts the copies at the cursor, if any work is left, and moves it on."""
    x, x_stages = ring.x
    weight, weight_stages = ring.weight
    work, left, row, column, k, end = cursor
    barrier, wanted = ring.barriers.index(stage), work < job.works
    if WEIGHT:
        NORM_BYTES: Const = ring.norms[0].tiles.block_type.nbytes if len(ring.norms) else 0
        mbarrier.expect(barrier, x.block_type.nbytes + weight.block_type.nbytes + NORM_BYTES, pred=wanted)
        begin_read_once(ONCE)
        tma_load(weight, [0, column, k], barrier, weight_stages.index(stage), pred=wanted)
        end_read_once(ONCE)
    if X:
        tma_load(x, [row, k], barrier, x_stages.index(stage), pred=wanted)
        if len(ring.norms):
            tma_load(ring.norms[0].tiles, [k], barrier, ring.norms[0].stages.index(stage), pred=wanted)
    left, k = left - 1, k + x.block_shape[1]
    k = gl.where(k == end, end - job.steps * x.block_shape[1], k)
    if left == 0:
        work, left, row, column, k, end = cursor_at(ring, job, work + gl.num_programs(0))
    return Cursor(work, left, row, column, k, end)


@gluon.jit
def prefetch_at(ring: Ring, cursor: Cursor, weight: Pointer, sizes: Extents, SKIPPED: Const, ahead: Count) -> None:
    """Asks L2 for up to `ahead` elements of each weight row, from SKIPPED steps past the cursor on."""
    TILE: Const = ring.weight.tiles.block_shape
    width, depth, stride = sizes
    start = cursor.k + SKIPPED * TILE[2]
    length, thread = gl.minimum(gl.minimum(depth, cursor.end) - start, ahead), threads(32 * gl.num_warps())
    block = cursor.column // TILE[1]
    prefetch_weight(weight, stride, thread, block, start, length, width, TILE[0] * TILE[1], TILE[0] == 2)
