"""Paged attention for one token at a time: `paged_attention` while decoding, and all of `decode_attention`."""

import triton
import triton.language as tl

from torch_ferrum.triton.attention import passes
from torch_ferrum.triton.attention.online_softmax import assignment, empty_state, load_queries, share, store_rows
from torch_ferrum.triton.common.language import (
    INF,
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    prefetch_lines,
    prefetch_vector,
)
from torch_ferrum.triton.common.sequences import find_token, length_of, place
from torch_ferrum.triton.kv_cache import as_cached, cache_entry, store_heads
from torch_ferrum.triton.rope import load_pairs, load_turn, rotated


@triton.jit
def _span(length: Block, window: Count, split: Block, splits: Count, APPENDS: Const) -> tuple[Block, Block]:
    """This split's cached keys. Splits meet at multiples of 16, so that a warp's keys never straddle two blocks."""
    oldest = tl.maximum(length, window) - window
    start, end = share(oldest // 16 * 16, length - APPENDS, split, splits, 16)
    return tl.maximum(start, oldest), end


@triton.jit
def _source(caches: Extents, block_table: Pointer, sequence: Block, table_stride: Count, blocks: Count) -> Extents:
    return caches + (block_table + sequence.to(tl.int64) * table_stride, blocks)


@triton.jit
def _prefetch_keys(source: Extents, lane: Block, start: Block, end: Block, D: Const, BLOCK_SIZE: Const) -> None:
    k, v, k_strides, v_strides, head, table, blocks = source
    for first in range(start, end, lane.shape[0]):
        wanted = first + lane < end
        block, offset, exists = place(table, first + lane, wanted, blocks, BLOCK_SIZE, True)
        for d in tl.static_range(0, D, 1024 // k.dtype.element_ty.primitive_bitwidth):
            prefetch_lines(cache_entry(k, k_strides, block, offset, head, d), wanted & exists)
            prefetch_lines(cache_entry(v, v_strides, block, offset, head, d), wanted & exists)


@triton.jit
def _newest(
    source: Extents, length: Block, rope: Extents, d: Block, BLOCK_SIZE: Const, R: Const, INTERLEAVED: Const
) -> Extents:
    """The turn of a sequence's last token, and its `place`."""
    cos_sin, positions = rope
    table, blocks = source[-2:]
    position = tl.maximum(length - 1, 0)
    turn = load_turn(cos_sin, position, positions, d, R, INTERLEAVED)
    return turn, place(table, position, length > 0, blocks, BLOCK_SIZE)


def _one_token(
    out: Pointer,
    q: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    block_table: Pointer,
    cu_seqlens: Pointer,
    seq_lens: Pointer,
    cos_sin: Pointer,
    q_norm: Pointer,
    k_norm: Pointer,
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
    eps: Real,
    INDICES: Const,
    FIRST_STEP: Const,
    ATTEND: Const,
    PAGES: Const,
    SIGN: Const,
    SPLIT: Const,
    R: Const,
    INTERLEAVED: Const,
    KV_HEADS: Const,
    GROUP: Const,
    TILE_HEADS: Const,
    D: Const,
    BLOCK_SIZE: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_D: Const,
    THREADS: Const,
    PRECISION: Const,
    PDL: Const,
) -> None:
    """With `cos_sin`, a new key and value follow the queries. They seed the first split's softmax, then are cached."""
    let_next_kernel_start(PDL)
    APPENDS: Const = cos_sin is not None
    splits = splits if SPLIT else 1
    row, d, lane = INDICES(BLOCK_M, BLOCK_D, THREADS)
    token, kv_head, split, step, head, live = assignment(row, splits, KV_HEADS, GROUP, TILE_HEADS)
    live &= step == 0
    q += token.to(tl.int64) * q_strides[0]
    heads = q + head[:, None] * q_strides[1]
    caches = (k_cache, v_cache, k_strides, v_strides, kv_head)
    if PDL:
        # The length and the table rarely change in the kernel just before. Read now, they are only a guess.
        likely = length_of(seq_lens, token, token < sequences, capacity, True)[0]
        early, late = _span(likely, window, split, splits, APPENDS)
        guess = _source(caches, block_table, token, table_stride, blocks)
        if PAGES is not None:
            guessed = PAGES(guess, early, late, BLOCK_SIZE, True)
        _prefetch_keys(guess, lane, early, tl.minimum(late, early + ahead), D, BLOCK_SIZE)
        prefetch_vector(q_norm, D, lane)
        prefetch_vector(k_norm, D, lane)
        if APPENDS:
            prefetch_vector(cos_sin + tl.maximum(tl.minimum(likely, positions) - 1, 0).to(tl.int64) * R, R, lane)
        else:
            prefetch_vector(cu_seqlens + tl.minimum(token, sequences), 1, lane)
            prefetch_lines(heads + d, live[:, None] & (d < D) & (d % 32 == 0))
    await_earlier_kernels(PDL)

    # Each trip to memory is a good part of the kernel's time, so all loads go by the guess and start together.
    loaded, rope = None, (cos_sin, positions)
    if APPENDS:
        own = q + (KV_HEADS * GROUP + kv_head) * q_strides[1]
        queries = load_pairs(heads, live[:, None], d, q_norm, D, R, INTERLEAVED)
        key = load_pairs(own, d < D, d, k_norm, D, R, INTERLEAVED)
        v = tl.load(own + KV_HEADS * q_strides[1] + d, d < D, 0.0)
        if PDL:
            newest = _newest(guess, likely, rope, d, BLOCK_SIZE, R, INTERLEAVED)
    else:
        block = load_queries(heads, live, d, SIGN, D)
    if PDL and PAGES is not None:
        moved = PAGES(guess, early, late, BLOCK_SIZE, False)[1] != guessed[1]
        loaded = FIRST_STEP(guess, guessed, (early, late), D, BLOCK_D)
    sequence, length, sound = find_token(cu_seqlens, seq_lens, lane, token, sequences, tokens, capacity)
    source = _source(caches, block_table, sequence, table_stride, blocks)
    start, end = _span(length, window, split, splits, APPENDS)
    is_wrong = (sequence != token) | (length != likely) if PDL else None
    if PDL and PAGES is not None:
        is_wrong |= tl.max(tl.max(tl.max(moved.to(tl.int32), 2), 1), 0) > 0
    if not PDL or is_wrong:
        if APPENDS:
            newest = _newest(source, length, rope, d, BLOCK_SIZE, R, INTERLEAVED)
        if PAGES is not None:
            loaded = FIRST_STEP(source, PAGES(source, start, end, BLOCK_SIZE, False), (start, end), D, BLOCK_D)

    values, peak, total = empty_state(row, d)
    if APPENDS:
        turn, slot = newest
        _, _, is_in_table = turn
        page, offset, exists = slot
        block = (rotated(queries, turn, d, eps, D, R, INTERLEAVED) * SIGN).to(v.dtype)
        k = rotated(key, turn, d, eps, D, R, INTERLEAVED).to(v.dtype)
        sound &= (length == 0) | (exists & is_in_table)
        seeds = (split == 0) & (length > 0)
        peak = tl.where(seeds, tl.sum(block.to(tl.float32) * as_cached(k, k_cache).to(tl.float32), 1) * scale, -INF)
        values += tl.where(seeds, as_cached(v, v_cache).to(tl.float32), 0.0)
        total = tl.where(peak == peak, seeds.to(tl.float32), float("nan"))
    state = (values, peak, tl.where(sound, total, float("nan")))
    state = ATTEND(block, state, source, start, end, loaded, scale, D, BLOCK_SIZE, BLOCK_N, PRECISION)
    store_rows(out, state, token.to(tl.int64) * KV_HEADS * GROUP + head, live, d, split, splits, D, SPLIT)
    if APPENDS:
        store_heads(cache_entry(k_cache, k_strides, page, offset, kv_head, 0), k_strides[3], k, seeds & sound, d, D)
        store_heads(cache_entry(v_cache, v_strides, page, offset, kv_head, 0), v_strides[3], v, seeds & sound, d, D)


IN_TILES, IN_WARPS = passes.compiled_both_ways(_one_token)
