"""Paged attention for one token at a time on Hopper, in persistent programs that claim items from the `schedule`.

Four warps copy keys and values with the TMA, and run on into the next item while four more multiply as in `warps.py`.
Unlike that file's loads into registers, the copies keep memory busy while one item ends and the next begins.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.attention import gather, ragged_hopper, warps
from torch_ferrum.triton.attention.choices import DECODERS_PER_SM, Config, Work
from torch_ferrum.triton.attention.claims import Cache, Queue, allocate_queue, make_claim, read_claim, source_of
from torch_ferrum.triton.attention.new_token import Rope, attend_token, load_token, newest_of, share_of
from torch_ferrum.triton.attention.pipeline import Stages, await_full, matrix, release
from torch_ferrum.triton.attention.prefetch import prefetch_claims
from torch_ferrum.triton.attention.rows import Output, Rows, partial_rows, rows_of, store_result
from torch_ferrum.triton.attention.schedule import ITEM_COUNT, NAN_ROW, Item, arrivals_of, load_item
from torch_ferrum.triton.attention.softmax import Scoring, State, empty_state, merged, modified, softmax_step
from torch_ferrum.triton.attention.tiles import Source
from torch_ferrum.triton.attention.warps import HEADS, KEYS, across_teams, own_columns
from torch_ferrum.triton.common.language import (
    INF,
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    join_last_kernel,
    let_next_kernel_start,
    start_loads,
)
from torch_ferrum.triton.common.warps import along, product_layout
from torch_ferrum.triton.runtime.internals import sync_warps
from torch_ferrum.triton.runtime.launcher import Kernel

_WIDEST_HEAD = 128
_REGISTERS, _PRODUCER_REGISTERS = 128, gl.constexpr(56)
"""Of a thread: on average, and in a producer."""
_SPLITS_AT_ONCE = gl.constexpr(8)
_CACHES = slice(5, 7)
"""Among the kernel's tensors."""


def takes(work: Work, k: Spec, v: Spec) -> bool:
    return ragged_hopper.takes(work, k, v) and not work.int8_cache and work.d == work.dv <= _WIDEST_HEAD


def plan(work: Work, config: Config, claims: int, pointers: tuple[Any, ...], **values: Any) -> Launch:
    """The launch takes the tensors of the kernel in `one_token.py`, whose other arguments are `values`."""
    kernel = Kernel(
        _one_token_hopper,
        min(claims, DECODERS_PER_SM * work.card.sm_count),
        *pointers,
        *map(gather.in_runs, pointers[_CACHES]),
        **values,
        STAGES=config.stages * _WIDEST_HEAD // values["TILE"].block_d,  # as many bytes under way for any head
        max_registers=_REGISTERS,
    )

    def run(*tensors: Tensor | None) -> None:
        kernel(*tensors, *tensors[_CACHES])

    return run


@gluon.jit
def _span(schedule: Pointer, item: Item, ROPE: Const) -> gather.Span:
    end = gl.maximum(share_of(item, ROPE.kv_parts > 0).end, item.start)
    return gather.Span(item.start // KEYS * KEYS, item.start, end, schedule + NAN_ROW)


@gluon.jit
def _next_claim(queue: Queue, lap: Block, claims: Block, CLAIMS: Const, JOINS: Const) -> Block:
    """A program's first claim is its number, unless it JOINS another kernel, and so may start late."""
    if not CLAIMS:
        return read_claim(queue, lap)
    elif JOINS:
        return make_claim(queue, lap, 0, claims + gl.num_programs(0))
    else:
        return make_claim(queue, lap, gl.num_programs(0), claims)


@gluon.jit
def _produce(
    queue: Queue,
    stages: Stages,
    cache: Cache,
    descriptor: Pointer,
    PRODUCER: Const,
    JOINS: Const,
    ROPE: Const,
    TILE: Const,
) -> None:
    """The first two serve the keys, and the others the values."""
    claim, lap, count = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    claims = gl.load(queue.schedule + ITEM_COUNT) * TILE.head_tiles
    if JOINS:
        claim, lap = _next_claim(queue, lap, claims, PRODUCER == 0, JOINS), lap + 1
    item = load_item(queue.schedule, (gl.minimum(claim, claims - 1) if JOINS else claim) // TILE.head_tiles)
    rows, strides = cache.k if PRODUCER < 2 else cache.v, cache.k_strides if PRODUCER < 2 else cache.v_strides
    while claim < claims:
        source, span = source_of(cache, item, claim, TILE), _span(queue.schedule, item, ROPE)
        count = gather.stream_runs(
            stages, count, source, rows, strides, descriptor, span, PRODUCER % 2, 2, TILE.d, TILE, True
        )
        claim, lap = _next_claim(queue, lap, claims, PRODUCER == 0, JOINS), lap + 1
        item = load_item(queue.schedule, gl.minimum(claim, claims - 1) // TILE.head_tiles)
    gather.await_copies()


@gluon.constexpr_function
def _operand_layout(count: int, size: int, transposed: bool) -> gl.DistributedLinearLayout:
    """Of `[keys, size]`, in which each of `count` warps holds 16 keys as the instruction's left operand."""
    registers, lanes = [[0, 1], [8, 0], [0, 8]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    if transposed:
        registers, lanes = [each[::-1] for each in registers], [each[::-1] for each in lanes]
    registers += [[0, 1 << bit] for bit in range(4, size.bit_length() - 1)]
    across = [[16 << bit, 0] for bit in range(count.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [16 * count, size])


@gluon.jit
def _take(stages: Stages, count: Block, TRANSPOSED: Const, TILE: Const) -> Block:
    """Empties a stage into registers."""
    WARPS: Const = gl.num_warps()
    await_full(stages, count)
    block = matrix(stages, count, 0, TILE.keys).load(_operand_layout(WARPS, TILE.block_d, TRANSPOSED))
    release(stages, count)
    block = block.reshape(WARPS, KEYS, TILE.block_d)
    if TRANSPOSED:
        block = block.permute(0, 2, 1)
    return gl.convert_layout(block, gl.DotOperandLayout(0, product_layout(WARPS), 2), assert_trivial=True)


@gluon.jit
def _attend(
    q: Extents, state: State, source: Source, start: Block, end: Block, loaded: Extents, scoring: Scoring, TILE: Const
) -> State:
    """As `warps.attend`. `loaded` is the stages of keys and of values, and the count of the first block in them."""
    WARPS: Const = gl.num_warps()
    PRODUCT: Const = product_layout(WARPS)
    query = own_columns(q[0], 1, gl.DotOperandLayout(1, PRODUCT, 2))
    keys, values, count = loaded
    sums = gl.zeros((WARPS, gl.constexpr(TILE.block_d), HEADS), gl.float32, PRODUCT)
    row_max = gl.full((WARPS, HEADS), -INF, gl.float32, gl.SliceLayout(1, PRODUCT))
    row_sum, origin = gl.zeros_like(row_max), start // KEYS * KEYS
    for first in range(origin, gl.maximum(end, origin + 1), TILE.keys):
        position = first + along(WARPS, 0, PRODUCT) * KEYS + along(KEYS, 1, PRODUCT)
        scores = mma_v2(_take(keys, count, False, TILE), query, gl.zeros((WARPS, KEYS, HEADS), gl.float32, PRODUCT))
        turned = _take(values, count, True, TILE)
        scores, factor = modified(scores, scoring)
        scores = gl.where((position >= start) & (position < end), scores, -INF)
        weights, decay, row_max, row_sum = softmax_step(scores, factor, row_max, row_sum)
        weights = gl.convert_layout(weights.to(query.dtype), gl.DotOperandLayout(1, PRODUCT, 2))
        sums = mma_v2(turned, weights, sums * decay[:, None, :])
        count += 1
    return across_teams(state, sums.permute(0, 2, 1), row_max, row_sum)


@gluon.jit
def _merged_splits(partial: Pointer, item: Item, rows: Rows, d: Block, TILE: Const) -> State:
    """Reads past L1, as other programs have just written them."""
    state = empty_state(rows.step, d)
    for first in range(0, item.splits, _SPLITS_AT_ONCE):
        parts: Extents = ()
        for step in gl.static_range(_SPLITS_AT_ONCE):
            starts = partial_rows(partial, item.slot - item.split + first + step, rows.head, TILE.heads, TILE.dv)
            wanted = rows.live & (first + step < item.splits)
            acc = gl.load(starts[:, None] + d, wanted[:, None] & (d < TILE.dv), 0.0, cache_modifier=".cg")
            row_max = gl.load(starts + TILE.dv, wanted, -INF, cache_modifier=".cg")
            parts += ((acc, row_max, gl.load(starts + TILE.dv + 1, wanted, 0.0, cache_modifier=".cg")),)
        start_loads(item.splits)
        for step in gl.static_range(_SPLITS_AT_ONCE):
            state = merged(state, State(*parts[step]))
    return state


@gluon.jit
def _merge_if_last(
    schedule: Pointer, output: Output, partial: Pointer, item: Item, head_tile: Block, rows: Rows, d: Block, TILE: Const
) -> None:
    """The last split to end merges them all. The longest sequences come first, so that is seldom the kernel's end."""
    arrivals = arrivals_of(schedule, item, head_tile, TILE.head_tiles)
    sync_warps()
    if gl.atomic_add(arrivals, 1, sem="acq_rel") == item.splits - 1:
        gl.store(arrivals, 0)
        store_result(output, _merged_splits(partial, item, rows, d, TILE), item.token, rows, d, TILE.heads, TILE.dv)


@gluon.jit
def _consume(
    queue: Queue,
    keys: Stages,
    values: Stages,
    cache: Cache,
    output: Output,
    partial: Pointer,
    q: Pointer,
    q_strides: Extents,
    rope: Rope,
    scoring: Scoring,
    JOINS: Const,
    ROPE: Const,
    TILE: Const,
) -> None:
    row, d, dv, _ = warps.indices(TILE, 32 * gl.num_warps())
    claim, lap, count = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    claims = gl.load(queue.schedule + ITEM_COUNT) * TILE.head_tiles
    if JOINS:
        claim, lap = read_claim(queue, lap), lap + 1
    while claim < claims:
        item, head_tile = load_item(queue.schedule, claim // TILE.head_tiles), claim % TILE.head_tiles
        source, share = source_of(cache, item, claim, TILE), share_of(item, ROPE.kv_parts > 0)
        rows, own = rows_of(row, head_tile, 1, TILE), q + item.token.to(gl.int64) * q_strides[0]
        heads = load_token(own, q_strides[1], rope, rows, source.head, d, ROPE, TILE)
        newest = None if rope.cos_sin is None else newest_of(source, share.length, rope, d, ROPE, TILE)
        first = keys, values, count
        attend_token(
            output, partial, heads, newest, rope, source, share, first, rows, d, dv, scoring, _attend, False, ROPE, TILE
        )
        if item.splits > 1:
            _merge_if_last(queue.schedule, output, partial, item, head_tile, rows, dv, TILE)
        span = _span(queue.schedule, item, ROPE)
        count += gl.maximum(gl.cdiv(span.end - span.origin, TILE.keys), 1)
        claim, lap = read_claim(queue, lap), lap + 1


@gluon.jit
def _one_token_hopper(
    out: Pointer,
    lse: Pointer,
    partial: Pointer,
    schedule: Pointer,
    q: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    block_table: Pointer,
    cu_seqlens: Pointer,
    seq_lens: Pointer,
    cos_sin: Pointer,
    q_norm: Pointer,
    k_norm: Pointer,
    sinks: Pointer,
    k_pages: Pointer,
    v_pages: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    table_stride: Count,
    sequences: Count,
    capacity: Count,
    blocks: Count,
    positions: Count,
    ahead: Count,
    scale: Real,
    softcap: Real,
    eps: Real,
    q_growth: Real,
    q_growth_step: Count,
    JOINS: Const,
    STAGES: Const,
    ROPE: Const,
    TILE: Const,
    PDL: Const,
) -> None:
    """`k_pages` and `v_pages` are the caches again, for the TMA. With JOINS, it runs beside the kernel before."""
    DTYPE: Const = q.dtype.element_ty
    keys = gather.allocate(DTYPE, STAGES, TILE.keys, 1, TILE.block_d, TILE.keys // gather.RUN, 1)
    values = gather.allocate(DTYPE, STAGES, TILE.keys, 1, TILE.block_d, TILE.keys // gather.RUN, 1)
    queue = allocate_queue(schedule, 4)
    fence_async_shared()
    cache = Cache(k_cache, v_cache, k_strides, v_strides, block_table, table_stride, blocks)
    if JOINS:
        join_last_kernel(PDL)
    elif PDL:
        prefetch_claims(schedule, cache, gl.num_programs(0), ahead, sequences, capacity, TILE)
        await_earlier_kernels(PDL)
        let_next_kernel_start(PDL)
    output, scoring = Output(out, lse, sinks), Scoring(scale, softcap)
    rope = Rope(cos_sin, positions, q_norm, k_norm, eps, q_growth, q_growth_step)
    gl.warp_specialize(
        [
            (_consume, (queue, keys, values, cache, output, partial, q, q_strides, rope, scoring, JOINS, ROPE, TILE)),
            (_produce, (queue, keys, cache, k_pages, 0, JOINS, ROPE, TILE)),
            (_produce, (queue, keys, cache, k_pages, 1, JOINS, ROPE, TILE)),
            (_produce, (queue, values, cache, v_pages, 2, JOINS, ROPE, TILE)),
            (_produce, (queue, values, cache, v_pages, 3, JOINS, ROPE, TILE)),
        ],
        [1, 1, 1, 1],
        [_PRODUCER_REGISTERS, _PRODUCER_REGISTERS, _PRODUCER_REGISTERS, _PRODUCER_REGISTERS],
    )
