"""Keeps a ring of stages in shared memory filled with the operands of `hopper._gemm`, across its pieces of work.

A `ring` is the stages' barriers, and then a source with its stages for x, the weight, and the norm's weight if any.
A `job` is the output's rows and width, the number of pieces of work, the steps in each, and 1 to stagger them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from torch_ferrum.triton.eviction import begin_read_once, end_read_once
from torch_ferrum.triton.gemm.tiled import locate, prefetch_weight
from torch_ferrum.triton.hopper import barriers, load_tile
from torch_ferrum.triton.language import Block, Const, Count, Extents, Pointer
from torch_ferrum.triton.warps import threads


@gluon.jit
def _staged(tiles: Pointer, STAGES: Const) -> tuple[Pointer, Pointer]:
    return tiles, gl.allocate_shared_memory(tiles.dtype, [STAGES] + tiles.block_shape, tiles.layout)


@gluon.jit
def allocate(x: Pointer, weight: Pointer, norm_weight: Pointer, STAGES: Const) -> Extents:
    ring = (barriers(STAGES, 1), _staged(x, STAGES), _staged(weight, STAGES))
    if norm_weight is not None:
        ring += (_staged(norm_weight, STAGES),)
    fence_async_shared()
    return ring


@gluon.jit
def cursor_at(ring: Extents, job: Extents, work: Block) -> tuple[Block, ...]:
    """Where copying stands at the start of a piece of work: it, its steps left, a row, a column, k and k's end."""
    rows, width, _, steps, stagger = job
    x: Const = ring[1][0].block_shape
    weight: Const = ring[2][0].block_shape
    down, across, split = locate(work, rows, width, x[0], weight[0] * weight[1], weight[0] == 2)
    # Staggered pieces start at different depths and wrap around, so that not all want the same part of x at once.
    first = split * steps + across * stagger % steps
    return work, steps, down * x[0], across * weight[1], first * x[1], (split + 1) * steps * x[1]


@gluon.jit
def fetch(
    ring: Extents, job: Extents, cursor: Extents, stage: Block, WEIGHT: Const, X: Const, ONCE: Const
) -> tuple[Block, ...]:
    """Starts the copies at the cursor, if any work is left, and moves it on."""
    x, x_stages = ring[1]
    weight, weight_stages = ring[2]
    work, left, row, column, k, end = cursor
    barrier, wanted = ring[0].index(stage), work < job[2]
    if WEIGHT:
        NORM_BYTES: Const = ring[3][0].block_type.nbytes if len(ring) > 3 else 0
        mbarrier.expect(barrier, x.block_type.nbytes + weight.block_type.nbytes + NORM_BYTES, pred=wanted)
        begin_read_once(ONCE)
        load_tile(weight, [0, column, k], barrier, weight_stages.index(stage), pred=wanted)
        end_read_once(ONCE)
    if X:
        load_tile(x, [row, k], barrier, x_stages.index(stage), pred=wanted)
        if len(ring) > 3:
            load_tile(ring[3][0], [k], barrier, ring[3][1].index(stage), pred=wanted)
    left, k = left - 1, k + x.block_shape[1]
    k = gl.where(k == end, end - job[3] * x.block_shape[1], k)
    if left == 0:
        work, left, row, column, k, end = cursor_at(ring, job, work + gl.num_programs(0))
    return work, left, row, column, k, end


@gluon.jit
def prefetch_at(ring: Extents, cursor: Extents, weight: Pointer, sizes: Extents, SKIPPED: Const, ahead: Count) -> None:
    """Asks L2 for up to `ahead` elements of each weight row, from SKIPPED steps past the cursor on."""
    TILE: Const = ring[2][0].block_shape
    width, depth, stride = sizes
    column, k, end = cursor[3:]
    start = k + SKIPPED * TILE[2]
    length, thread = gl.minimum(gl.minimum(depth, end) - start, ahead), threads(32 * gl.num_warps())
    prefetch_weight(weight, stride, thread, column // TILE[1], start, length, width, TILE[0] * TILE[1], TILE[0] == 2)


@gluon.jit
def await_stage(ring: Extents, stage: Block, phase: Block) -> tuple[Pointer, ...]:
    """The stage's part of each operand."""
    mbarrier.wait(ring[0].index(stage), phase)
    parts = ()
    for at in gl.static_range(1, len(ring)):
        parts += (ring[at][1].index(stage),)
    return parts
