"""Attention for a ragged batch on Hopper's `pipeline`. Programs are persistent, and claim items from the `schedule`."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.attention import gather
from torch_ferrum.triton.attention.choices import DECODERS_PER_SM, Work, pipeline_stages
from torch_ferrum.triton.attention.claims import Cache, Queue, allocate_queue, make_claim, read_claim
from torch_ferrum.triton.attention.pipeline import (
    CONSUMERS,
    ROWS,
    Pipeline,
    Stages,
    Task,
    acquire,
    attend,
    pass_turn,
    sit_out,
)
from torch_ferrum.triton.attention.prefetch import prefetch_claims
from torch_ferrum.triton.attention.rows import Output, finish, kv_head_of, rows_of, store_partial, store_values
from torch_ferrum.triton.attention.schedule import ITEM_COUNT, NAN_ROW, WORKER_COUNT, Item, load_item
from torch_ferrum.triton.attention.softmax import Band, Scoring, State, poisoned_unless
from torch_ferrum.triton.attention.tiles import Source
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.runtime.launcher import Kernel, in_aligned_rows

_REGISTERS_OF_THREE_WARPGROUPS = gl.constexpr(504)


def takes(work: Work, k: Spec, v: Spec) -> bool:
    """Whether `gather` can copy them: in runs of 16 tokens, and 16 bytes at a time."""
    aligned = in_aligned_rows(work.q) and (work.int8_cache or (in_aligned_rows(k) and in_aligned_rows(v)))
    return work.suits_hopper and aligned and work.has_whole_runs and work.dv % 8 == 0


def plan(
    work: Work, claims: int, pointers: tuple[Spec | None, ...], k: Spec, v: Spec, prefetch: int, **values: Any
) -> Launch:
    """The launch takes the tensors of the portable kernel in `ragged.py`, whose other arguments are `values`.

    Its last tensor is the schedule of the decodes that run beside it. It asks for `prefetch` keys of their first items.
    """
    pages = [None if work.int8_cache else gather.in_runs(cache) for cache in (k, v)]
    stages = pipeline_stages(work, values["TILE"])
    decodes = min(DECODERS_PER_SM * work.card.sm_count, work.sequences * work.kv_heads) if prefetch else 0
    values |= {"Q_STAGES": stages.q, "K_STAGES": stages.k, "V_STAGES": stages.v}
    values |= {"decodes": decodes, "ahead": prefetch, "sequences": work.sequences, "capacity": work.keys}
    kernel = Kernel(_ragged_attention, min(claims, work.card.sm_count), *pointers, *pages, **values)

    def run(*tensors: Tensor | None) -> None:
        *_, keys, values, _, _, _ = tensors
        kernel(*tensors, *((None, None) if work.int8_cache else (keys, values)))

    return run


class _Queries(NamedTuple):
    q: Pointer
    strides: Extents


@gluon.constexpr_function
def _store_layout(columns: int) -> gl.DistributedLinearLayout:
    """The accumulator's after one exchange between lanes, so that four lanes write a whole sector of memory."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        registers, [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, columns]
    )


@gluon.jit
def _working_programs(queue: Queue, TILE: Const) -> Block:
    return gl.minimum(gl.load(queue.schedule + WORKER_COUNT) * TILE.head_tiles, gl.num_programs(0))


@gluon.jit
def _claim_count(queue: Queue, TILE: Const) -> Block:
    """0 in a program that leaves its SM to the next kernel."""
    claims = gl.load(queue.schedule + ITEM_COUNT) * TILE.head_tiles
    return gl.where(gl.program_id(0) < _working_programs(queue, TILE), claims, 0)


@gluon.jit
def _put_queries(
    stages: Stages, lap: Block, queries: _Queries, item: Item, head_tile: Block, PRODUCER: Const, TILE: Const
) -> None:
    """A producer's share of each 64 rows. Dead rows may hold anything, as no other row depends on them."""
    HEIGHT: Const = ROWS // 4 * gl.num_warps()
    for part in range(TILE.rows // ROWS):
        stage, first = acquire(stages, lap * (TILE.rows // ROWS) + part), part * ROWS + PRODUCER * HEIGHT
        if first < item.tokens * TILE.packed_heads:
            rows = rows_of(first + gather.row_indices(HEIGHT), head_tile, item.tokens, TILE)
            token = (item.token + rows.step).to(gl.int64)
            starts = queries.q + token * queries.strides[0] + rows.head * queries.strides[1]
            gather.copy_rows(stages, stage, PRODUCER, starts, rows.live, TILE.d)
        gather.arrive_after_copies(stages, stage)


@gluon.jit
def _produce(
    queue: Queue,
    pipeline: Pipeline,
    queries: _Queries,
    cache: Cache,
    descriptor: Pointer,
    TILE: Const,
    PRODUCER: Const,
) -> None:
    """One warp could not start the TMA's copies fast enough, so two serve the keys and two the values."""
    k, v, k_strides, v_strides, table, table_stride, blocks = cache
    claim, lap, count = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    claims = _claim_count(queue, TILE)
    item = load_item(queue.schedule, claim // TILE.head_tiles)
    while claim < claims:
        head = kv_head_of(claim % TILE.head_tiles, TILE)  # `source_of` could not return a table that is None
        source = Source(k, v, k_strides, v_strides, head, item.sequence, table, table_stride, blocks)
        span = gather.Span(
            item.start // TILE.alignment * TILE.alignment, item.start, item.end, queue.schedule + NAN_ROW
        )
        _put_queries(pipeline.q, lap, queries, item, claim % TILE.head_tiles, PRODUCER, TILE)
        if descriptor is None:
            count = gather.stream_codes(pipeline, count, source, span, TILE)
        elif PRODUCER < 2:
            count = gather.stream_runs(
                pipeline.k, count, source, k, k_strides, descriptor, span, PRODUCER, 2, TILE.d, TILE
            )
        else:
            count = gather.stream_runs(
                pipeline.v, count, source, v, v_strides, descriptor, span, PRODUCER - 2, 2, TILE.dv, TILE
            )
        claim = read_claim(queue, lap) if PRODUCER else make_claim(queue, lap, _working_programs(queue, TILE), claims)
        lap += 1
        item = load_item(queue.schedule, gl.minimum(claim, claims - 1) // TILE.head_tiles)
    gather.await_copies()


@gluon.jit
def _store(
    output: Output, partial: Pointer, state: State, item: Item, head_tile: Block, TILE: Const, CONSUMER: Const
) -> None:
    LAYOUT: Const = state.acc.type.layout
    COLUMNS: Const = state.acc.shape[1]
    ROW: Const = CONSUMER * ROWS % TILE.rows
    COLUMN: Const = CONSUMER * ROWS // TILE.rows * COLUMNS
    rows = rows_of(ROW + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), head_tile, item.tokens, TILE)
    if item.splits > 1:
        d = COLUMN + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        store_partial(partial, state, item.slot, item.splits, rows, d, TILE)
    else:
        STORE: Const = _store_layout(COLUMNS)
        values = gl.convert_layout(finish(output, state, item.token, rows, TILE.heads), STORE)
        wide_rows = rows_of(ROW + gl.arange(0, ROWS, gl.SliceLayout(1, STORE)), head_tile, item.tokens, TILE)
        wide_d = COLUMN + gl.arange(0, COLUMNS, gl.SliceLayout(0, STORE))[None, :]
        store_values(output.out, values, item.token, wide_rows, wide_d, TILE.heads, TILE.dv)


@gluon.jit
def _consume(
    queue: Queue,
    pipeline: Pipeline,
    out: Pointer,
    lse: Pointer,
    partial: Pointer,
    sinks: Pointer,
    window: Count,
    lookahead: Count,
    scale: Real,
    softcap: Real,
    TILE: Const,
    CONSUMER: Const,
) -> None:
    PARTS: Const = TILE.rows // ROWS
    pass_turn(CONSUMER, CONSUMER == 1)
    claim, lap, count = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while claim < _claim_count(queue, TILE):
        item, q_count = load_item(queue.schedule, claim // TILE.head_tiles), lap * PARTS + CONSUMER % PARTS
        paired = (item.tokens * TILE.packed_heads > ROWS) | (PARTS == 1)
        first = item.start // TILE.alignment * TILE.alignment
        task = Task(item.position, first, Band(window, lookahead, item.end), paired)
        if CONSUMER == 0 or paired:
            state, count = attend(pipeline, q_count, count, task, Scoring(scale, softcap), TILE, CONSUMER)
            # Loaded anew, the item takes no registers meanwhile.
            item = load_item(queue.schedule, claim // TILE.head_tiles)
            state = poisoned_unless(item.sound, state)
            _store(Output(out, lse, sinks), partial, state, item, claim % TILE.head_tiles, TILE, CONSUMER)
        else:
            count = sit_out(pipeline, q_count, count, task, TILE)
        claim, lap = read_claim(queue, lap), lap + 1


@gluon.jit
def _ragged_attention(
    out: Pointer,
    lse: Pointer,
    partial: Pointer,
    schedule: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    block_table: Pointer,
    sinks: Pointer,
    decode_schedule: Pointer,
    k_pages: Pointer,
    v_pages: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    table_stride: Count,
    blocks: Count,
    sequences: Count,
    capacity: Count,
    decodes: Count,
    ahead: Count,
    window: Count,
    lookahead: Count,
    scale: Real,
    softcap: Real,
    Q_STAGES: Const,
    K_STAGES: Const,
    V_STAGES: Const,
    TILE: Const,
    PDL: Const,
) -> None:
    """`k_pages` and `v_pages` are `k` and `v` again, for the TMA. An int8 cache has none."""
    DTYPE: Const = q.dtype.element_ty
    PARTS: Const = TILE.rows // ROWS
    PRODUCERS: Const = 1 if k_pages is None else 4
    RUNS: Const = 1 if k_pages is None else TILE.keys // gather.RUN
    # A buffer's width is a power of two.
    K_PARTS: Const = TILE.block_d // min(TILE.block_d & -TILE.block_d, 256)
    pipeline = Pipeline(
        gather.allocate(DTYPE, Q_STAGES * PARTS, ROWS, K_PARTS, TILE.block_d, PRODUCERS, CONSUMERS // PARTS),
        gather.allocate(DTYPE, K_STAGES, TILE.keys, K_PARTS, TILE.block_d, RUNS, CONSUMERS),
        gather.allocate(DTYPE, V_STAGES, TILE.keys, CONSUMERS // PARTS, TILE.block_dv, RUNS, CONSUMERS),
    )
    queue = allocate_queue(schedule, PRODUCERS - 1 + CONSUMERS)
    queries, cache = _Queries(q, q_strides), Cache(k, v, k_strides, v_strides, block_table, table_stride, blocks)
    fence_async_shared()
    if PDL and block_table is not None and k_pages is not None:
        prefetch_claims(decode_schedule, cache, decodes, ahead, sequences, capacity, TILE)
    await_earlier_kernels(PDL)
    let_next_kernel_start(PDL)
    REGISTERS: Const = 224 if k_pages is not None else 176 if TILE.block_dv <= 128 else 200
    REST: Const = _REGISTERS_OF_THREE_WARPGROUPS - CONSUMERS * REGISTERS
    if k_pages is None:
        gl.warp_specialize(
            [
                (_consume, (queue, pipeline, out, lse, partial, sinks, window, lookahead, scale, softcap, TILE, 0)),
                (_consume, (queue, pipeline, out, lse, partial, sinks, window, lookahead, scale, softcap, TILE, 1)),
                (_produce, (queue, pipeline, queries, cache, None, TILE, 0)),
            ],
            [4, 4],
            [REGISTERS, REST],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (queue, pipeline, out, lse, partial, sinks, window, lookahead, scale, softcap, TILE, 0)),
                (_consume, (queue, pipeline, out, lse, partial, sinks, window, lookahead, scale, softcap, TILE, 1)),
                (_produce, (queue, pipeline, queries, cache, k_pages, TILE, 0)),
                (_produce, (queue, pipeline, queries, cache, k_pages, TILE, 1)),
                (_produce, (queue, pipeline, queries, cache, v_pages, TILE, 2)),
                (_produce, (queue, pipeline, queries, cache, v_pages, TILE, 3)),
            ],
            [4, 1, 1, 1, 1],
            [REGISTERS, REST, REST, REST, REST],
        )
