"""Causal attention over a paged KV cache."""

import operator
from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.triton.attention import one_token
from torch_ferrum.triton.attention.choices import Tile, Work, candidates, without_new_tensors
from torch_ferrum.triton.attention.online_softmax import (
    assignment,
    attend,
    empty_state,
    load_queries,
    share,
    store_rows,
)
from torch_ferrum.triton.common.language import Const, Count, Extents, Pointer, Real, begin
from torch_ferrum.triton.common.sequences import find_sequence, length_of
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, in_aligned_rows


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
    begin(PDL)
    row, d, lane = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, THREADS)
    tile, kv_head, split, step, head, live = assignment(row, splits, KV_HEADS, GROUP, TILE_HEADS)
    # The last queries see the most keys, so they go first.
    sequence, first, last, sound = find_sequence(cu_seqlens, lane, tiles - 1 - tile, sequences, tokens, TOKENS)
    length, possible = length_of(seq_lens, sequence, sequence < sequences, capacity, False)
    if first >= last:
        return

    token = first + step
    live &= (step < TOKENS) & (token < last)
    block = load_queries((q + token.to(tl.int64) * q_strides[0] + head * q_strides[1])[:, None], live, d, SIGN, D)
    oldest = length - last + first
    start, end = tl.maximum(oldest + 1, window) - window, tl.minimum(oldest + TOKENS, length)
    start, end = share(start, end, split, splits, BLOCK_N)
    table = block_table + sequence.to(tl.int64) * table_stride
    source, sight = (k_cache, v_cache, k_strides, v_strides, kv_head, table, blocks), (oldest + step, window)
    values, peak, total = attend(
        block, empty_state(row, d), source, start, end, sight, scale, D, BLOCK_SIZE, BLOCK_N, PRECISION
    )
    state = (values, peak, tl.where(sound & possible, total, float("nan")))
    store_rows(out, state, token.to(tl.int64) * KV_HEADS * GROUP + head, live, d, split, splits, D, SPLIT)


def _arguments(work: Work, tile: Tile, q: Spec, k_cache: Spec, v_cache: Spec, block_table: Spec) -> dict[str, Any]:
    return {
        **work.arguments(tile),
        "q_strides": q.strides[:2],
        "k_strides": k_cache.strides,
        "v_strides": v_cache.strides,
        "table_stride": block_table.strides[0],
        "capacity": work.keys,
        "blocks": k_cache.shape[0],
        "sequences": work.sequences,
        "tokens": work.tokens,
        "BLOCK_SIZE": k_cache.shape[1],
    }


def _by_tokens(work: Work, tensors: dict[str, Any], eps: float = 0.0, interleaved: bool = False) -> Candidates:
    """`tensors` are the op's, in its order, under their names in the kernel."""
    positions, turned = tensors["cos_sin"].shape if "cos_sin" in tensors else (0, 0)
    rope = {"positions": positions, "eps": eps, "R": turned, "INTERLEAVED": interleaved}
    names = ("q", "k_cache", "v_cache", "block_table", "cu_seqlens", "seq_lens", "cos_sin", "q_norm", "k_norm")
    pointers: list[Any] = [tensors.get(name) for name in names]
    reorder = operator.itemgetter(*([*tensors].index(name) if name in tensors else -1 for name in names))

    def kernel(target: Spec, tile: Tile, precision: str) -> Launch:
        function, parts = one_token.IN_WARPS if tile.gluon else one_token.IN_TILES
        arguments = {**_arguments(work, tile, *pointers[:4]), **rope, **parts, "PRECISION": precision}
        launch = Kernel(function, work.programs(tile, work.tokens), target, *pointers, **arguments)
        return lambda out, *given: launch(out, *reorder((*given, None)))

    return candidates(work, kernel)


def _work(out: Spec, k_cache: Spec, v_cache: Spec, block_table: Spec, scale: float | None, window: int | None) -> Work:
    (tokens, heads, _), (_, block_size, kv_heads, _), (sequences, width) = out.shape, k_cache.shape, block_table.shape
    work = Work(out, sequences, tokens, heads, kv_heads, min(width * block_size, 2**30), scale, window)
    work = work._replace(int8_cache=k_cache.dtype != out.dtype)
    regular = block_size % 16 == 0 and (work.int8_cache or (in_aligned_rows(k_cache) and in_aligned_rows(v_cache)))
    return work._replace(has_gluon=regular and work.decoding and hardware(out.device).runs_gluon)


def paged_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k_cache: Spec,
    v_cache: Spec,
    block_table: Spec,
    cu_seqlens_q: Spec,
    seq_lens: Spec,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    lookahead: int,
) -> Candidates:
    if lse or sinks or softcap or lookahead or v_cache.shape != k_cache.shape:
        raise NotImplementedError("these options of attention are not in this back end yet")
    work = _work(out, k_cache, v_cache, block_table, scale, window)
    if work.decoding:
        caches = {"k_cache": k_cache, "v_cache": v_cache, "block_table": block_table}
        offer = _by_tokens(work, {"q": q, **caches, "cu_seqlens": cu_seqlens_q, "seq_lens": seq_lens})
        return without_new_tensors(offer, has_lse=True)

    def kernel(target: Spec, tile: Tile, precision: str) -> Launch:
        together = tile.rows // work.heads_per_tile(tile)
        tiles = work.tokens if together == 1 else work.tokens // together + work.sequences + 1
        return Kernel(
            _paged_attention,
            work.programs(tile, tiles),
            *(target, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens),
            tiles=tiles,
            TOKENS=together,
            PRECISION=precision,
            **_arguments(work, tile, q, k_cache, v_cache, block_table),
        )

    return without_new_tensors(candidates(work, kernel), has_lse=True)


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
    sinks: Spec | None,
    softcap: float | None,
) -> Candidates:
    if sinks or softcap:
        raise NotImplementedError("these options of attention are not in this back end yet")
    work = _work(out, k_cache, v_cache, block_table, scale, window)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "block_table": block_table, "seq_lens": seq_lens}
    tensors = {"q": qkv, "cos_sin": cos_sin, **caches, "q_norm": q_norm, "k_norm": k_norm}
    return without_new_tensors(_by_tokens(work, tensors, eps, interleaved), has_lse=False)
