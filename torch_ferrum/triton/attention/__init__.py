"""Attention over dense keys and values."""

import triton
import triton.language as tl

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.triton.attention import hopper, passes
from torch_ferrum.triton.attention.choices import Tile, Work, candidates, without_new_tensors
from torch_ferrum.triton.attention.online_softmax import assignment, empty_state, load_queries, share, store_rows
from torch_ferrum.triton.common.language import Const, Count, Extents, Pointer, Real, begin
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, in_aligned_rows


def _flash_attention(
    out: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    mask: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    mask_strides: Extents,
    batch: Count,
    queries: Count,
    keys: Count,
    splits: Count,
    window: Count,
    scale: Real,
    INDICES: Const,
    PAGES: Const,
    FIRST_STEP: Const,
    ATTEND: Const,
    TOKENS: Const,
    THREADS: Const,
    SIGN: Const,
    CAUSAL: Const,
    SPLIT: Const,
    KV_HEADS: Const,
    GROUP: Const,
    TILE_HEADS: Const,
    D: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_D: Const,
    PRECISION: Const,
    PDL: Const,
) -> None:
    """Compiled around either of the `passes`."""
    begin(PDL)
    row, d, _ = INDICES(BLOCK_M, BLOCK_D, THREADS)
    tile, kv_head, split, step, head, live = assignment(row, splits, KV_HEADS, GROUP, TILE_HEADS)
    # The last queries see the most keys, so they go first.
    sequence, first = (tile % batch).to(tl.int64), (tl.cdiv(queries, TOKENS) - 1 - tile // batch) * TOKENS
    token = first + step
    live &= (step < TOKENS) & (token < queries)
    rows = q + sequence * q_strides[0] + head * q_strides[1] + token.to(tl.int64) * q_strides[2]
    block = load_queries(rows[:, None], live, d, SIGN, D)

    start, end, sight = first * 0, keys, None
    if CAUSAL:
        start, sight = tl.maximum(keys - queries + first + 1, window) - window, (keys - queries + token, window)
        end = tl.minimum(keys - queries + first + TOKENS, keys)
    start, end = share(start, end, split, splits, BLOCK_N)
    source = (k, v, k_strides, v_strides, kv_head, None, sequence)
    if FIRST_STEP is not None:
        sight = FIRST_STEP(source, PAGES(source, start, end, 0, False), (start, end), D, BLOCK_D)
    if mask is not None:
        own = sequence * mask_strides[0] + head * mask_strides[1] + token.to(tl.int64) * mask_strides[2]
        mask += tl.where(live, own, 0)[:, None]
    state = ATTEND(block, empty_state(row, d), source, start, end, sight, scale, D, 0, BLOCK_N, PRECISION, mask)
    store_rows(out, state, (sequence * queries + token) * KV_HEADS * GROUP + head, live, d, split, splits, D, SPLIT)


_IN_TILES, _IN_WARPS = passes.compiled_both_ways(_flash_attention)


def flash_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k: Spec,
    v: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    mask: Spec | None,
    sinks: Spec | None,
    softcap: float | None,
) -> Candidates:
    if lse or sinks or softcap or v.shape != k.shape:
        raise NotImplementedError("these options of attention are not in this back end yet")
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    work = Work(out.transposed(1, 2), batch, batch * queries, heads, kv_heads, keys, scale, window)
    if work.decoding:
        has_gluon = in_aligned_rows(k) and in_aligned_rows(v) and hardware(q.device).runs_gluon
    else:
        regular = all(map(in_aligned_rows, (out, q, k, v))) and (scale is None or scale > 0) and mask is None
        has_gluon = regular and hardware(q.device).capability == 90
    work = work._replace(has_gluon=has_gluon)

    def kernel(target: Spec, tile: Tile, precision: str) -> Launch:
        if tile.gluon and not work.decoding:
            launch = hopper.plan(work, tile, (out, q, k, v), causal)
            return lambda *tensors: launch(*tensors[:4])
        function, parts = _IN_WARPS if tile.gluon else _IN_TILES
        together = 1 if tile.gluon else tile.rows // work.heads_per_tile(tile)
        return Kernel(
            function,
            work.programs(tile, batch * triton.cdiv(queries, together)),
            *(target, q, k, v, mask),
            q_strides=q.strides[:3],
            k_strides=(*k.transposed(1, 2).strides[:3], 1),
            v_strides=(*v.transposed(1, 2).strides[:3], 1),
            mask_strides=mask.broadcast_to(mask.shape).strides[:3] if mask else (0, 0, 0),
            batch=batch,
            queries=queries,
            keys=keys,
            TOKENS=together,
            CAUSAL=causal,
            PRECISION=precision,
            **parts,
            **work.arguments(tile),
        )

    return without_new_tensors(candidates(work, kernel), has_lse=True)


def varlen_attention(
    out: Spec,
    lse: Spec | None,
    q: Spec,
    k: Spec,
    v: Spec,
    cu_seqlens_q: Spec,
    cu_seqlens_k: Spec,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Spec | None,
    softcap: float | None,
    lookahead: int,
) -> Launch:
    raise NotImplementedError("varlen_attention is not in this back end yet")


def merge_attention(out: Spec, lse: Spec, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec) -> Launch:
    raise NotImplementedError("merge_attention is not in this back end yet")
