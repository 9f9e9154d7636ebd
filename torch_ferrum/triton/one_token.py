"""Paged attention for one token at a time: `paged_attention` while decoding, and all of `decode_attention`.

The kernel is written once and compiled as Triton or as Gluon, around either kind of pass over the keys.
"""

import triton
import triton.language as tl
from triton.experimental import gluon

from torch_ferrum.triton import attention_warps
from torch_ferrum.triton.kv_cache import cache_entry
from torch_ferrum.triton.language import (
    INF,
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    prefetch,
    prefetch_lines,
    prefetch_vector,
)
from torch_ferrum.triton.online_softmax import assignment, attend, empty_state, load_queries, share, store_rows
from torch_ferrum.triton.rope import load_rotated
from torch_ferrum.triton.sequences import find_token, length_of, place


@triton.jit
def _span(length: Block, window: Count, split: Block, splits: Count, APPENDS: Const) -> tuple[Block, Block]:
    """This split's cached keys. Splits meet at multiples of 16, so that a warp's keys never straddle two blocks."""
    oldest = tl.maximum(length, window) - window
    start, end = share(oldest // 16 * 16, length - APPENDS, split, splits, 16)
    return tl.maximum(start, oldest), end


@triton.jit
def _prefetch_keys(source: Extents, lane: Block, start: Block, end: Block, mode: Count, D: Const, BLOCK_SIZE: Const) -> None:
    k, v, k_strides, v_strides, head, table, blocks = source
    for first in range(start, end, lane.shape[0]):
        position = first + lane
        block = tl.load(table + position // BLOCK_SIZE, position < end, -1, volatile=True)
        wanted = (block >= 0) & (block < blocks)
        keys, values = cache_entry(k, k_strides, block, position % BLOCK_SIZE, head, 0), cache_entry(v, v_strides, block, position % BLOCK_SIZE, head, 0)
        if mode == 0:
            prefetch(keys, wanted, D)
            prefetch(values, wanted, D)
        else:
            for at in range(0, D, mode * 16):
                prefetch_lines(keys + at, wanted)
                prefetch_lines(values + at, wanted)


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
    LATE: Const,
    UNSAFE: Const,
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
        if ahead > 0:
            likely = length_of(seq_lens, token, token < sequences, capacity, True)[0]
            early, late = _span(likely, window, split, splits, APPENDS)
            guess = caches + (block_table + token.to(tl.int64) * table_stride, blocks)
            _prefetch_keys(guess, lane, early, tl.minimum(late, early + ahead // 16 * 16), ahead % 8, D, BLOCK_SIZE)
            if APPENDS:
                prefetch_vector(cos_sin + tl.maximum(tl.minimum(likely, positions) - 1, 0).to(tl.int64) * R, R, lane)
        prefetch_vector(q_norm, D, lane)
        prefetch_vector(k_norm, D, lane)
        if not APPENDS:
            prefetch_vector(cu_seqlens + tl.minimum(token, sequences), 1, lane)
            prefetch_lines(heads + d, live[:, None] & (d < D) & (d % 32 == 0))
    if not UNSAFE:
        await_earlier_kernels(PDL)

    if not APPENDS:
        block = load_queries(heads, live, d, SIGN, D)
    sequence, length, sound = find_token(cu_seqlens, seq_lens, lane, token, sequences, tokens, capacity)
    table = block_table + sequence.to(tl.int64) * table_stride
    source = caches + (table, blocks)
    start, end = _span(length, window, split, splits, APPENDS)
    loaded = FIRST_STEP(source, start, end, D, BLOCK_D, BLOCK_SIZE) if FIRST_STEP is not None and not LATE else None
    if UNSAFE:
        await_earlier_kernels(PDL)
    values, peak, total = empty_state(row, d)
    if APPENDS:
        position, own = tl.maximum(length - 1, 0), q + (KV_HEADS * GROUP + kv_head) * q_strides[1]
        page, offset, exists = place(table, position, length > 0, blocks, BLOCK_SIZE)
        v = tl.load(own + KV_HEADS * q_strides[1] + d, d < D, 0.0)
        block = load_rotated(heads, live[:, None], d, q_norm, cos_sin, position, positions, eps, D, R, INTERLEAVED)
        k = load_rotated(own, d < D, d, k_norm, cos_sin, position, positions, eps, D, R, INTERLEAVED).to(v.dtype)
        block = (block * SIGN).to(v.dtype)
        sound &= (length == 0) | (exists & (position < positions))
        seeds = (split == 0) & (length > 0)
        peak = tl.where(seeds, tl.sum(block.to(tl.float32) * k.to(tl.float32), 1) * scale, -INF)
        values += tl.where(seeds, v.to(tl.float32), 0.0)
        total = tl.where(peak == peak, seeds.to(tl.float32), float("nan"))
    state = (values, peak, tl.where(sound, total, float("nan")))
    if LATE:
        loaded = FIRST_STEP(source, start, end, D, BLOCK_D, BLOCK_SIZE)
    state = ATTEND(block, state, source, start, end, loaded, scale, D, BLOCK_SIZE, BLOCK_N, PRECISION)
    store_rows(out, state, token.to(tl.int64) * KV_HEADS * GROUP + head, live, d, split, splits, D, SPLIT)
    if APPENDS:
        tl.store(cache_entry(k_cache, k_strides, page, offset, kv_head, d), k, seeds & sound & (d < D))
        tl.store(cache_entry(v_cache, v_strides, page, offset, kv_head, d), v, seeds & sound & (d < D))


@triton.jit
def _indices(BLOCK_M: Const, BLOCK_D: Const, THREADS: Const) -> tuple[Block, Block, Block]:
    return tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, THREADS)


IN_TILES = triton.jit(_one_token), {"INDICES": _indices, "FIRST_STEP": None, "ATTEND": attend}
IN_WARPS = (
    gluon.jit(_one_token),
    {"INDICES": attention_warps.indices, "FIRST_STEP": attention_warps.first_step, "ATTEND": attention_warps.attend},
)
