"""Paged attention for one token at a time: `paged_attention` while decoding, and all of `decode_attention`."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.triton.attention import passes
from torch_ferrum.triton.attention.rows import (
    Output,
    kv_head_of,
    load_queries,
    rows_of,
    store_partial,
    store_result,
    store_values,
)
from torch_ferrum.triton.attention.schedule import ITEM_COUNT, load_item
from torch_ferrum.triton.attention.softmax import (
    Band,
    Scoring,
    empty_state,
    modified,
    poisoned_unless,
    visible_keys,
    with_key,
)
from torch_ferrum.triton.attention.split_kv import even_share
from torch_ferrum.triton.attention.tiles import Source, locate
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
    prefetch_lines,
    prefetch_vector,
)
from torch_ferrum.triton.common.sequences import find_token, length_of
from torch_ferrum.triton.kv_cache import as_cached, cache_entry, store_heads
from torch_ferrum.triton.rope import grown, load_pairs, load_turn, normed_values, rotated


class _Rope(NamedTuple):
    cos_sin: Pointer
    positions: Count


@triton.jit
def _span(length: Block, window: Count, split: Block, splits: Count, SEEDS: Const) -> tuple[Block, Block]:
    """This split's cached keys. Splits meet at multiples of 16, so that a warp's keys never straddle two blocks."""
    oldest, _ = visible_keys(Band(window, 0, length), length - 1, length - 1)
    start, end = even_share(oldest // 16 * 16, length - SEEDS, split, splits, 16)
    return tl.maximum(start, oldest), end


@triton.jit
def _prefetch_keys(source: Source, lane: Block, start: Block, end: Block, TILE: Const) -> None:
    D: Const = TILE.d
    for first in range(start, end, lane.shape[0]):
        wanted = first + lane < end
        block, offset, exists = locate(source, first + lane, wanted, TILE.page, True)
        for d in tl.static_range(0, D, 1024 // source.k.dtype.element_ty.primitive_bitwidth):
            prefetch_lines(cache_entry(source.k, source.k_strides, block, offset, source.head, d), wanted & exists)
            if d < TILE.dv:
                prefetch_lines(cache_entry(source.v, source.v_strides, block, offset, source.head, d), wanted & exists)


@triton.jit
def _newest(source: Source, length: Block, rope: _Rope, d: Block, TILE: Const, R: Const, INTERLEAVED: Const) -> Extents:
    """The turn of a sequence's last token, and where `locate` finds it."""
    position = tl.maximum(length - 1, 0)
    turn = load_turn(rope.cos_sin, position, rope.positions, d, R, INTERLEAVED)
    return turn, locate(source, position, length > 0, TILE.page)


@triton.jit
def _append(source: Source, page: Block, offset: Block, k: Block, v: Block, wanted: Block, d: Block, D: Const) -> None:
    k_cache, v_cache, k_strides, v_strides, head, _, _, _, _ = source
    store_heads(cache_entry(k_cache, k_strides, page, offset, head, 0), k_strides[3], k, wanted, d, D)
    store_heads(cache_entry(v_cache, v_strides, page, offset, head, 0), v_strides[3], v, wanted, d, D)


def _one_token(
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
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    table_stride: Count,
    sequences: Count,
    tokens: Count,
    capacity: Count,
    blocks: Count,
    positions: Count,
    splits: Count,
    ahead: Count,
    window: Count,
    scale: Real,
    softcap: Real,
    eps: Real,
    q_growth: Real,
    q_growth_step: Count,
    INDICES: Const,
    FIRST_STEP: Const,
    ATTEND: Const,
    PAGES: Const,
    JOINS: Const,
    R: Const,
    INTERLEAVED: Const,
    KV_PARTS: Const,
    V_NORM: Const,
    THREADS: Const,
    TILE: Const,
    PDL: Const,
) -> None:
    """With `cos_sin`, a new key and value may follow the queries. They seed one split's softmax, and then are cached.
    In an invariant tile they are cached first, and take their place in its last block of keys. Without ATTEND,
    `out` then gets the rotated queries, for another kernel to attend with.

    A program is a head tile, within an item of the schedule or, without one, within a split of a token. With JOINS,
    the kernel before serves the rest of the batch, and this one runs beside it.
    """
    ROTATES: Const = cos_sin is not None
    APPENDS: Const = ROTATES and KV_PARTS > 0
    SEEDS: Const = APPENDS and not TILE.invariant
    GUESSES: Const = PDL and schedule is None
    D: Const = TILE.d
    row, d, dv, lane = INDICES(TILE, THREADS)
    head_tile, index = tl.program_id(0) % TILE.head_tiles, tl.program_id(0) // TILE.head_tiles
    if schedule is None:
        let_next_kernel_start(PDL)
        splits = 1 if partial is None else splits
        token, split, slot = index // splits, index % splits, index
    else:
        if JOINS:
            join_last_kernel(PDL)
        else:
            await_earlier_kernels(PDL)
            let_next_kernel_start(PDL)
        count, item = tl.load(schedule + ITEM_COUNT), load_item(schedule, index)
        if (index >= count) | (item.tokens == 0):
            return
        token, splits, slot = item.token, item.splits, item.slot
    rows, kv_head = rows_of(row, head_tile, 1, TILE), kv_head_of(head_tile, TILE)
    q += token.to(tl.int64) * q_strides[0]
    heads, live = q + rows.head[:, None] * q_strides[1], rows.live[:, None]
    if GUESSES:
        # The length and the table rarely change in the kernel just before. Read now, they are only a guess.
        likely = length_of(seq_lens, token, token < sequences, capacity, True)[0]
        early, late = _span(likely, window, split, splits, SEEDS)
        guess = Source(k_cache, v_cache, k_strides, v_strides, kv_head, token, block_table, table_stride, blocks)
        if PAGES is not None:
            guessed = PAGES(guess, early, late, TILE, True)
        _prefetch_keys(guess, lane, early, tl.minimum(late, early + ahead), TILE)
        prefetch_vector(q_norm, D, lane)
        prefetch_vector(k_norm, D, lane)
        if ROTATES:
            prefetch_vector(cos_sin + tl.maximum(tl.minimum(likely, positions) - 1, 0).to(tl.int64) * R, R, lane)
        else:
            prefetch_vector(cu_seqlens + tl.minimum(token, sequences), 1, lane)
            prefetch_lines(heads + d, live & (d < D) & (d % 32 == 0))
        await_earlier_kernels(PDL)

    # Each trip to memory is a good part of the kernel's time, so all loads go by the guess and start together.
    loaded, rope = None, _Rope(cos_sin, positions)
    if ROTATES:
        queries = load_pairs(heads, live, d, q_norm, D, R, INTERLEAVED)
        if APPENDS:
            own = q + (TILE.heads + kv_head) * q_strides[1]
            key = load_pairs(own, d < D, d, k_norm, D, R, INTERLEAVED)
            v = tl.load(own + (KV_PARTS - 1) * TILE.kv_heads * q_strides[1] + d, d < D, 0.0)
        if GUESSES:
            newest = _newest(guess, likely, rope, d, TILE, R, INTERLEAVED)
    else:
        block = load_queries(q + rows.head * q_strides[1], rows.live, d, TILE)
    if GUESSES and PAGES is not None:
        moved = PAGES(guess, early, late, TILE, False).block != guessed.block
        loaded = FIRST_STEP(guess, guessed, early, late, TILE)
    if schedule is None:
        sequence, length, sound = find_token(cu_seqlens, seq_lens, lane, token, sequences, tokens, capacity)
        start, end = _span(length, window, split, splits, SEEDS)
        seeds = (split == 0) & (length > 0)
    else:
        sequence, length, sound = item.sequence, item.position + 1, item.sound
        start, end = item.start, tl.minimum(item.end, length - SEEDS)
        seeds = (item.end == length) & (start < length)
    source = Source(k_cache, v_cache, k_strides, v_strides, kv_head, sequence, block_table, table_stride, blocks)
    is_wrong = (sequence != token) | (length != likely) if GUESSES else None
    if GUESSES and PAGES is not None:
        is_wrong |= tl.max(tl.max(tl.max(moved.to(tl.int32), 2), 1), 0) > 0
    if not GUESSES or is_wrong:
        if ROTATES:
            newest = _newest(source, length, rope, d, TILE, R, INTERLEAVED)
        if PAGES is not None:
            loaded = FIRST_STEP(source, PAGES(source, start, end, TILE, False), start, end, TILE)

    state, scoring = empty_state(row, dv), Scoring(scale, softcap)
    if ROTATES:
        turn, place_of_newest = newest
        _, _, is_in_table = turn
        page, offset, exists = place_of_newest
        turned = rotated(queries, turn, d, eps, D, R, INTERLEAVED, TILE.invariant)
        turned = grown(turned, tl.maximum(length - 1, 0), q_growth, q_growth_step)
        block = ((turned * TILE.sign).to(q.dtype.element_ty),)
        sound &= (length == 0) | (exists & is_in_table)
    if APPENDS:
        k = rotated(key, turn, d, eps, D, R, INTERLEAVED, TILE.invariant).to(v.dtype)
        v = normed_values(v, eps, D, V_NORM, TILE.invariant)
    if SEEDS:
        score, factor = modified(tl.sum(block[0].to(tl.float32) * as_cached(k, k_cache).to(tl.float32), 1), scoring)
        value = tl.where(seeds, as_cached(v, v_cache).to(tl.float32), 0.0)
        state = with_key(state, tl.where(seeds, score, -INF), factor, value)
    elif APPENDS:
        _append(source, page, offset, k, v, seeds & sound, d, D)
        tl.debug_barrier()
    if ATTEND is None:
        store_values(out, block[0], token, rows, d, TILE.heads, D)
    else:
        state = ATTEND(block, poisoned_unless(sound, state), source, start, end, loaded, scoring, TILE)
        if partial is not None and (schedule is None or splits > 1):
            store_partial(partial, state, slot, splits, rows, dv, TILE)
        else:
            store_result(Output(out, lse, sinks), state, token, rows, dv, TILE.heads, TILE.dv)
    if SEEDS:
        _append(source, page, offset, k, v, seeds & sound, d, D)


IN_TILES, IN_WARPS = passes.compiled_both_ways(_one_token)
