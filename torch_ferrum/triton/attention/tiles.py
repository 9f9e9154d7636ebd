"""A tile of queries' pass over keys, in plain Triton: for any card, dtype and layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.triton.attention.softmax import (
    Band,
    Scoring,
    State,
    hide,
    invariant_sum,
    load_bias,
    modified,
    poisoned_unless,
    softmax_step,
    visible_keys,
)
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer, opaque
from torch_ferrum.triton.common.sequences import place
from torch_ferrum.triton.kv_cache import cache_entry, load_heads


class Source(NamedTuple):
    """One sequence's keys and values for one KV head, in tensors with a cache's four strides."""

    k: Pointer
    v: Pointer
    k_strides: Extents
    v_strides: Extents
    head: Block
    sequence: Block
    """Its row of the block table. Without a table, the one block that holds all of it."""
    table: Pointer | None
    table_stride: Count
    blocks: Count


class Sight(NamedTuple):
    """Each row's position, and which keys that lets it see."""

    query: Block
    band: Band


@triton.jit
def locate(source: Source, position: Block, wanted: Block, PAGE: Const, EARLY: Const = False) -> tuple[Block, ...]:
    """The block and offset of positions, and whether the block exists."""
    if source.table is None:
        return position.to(tl.int32) * 0 + source.sequence, position.to(tl.int64), wanted
    else:
        row = source.table + source.sequence.to(tl.int64) * source.table_stride
        return place(row, position, wanted, source.blocks, PAGE, EARLY)


@triton.jit
def indices(TILE: Const, THREADS: Const) -> tuple[Block, ...]:
    """Of the rows, the keys' columns, the values' columns and the threads."""
    d, dv = tl.arange(0, TILE.block_d)[None, :], tl.arange(0, TILE.block_dv)[None, :]
    return tl.arange(0, TILE.rows), d, dv, tl.arange(0, THREADS)


@triton.jit
def _has_its_blocks(source: Source, start: Block, end: Block, PAGE: Const) -> Block:
    faults, entries = tl.zeros((256,), tl.int32), tl.where(start < end, (end - 1) // PAGE + 1, 0)
    for first in range(start // PAGE, entries, 256):
        entry = first + tl.arange(0, 256)
        _, _, exists = locate(source, entry, entry < entries, 1)
        faults |= ((entry < entries) & ~exists).to(tl.int32)
    return tl.max(faults) == 0


@triton.jit
def _load_operand(rows: Pointer, step: Count, live: Block, d: Block, D: Const, DTYPE: Const, TILE: Const) -> Block:
    heads = load_heads(rows, step, live, d, D, DTYPE)
    if TILE.invariant and rows.dtype.element_ty == tl.int8:
        heads = opaque(heads, PURE=False)  # for narrow codes, Triton shuffles K in `mma.sync` but not in `wgmma`
    return heads


@triton.jit
def attend(
    q: Extents,
    state: State,
    source: Source,
    start: Block,
    end: Block,
    sight: Sight,
    scoring: Scoring,
    TILE: Const,
    mask: Pointer = None,
) -> State:
    """Adds the keys from `start` to `end` to the state. Without a sight, all rows see them. `mask` is each row's."""
    DTYPE: Const = q[0].dtype
    d, dv = tl.arange(0, TILE.block_d)[None, :], tl.arange(0, TILE.block_dv)[None, :]
    if source.table is not None:
        state = poisoned_unless(_has_its_blocks(source, start, end, TILE.page), state)
    values, row_max, row_sum = state
    clear_from, clear_to = start, end
    if sight is not None:
        clear_from, clear_to = visible_keys(sight.band, tl.max(sight.query), tl.min(sight.query))
    LEADS: Const = TILE.invariant and TILE.windowed
    origin = start // TILE.keys * TILE.keys if LEADS else start

    # From a computed start, Triton 3.7 and later would lose the pointers' alignment, and load one element at a time.
    for passed in range(0, end - origin, TILE.keys):
        first = origin + passed
        position = first + tl.arange(0, TILE.keys)
        block, offset, exists = locate(source, position[:, None], position[:, None] < end, TILE.page)
        live = position[:, None] < end
        if LEADS:
            live &= position[:, None] >= start
        if source.table is not None:
            live &= exists
        heads, step = cache_entry(source.k, source.k_strides, block, offset, source.head, 0), source.k_strides[3]
        keys = _load_operand(heads, step, live, d, TILE.d, DTYPE, TILE)
        scores = tl.dot(q[0], keys.T, input_precision=TILE.precision)
        if len(q) > 1:
            column = tl.arange(0, q[1].shape[1])[None, :]
            tail = _load_operand(heads + TILE.block_d * step, step, live, column, TILE.d - TILE.block_d, DTYPE, TILE)
            scores = tl.dot(q[1], tail.T, scores, input_precision=TILE.precision)
        bias = load_bias(mask + position[None, :], position[None, :] < end) if mask is not None else None
        scores, factor = modified(scores, scoring, bias)
        if (first < clear_from) | (first + TILE.keys > clear_to):
            if sight is None:
                scores = tl.where(position[None, :] < end, scores, -float("inf"))
                if LEADS:
                    scores = tl.where(position[None, :] >= start, scores, -float("inf"))
            else:
                scores = hide(scores, position, sight.query, sight.band, TILE.windowed)
        weights, decay, row_max, total = softmax_step(scores, factor, row_max, row_sum)
        row_sum = row_sum * decay + invariant_sum(weights) if TILE.invariant else total
        heads = cache_entry(source.v, source.v_strides, block, offset, source.head, 0)
        more = _load_operand(heads, source.v_strides[3], live, dv, TILE.dv, DTYPE, TILE)
        values = tl.dot(weights.to(DTYPE), more, values * decay[:, None], input_precision=TILE.precision)
    return State(values, row_max, row_sum)
