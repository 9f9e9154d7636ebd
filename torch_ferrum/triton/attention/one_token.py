"""Paged attention for one token at a time: `paged_attention` while decoding, and all of `decode_attention`."""

import triton
import triton.language as tl

from torch_ferrum.triton.attention import passes
from torch_ferrum.triton.attention.new_token import (
    Rope,
    Share,
    attend_token,
    load_token,
    newest_of,
    share_of,
)
from torch_ferrum.triton.attention.rows import (
    Output,
    kv_head_of,
    rows_of,
)
from torch_ferrum.triton.attention.schedule import ITEM_COUNT, load_item
from torch_ferrum.triton.attention.softmax import (
    Band,
    Scoring,
    visible_keys,
)
from torch_ferrum.triton.attention.split_kv import even_share
from torch_ferrum.triton.attention.tiles import Source, locate
from torch_ferrum.triton.common.language import (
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
from torch_ferrum.triton.kv_cache import cache_entry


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
    THREADS: Const,
    ROPE: Const,
    TILE: Const,
    PDL: Const,
) -> None:
    """A program is a head tile, within an item of the schedule or, without one, within a split of a token. With JOINS,
    the kernel before serves the rest of the batch, and this one runs beside it.
    """
    ROTATES: Const = cos_sin is not None
    SEEDS: Const = ROPE.kv_parts > 0 and not TILE.invariant
    EVENLY: Const = schedule is None
    GUESSES: Const = PDL and EVENLY
    D: Const = TILE.d
    R: Const = ROPE.rotary_dim
    row, d, dv, lane = INDICES(TILE, THREADS)
    head_tile, index = tl.program_id(0) % TILE.head_tiles, tl.program_id(0) // TILE.head_tiles
    if EVENLY:
        let_next_kernel_start(PDL)
        splits = 1 if partial is None else splits
        token, split = index // splits, index % splits
    else:
        if JOINS:
            join_last_kernel(PDL)
        else:
            await_earlier_kernels(PDL)
            let_next_kernel_start(PDL)
        count, item = tl.load(schedule + ITEM_COUNT), load_item(schedule, index)
        if (index >= count) | (item.tokens == 0):
            return
        token = item.token
    rows, kv_head = rows_of(row, head_tile, 1, TILE), kv_head_of(head_tile, TILE)
    q += token.to(tl.int64) * q_strides[0]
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
            prefetch_lines(q + rows.head[:, None] * q_strides[1] + d, rows.live[:, None] & (d < D) & (d % 32 == 0))
        await_earlier_kernels(PDL)

    # Each trip to memory is a good part of the kernel's time, so all loads go by the guess and start together.
    loaded, newest, rope = None, None, Rope(cos_sin, positions, q_norm, k_norm, eps, q_growth, q_growth_step)
    heads = load_token(q, q_strides[1], rope, rows, kv_head, d, ROPE, TILE)
    if ROTATES and GUESSES:
        newest = newest_of(guess, likely, rope, d, ROPE, TILE)
    if GUESSES and PAGES is not None:
        moved = PAGES(guess, early, late, TILE, False).block != guessed.block
        loaded = FIRST_STEP(guess, guessed, early, late, TILE)
    if EVENLY:
        sequence, length, sound = find_token(cu_seqlens, seq_lens, lane, token, sequences, tokens, capacity)
        start, end = _span(length, window, split, splits, SEEDS)
        share = Share(token, length, start, end, (split == 0) & (length > 0), sound, splits, index)
    else:
        sequence, share = item.sequence, share_of(item, SEEDS)
    source = Source(k_cache, v_cache, k_strides, v_strides, kv_head, sequence, block_table, table_stride, blocks)
    is_wrong = (sequence != token) | (length != likely) if GUESSES else None
    if GUESSES and PAGES is not None:
        is_wrong |= tl.max(tl.max(tl.max(moved.to(tl.int32), 2), 1), 0) > 0
    if not GUESSES or is_wrong:
        if ROTATES:
            newest = newest_of(source, share.length, rope, d, ROPE, TILE)
        if PAGES is not None:
            loaded = FIRST_STEP(
                source, PAGES(source, share.start, share.end, TILE, False), share.start, share.end, TILE
            )

    output, scoring = Output(out, lse, sinks), Scoring(scale, softcap)
    attend_token(
        output, partial, heads, newest, rope, source, share, loaded, rows, d, dv, scoring, ATTEND, EVENLY, ROPE, TILE
    )


IN_TILES, IN_WARPS = passes.compiled_both_ways(_one_token)
