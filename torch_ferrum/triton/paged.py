"""Causal attention over a paged KV cache."""

import triton
import triton.language as tl

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.triton.attention_tiles import Tile, Work, candidates
from torch_ferrum.triton.kernel import Kernel, in_aligned_rows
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
)
from torch_ferrum.triton.online_softmax import (
    assignment,
    attend,
    empty_state,
    load_queries,
    place,
    prefetch_keys,
    share,
    store_rows,
)
from torch_ferrum.triton.rope import load_rotated


@triton.jit
def _length(seq_lens: Pointer, sequence: Block, wanted: Block, capacity: Count, EARLY: Const) -> tuple[Block, Block]:
    """A sequence's length and whether it is possible. An impossible one counts as 0."""
    length = tl.load(seq_lens + sequence, wanted, 0, volatile=EARLY)
    possible = (length >= 0) & (length <= capacity)
    return tl.where(possible, length, 0).to(tl.int32), possible


@triton.jit
def _find_sequence(
    cu_seqlens: Pointer, tile: Block, sequences: Count, tokens: Count, TOKENS: Const
) -> tuple[Block, ...]:
    """The sequence that owns a tile, the tile's first token, the sequence's end, and whether `cu_seqlens` is sound.

    Padding counts as one more sequence. Each may end in a partial tile, so sequence s starts at tile
    `cu_seqlens[s] // TOKENS + s`, unless tiles are single tokens. If unsound, tiles cover the tokens evenly.
    """
    before, faults = tl.zeros((256,), tl.int32), tl.zeros((256,), tl.int32)
    for first in range(0, sequences + 1, 256):
        s = first + tl.arange(0, 256)
        start, end = tl.load(cu_seqlens + s, s <= sequences, tokens), tl.load(cu_seqlens + s + 1, s < sequences, tokens)
        before += ((s <= sequences) & (start // TOKENS + s * (TOKENS > 1) <= tile)).to(tl.int32)
        faults |= ((start > end) | ((s == 0) & (start != 0))).to(tl.int32)
    sound = tl.max(faults) == 0
    sequence = tl.where(sound, tl.sum(before) - 1, sequences)
    start = tl.load(cu_seqlens + sequence, sound, 0).to(tl.int32)
    end = tl.load(cu_seqlens + sequence + 1, sequence < sequences, tokens).to(tl.int32)
    return sequence, start + (tile - start // TOKENS - sequence * sound * (TOKENS > 1)) * TOKENS, end, sound


@triton.jit
def _paged_attention(
    out: Pointer,
    q: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    block_table: Pointer,
    cu_seqlens: Pointer,
    seq_lens: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    table_stride: Count,
    sequences: Count,
    tokens: Count,
    tiles: Count,
    capacity: Count,
    blocks: Count,
    splits: Count,
    ahead: Count,
    window: Count,
    scale: Real,
    SIGN: Const,
    SPLIT: Const,
    TOKENS: Const,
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
    let_next_kernel_start(PDL)
    tile, kv_head, split, step, head, live = assignment(splits, KV_HEADS, GROUP, TILE_HEADS, BLOCK_M)
    if TOKENS == 1:
        # In plain decoding, token i belongs to sequence i. Guessing so saves a round trip to memory.
        guess, table = tile < sequences, block_table + tile.to(tl.int64) * table_stride
        if PDL:
            length = _length(seq_lens, tile, guess, capacity, True)[0]
            start, end = share(tl.maximum(length, window) - window, length, split, splits, BLOCK_N)
            source = (k_cache, v_cache, k_strides, v_strides, kv_head, table, blocks)
            prefetch_keys(source, start, tl.minimum(end, start + ahead), D, BLOCK_SIZE, THREADS)
        await_earlier_kernels(PDL)
        sequence, first, last = tile, tile, tile + 1
        length, possible = _length(seq_lens, tile, guess, capacity, False)
        sound = (tl.load(cu_seqlens + tile, guess, -1) == tile) & (tl.load(cu_seqlens + last, guess, -1) == last)
        if not sound:
            sequence, first, last, sound = _find_sequence(cu_seqlens, tile, sequences, tokens, 1)
            length, possible = _length(seq_lens, sequence, sequence < sequences, capacity, False)
    else:
        await_earlier_kernels(PDL)
        # The last queries see the most keys, so they go first.
        sequence, first, last, sound = _find_sequence(cu_seqlens, tiles - 1 - tile, sequences, tokens, TOKENS)
        length, possible = _length(seq_lens, sequence, sequence < sequences, capacity, False)
        if first >= last:
            return

    token = first + step
    live &= (step < TOKENS) & (token < last)
    block = load_queries(q + token.to(tl.int64) * q_strides[0] + head * q_strides[1], live, SIGN, D, BLOCK_D)
    oldest, newest = length - last + first, length - last + token if TOKENS > 1 else None
    start, end = tl.maximum(oldest + 1, window) - window, tl.minimum(oldest + TOKENS, length)
    start, end = share(start, end, split, splits, BLOCK_N)
    table = block_table + sequence.to(tl.int64) * table_stride
    source = (k_cache, v_cache, k_strides, v_strides, kv_head, table, blocks)
    values, peak, total = attend(
        block, empty_state(block), source, start, end, newest, window, scale, D, BLOCK_SIZE, BLOCK_N, PRECISION
    )
    state = (values, peak, tl.where(sound & possible, total, float("nan")))
    store_rows(out, state, token.to(tl.int64) * KV_HEADS * GROUP + head, live, split, splits, D, SPLIT)


@triton.jit
def _decode_attention(
    out: Pointer,
    qkv: Pointer,
    cos_sin: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    block_table: Pointer,
    seq_lens: Pointer,
    q_norm: Pointer,
    k_norm: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    table_stride: Count,
    capacity: Count,
    blocks: Count,
    positions: Count,
    splits: Count,
    ahead: Count,
    window: Count,
    scale: Real,
    eps: Real,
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
    """The new token's key and value never come back from the cache: they seed the first split's running softmax."""
    let_next_kernel_start(PDL)
    sequence, kv_head, split, step, head, live = assignment(splits, KV_HEADS, GROUP, TILE_HEADS, BLOCK_M)
    sequence, live = sequence.to(tl.int64), live & (step == 0)
    table = block_table + sequence * table_stride
    source = (k_cache, v_cache, k_strides, v_strides, kv_head, table, blocks)
    if PDL:
        length = _length(seq_lens, sequence, True, capacity, True)[0]
        start, end = share(tl.maximum(length, window) - window, length - 1, split, splits, BLOCK_N)
        prefetch_keys(source, start, tl.minimum(end, start + ahead), D, BLOCK_SIZE, THREADS)
    await_earlier_kernels(PDL)

    length, possible = _length(seq_lens, sequence, True, capacity, False)
    position = tl.maximum(length - 1, 0)
    block, offset, exists = place(table, position, length > 0, blocks, BLOCK_SIZE)
    qkv += sequence * q_strides[0]
    d, everywhere = tl.arange(0, BLOCK_D)[None, :], tl.full((1, 1), True, tl.int1)
    own, heads = qkv + (KV_HEADS * GROUP + kv_head) * q_strides[1], qkv + head[:, None] * q_strides[1]
    q = load_rotated(heads, live[:, None], q_norm, cos_sin, position, positions, eps, D, R, INTERLEAVED, BLOCK_D)
    k = load_rotated(own, everywhere, k_norm, cos_sin, position, positions, eps, D, R, INTERLEAVED, BLOCK_D)
    v = tl.load(own + KV_HEADS * q_strides[1] + d, d < D, 0.0)
    q, k = (q * SIGN).to(v.dtype), k.to(v.dtype)

    seeds = (split == 0) & (length > 0)
    peak = tl.where(seeds, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale, -INF)
    values = tl.broadcast_to(tl.where(seeds, v.to(tl.float32), 0.0), (BLOCK_M, BLOCK_D))
    sound = possible & ((length == 0) | (exists & (position < positions)))
    total = tl.where(sound, tl.where(peak == peak, seeds.to(tl.float32), float("nan")), float("nan"))
    start, end = share(tl.maximum(length, window) - window, length - 1, split, splits, BLOCK_N)
    state = attend(q, (values, peak, total), source, start, end, None, window, scale, D, BLOCK_SIZE, BLOCK_N, PRECISION)
    store_rows(out, state, sequence * KV_HEADS * GROUP + head, live, split, splits, D, SPLIT)
    tl.store(cache_entry(k_cache, k_strides, block, offset, kv_head, d), k, seeds & sound & (d < D))
    tl.store(cache_entry(v_cache, v_strides, block, offset, kv_head, d), v, seeds & sound & (d < D))


def _arguments(work: Work, tile: Tile, q: Spec, k_cache: Spec, v_cache: Spec, block_table: Spec) -> dict[str, object]:
    can_prefetch = in_aligned_rows(k_cache) and in_aligned_rows(v_cache)
    return {
        **work.arguments(tile),
        "ahead": tile.prefetch * can_prefetch,
        "q_strides": q.strides[:2],
        "k_strides": k_cache.strides,
        "v_strides": v_cache.strides,
        "table_stride": block_table.strides[0],
        "capacity": work.keys,
        "blocks": k_cache.shape[0],
        "BLOCK_SIZE": k_cache.shape[1],
    }


def _work(out: Spec, k_cache: Spec, block_table: Spec, scale: float | None, window: int | None) -> Work:
    (tokens, heads, _), (_, block_size, kv_heads, _), (sequences, width) = out.shape, k_cache.shape, block_table.shape
    return Work(out, sequences, tokens, heads, kv_heads, min(width * block_size, 2**30), scale, window)


def paged_attention(
    out: Spec,
    q: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    cu_seqlens_q: Spec,
    seq_lens: Spec,
    scale: float | None,
    window: int | None,
) -> Candidates:
    work = _work(out, k_cache, block_table, scale, window)

    def kernel(target: Spec, tile: Tile, precision: str) -> Launch:
        together = 1 if work.decoding else tile.rows // work.heads_per_tile(tile)
        tiles = work.tokens if together == 1 else work.tokens // together + work.sequences + 1
        return Kernel(
            _paged_attention,
            work.programs(tile, tiles),
            *(target, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens),
            sequences=work.sequences,
            tokens=work.tokens,
            tiles=tiles,
            TOKENS=together,
            PRECISION=precision,
            **_arguments(work, tile, q, k_cache, v_cache, block_table),
        )

    return candidates(work, kernel)


def decode_attention(
    out: Spec,
    qkv: Spec,
    cos_sin: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    seq_lens: Spec,
    q_norm: Spec | None,
    k_norm: Spec | None,
    eps: float,
    interleaved: bool,
    scale: float | None,
    window: int | None,
) -> Candidates:
    work = _work(out, k_cache, block_table, scale, window)

    def kernel(target: Spec, tile: Tile, precision: str) -> Launch:
        return Kernel(
            _decode_attention,
            work.programs(tile, work.tokens),
            *(target, qkv, cos_sin, k_cache, v_cache, block_table, seq_lens, q_norm, k_norm),
            positions=cos_sin.shape[0],
            eps=eps,
            R=cos_sin.shape[1],
            INTERLEAVED=interleaved,
            PRECISION=precision,
            **_arguments(work, tile, qkv, k_cache, v_cache, block_table),
        )

    return candidates(work, kernel)
