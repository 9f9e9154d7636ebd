"""The pass over keys on Hopper, in Gluon, for 16-bit floats, after FlashAttention-3 (Shah et al., 2024).

A producer fills pipeline stages with queries, keys and values. Two consumer warpgroups own 64 rows each or, where the
values are too wide for that, half the columns of the same 64. A block's softmax runs during the product with the values
of the block before, and the two take turns at the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from torch_ferrum.triton.attention.softmax import (
    Band,
    Scoring,
    State,
    hide,
    invariant_sum,
    modified,
    softmax_step,
    visible_keys,
)
from torch_ferrum.triton.common.hopper import accumulator
from torch_ferrum.triton.common.language import INF, Block, Const, Extents, Pointer
from torch_ferrum.triton.runtime.internals import sync_warps

CONSUMERS, ROWS = gl.constexpr(2), gl.constexpr(64)
_FIRST_TURN_BARRIER = gl.constexpr(14)
"""Triton takes its own named barriers from 0 up."""


class Stages(NamedTuple):
    """Blocks pass through in order, and are known by their count. A stage may be several buffers, side by side."""

    buffers: Pointer
    full: Pointer
    empty: Pointer


class Pipeline(NamedTuple):
    q: Stages
    k: Stages
    v: Stages


class Task(NamedTuple):
    position: Block
    """Of the tile's first token."""
    first: Block
    """Of the first block's keys. There is always one block, and more up to the band's end."""
    band: Band
    paired: Block
    """Whether the other consumer works on this tile too."""


@gluon.jit
def stage_of(stages: Stages, count: Block) -> tuple[Block, Block]:
    """The index and the barriers' phase. Unsigned division is cheaper."""
    lap = (count.to(gl.uint32) // stages.full.shape[0]).to(gl.int32)
    return count - lap * stages.full.shape[0], lap & 1


@gluon.jit
def acquire(stages: Stages, count: Block) -> Block:
    """For the producer: waits until the stage's readers are done, and gives its index."""
    stage, phase = stage_of(stages, count)
    mbarrier.wait(stages.empty.index(stage), phase ^ 1)
    return stage


@gluon.jit
def await_full(stages: Stages, count: Block, wanted: Block = True) -> None:
    stage, phase = stage_of(stages, count)
    mbarrier.wait(stages.full.index(stage), phase, pred=wanted)


@gluon.jit
def release(stages: Stages, count: Block) -> None:
    sync_warps()
    mbarrier.arrive(stages.empty.index(stage_of(stages, count)[0]))


@gluon.jit
def matrix(stages: Stages, count: Block, PART: Const, HEIGHT: Const) -> Pointer:
    PARTS: Const = stages.buffers.shape[0] // stages.full.shape[0]
    buffer = stages.buffers.index(stage_of(stages, count)[0] * PARTS + PART)
    return buffer.reshape([HEIGHT, buffer.shape[len(buffer.shape) - 1]])


@gluon.jit
def _named_barrier(CODE: Const, CONSUMER: Const, wanted: Block) -> None:
    barrier, wanted = gl.to_tensor(_FIRST_TURN_BARRIER + CONSUMER), gl.to_tensor(wanted).to(gl.int32)
    gl.inline_asm_elementwise(CODE, "=r,n,r", [barrier, wanted], gl.int32, False, 1)


@gluon.jit
def pass_turn(CONSUMER: Const, wanted: Block) -> None:
    """The second consumer does so once before any work."""
    _named_barrier("{ .reg .pred p; setp.ne.s32 p, $2, 0; @p bar.arrive $1, 256; }", 1 - CONSUMER, wanted)


@gluon.jit
def _await_turn(CONSUMER: Const, wanted: Block) -> None:
    _named_barrier("{ .reg .pred p; setp.ne.s32 p, $2, 0; @p bar.sync $1, 256; }", CONSUMER, wanted)


@gluon.jit
def _start_scores(queries: Extents, keys: Stages, count: Block, TILE: Const) -> Block:
    KEYS: Const = TILE.keys
    scores = gl.zeros((ROWS, KEYS), gl.float32, accumulator(KEYS))
    for part in gl.static_range(len(queries)):
        block = matrix(keys, count, part, TILE.keys).permute((1, 0))
        scores = hopper.warpgroup_mma(queries[part], block, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.constexpr_function
def _products_unless_skipped(count: int) -> str:
    """PTX for `count` outputs, and as many values, factors and flags."""
    moves = "".join(f"mov.b32 ${at}, ${count + at};" for at in range(count))
    products = "".join(f"mul.f32 ${at}, ${at}, ${2 * count + at};" for at in range(count))
    return f"{{ .reg .pred p; {moves} setp.eq.s32 p, ${3 * count}, 0; @p bra.uni skip; {products} skip: }}"


@gluon.jit
def _decayed(values: Block, decay: Block) -> Block:
    """A row max soon stops growing, so a warp mostly finds that all its factors are 1, and skips the products."""
    COUNT: Const = values.shape[1] // 2
    decay = gl.convert_layout(decay, gl.SliceLayout(1, values.type.layout))
    VOTE: Const = """{ .reg .pred p; setp.neu.f32 p, $2, 1.0; setp.neu.or.f32 p, $3, 1.0, p;
        vote.sync.any.pred p, p, -1; selp.s32 $0, 1, 0, p; mov.b32 $1, $0; }"""
    wanted = gl.inline_asm_elementwise(VOTE, "=r,=r,r,r", [decay], gl.int32, False, 2)
    OPERANDS: Const = _operands(COUNT)
    arguments = [values, decay[:, None], wanted[:, None]]
    return gl.inline_asm_elementwise(_products_unless_skipped(COUNT), OPERANDS, arguments, gl.float32, False, COUNT)


@gluon.constexpr_function
def _operands(count: int) -> str:
    return ",".join(["=r"] * count + ["r"] * 3 * count)


@gluon.jit
def _weigh(
    scores: Block, first: Block, task: Task, scoring: Scoring, row_max: Block, row_sum: Block, TILE: Const, ROW: Const
) -> tuple[Block, Block, Block, Block]:
    """`softmax_step` for the keys from `first` on, and the rows from ROW on."""
    LAYOUT: Const = scores.type.layout
    oldest, newest = task.position + ROW // TILE.packed_heads, task.position + (ROW + ROWS - 1) // TILE.packed_heads
    clear_from, clear_to = visible_keys(task.band, newest, oldest)
    scores, factor = modified(scores, scoring)
    if (first < clear_from) | (first + TILE.keys > clear_to):
        query = task.position + (ROW + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))) // TILE.packed_heads
        scores = hide(
            scores, first + gl.arange(0, TILE.keys, gl.SliceLayout(0, LAYOUT)), query, task.band, TILE.windowed
        )
    # The exponentials wait for the max. In a thread, several short chains of comparisons end sooner than one long one.
    best = gl.max(gl.max(scores.reshape(ROWS, TILE.keys // 16, 16), 1), 1)
    best = gl.convert_layout(best, row_max.type.layout, assert_trivial=True)
    weights, decay, row_max, total = softmax_step(scores, factor, row_max, row_sum, best)
    if TILE.invariant:
        total = row_sum * decay + gl.convert_layout(invariant_sum(weights), row_sum.type.layout)
    return weights, decay, row_max, total


@gluon.jit
def attend(
    pipeline: Pipeline, q_count: Block, count: Block, task: Task, scoring: Scoring, TILE: Const, CONSUMER: Const
) -> tuple[State, Block]:
    """`count` is that of the first keys and values. Returns the next such."""
    q, k, v = pipeline
    DTYPE: Const = q.buffers.dtype
    ROW: Const = CONSUMER * ROWS % TILE.rows
    V_PART: Const = CONSUMER * ROWS // TILE.rows
    COLUMNS: Const = TILE.block_dv * TILE.rows // (CONSUMERS * ROWS)
    SCORES: Const = accumulator(TILE.keys)
    VALUES: Const = accumulator(COLUMNS)
    WEIGHTS: Const = gl.DotOperandLayout(0, VALUES, 2)
    PER_ROW: Const = gl.SliceLayout(1, VALUES)
    await_full(q, q_count)
    queries = ()
    for part in gl.static_range(q.buffers.shape[0] // q.full.shape[0]):
        block = matrix(q, q_count, part, ROWS)
        queries += (block.load(gl.DotOperandLayout(0, SCORES, 2)) if TILE.q_in_registers else block,)
    if TILE.q_in_registers:
        release(q, q_count)

    await_full(k, count)
    scores = hopper.warpgroup_mma_wait(0, deps=(_start_scores(queries, k, count, TILE),))
    release(k, count)
    row_max = gl.full((ROWS,), -INF, gl.float32, gl.SliceLayout(1, SCORES))
    scores, decay, row_max, row_sum = _weigh(
        scores, task.first, task, scoring, row_max, gl.zeros_like(row_max), TILE, ROW
    )
    weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)
    values = gl.zeros((ROWS, COLUMNS), gl.float32, VALUES)
    await_full(k, count + 1, task.first + TILE.keys < task.band.end)

    for first in range(task.first + TILE.keys, task.band.end, TILE.keys):
        _await_turn(CONSUMER, task.paired)
        scoring_product = _start_scores(queries, k, count + 1, TILE)
        values = _decayed(values, decay)
        await_full(v, count)
        summing = hopper.warpgroup_mma(weights, matrix(v, count, V_PART, TILE.keys), values, is_async=True)
        pass_turn(CONSUMER, task.paired)
        scores = hopper.warpgroup_mma_wait(1, deps=(scoring_product,))
        release(k, count + 1)
        scores, decay, row_max, row_sum = _weigh(scores, first, task, scoring, row_max, row_sum, TILE, ROW)
        # This wait is a branch. Without one here, ptxas puts the softmax behind the wait for the product.
        await_full(k, count + 2, first + TILE.keys < task.band.end)
        values, weights = hopper.warpgroup_mma_wait(0, deps=(summing, weights))
        release(v, count)
        weights = gl.convert_layout(scores.to(DTYPE), WEIGHTS)
        count += 1

    if not TILE.q_in_registers:
        release(q, q_count)
    values *= gl.convert_layout(decay, PER_ROW)[:, None]
    await_full(v, count)
    summing = hopper.warpgroup_mma(weights, matrix(v, count, V_PART, TILE.keys), values, is_async=True)
    values, weights = hopper.warpgroup_mma_wait(0, deps=(summing, weights))
    release(v, count)
    return State(values, gl.convert_layout(row_max, PER_ROW), gl.convert_layout(row_sum, PER_ROW)), count + 1


@gluon.jit
def sit_out(pipeline: Pipeline, q_count: Block, count: Block, task: Task, TILE: Const) -> Block:
    """In place of `attend`, for a consumer that has no rows in the tile."""
    await_full(pipeline.q, q_count)
    release(pipeline.q, q_count)
    for _ in range(task.first, gl.maximum(task.band.end, task.first + 1), TILE.keys):
        await_full(pipeline.k, count)
        release(pipeline.k, count)
        await_full(pipeline.v, count)
        release(pipeline.v, count)
        count += 1
    return count
