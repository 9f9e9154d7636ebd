"""Attention over dense keys and values."""

import triton
import triton.language as tl

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.triton.attention import choices, dense_hopper, passes, split_kv
from torch_ferrum.triton.attention.choices import Config, Work
from torch_ferrum.triton.attention.rows import Output, kv_head_of, load_queries, rows_of, store_partial, store_result
from torch_ferrum.triton.attention.softmax import Band, Scoring, empty_state, visible_keys
from torch_ferrum.triton.attention.split_kv import even_share
from torch_ferrum.triton.attention.tiles import Sight, Source
from torch_ferrum.triton.common.language import Const, Count, Extents, Pointer, Real, begin
from torch_ferrum.triton.runtime.launcher import Kernel, in_aligned_rows


def _flash_attention(
    out: Pointer,
    lse: Pointer,
    partial: Pointer,
    schedule: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    mask: Pointer,
    sinks: Pointer,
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
    softcap: Real,
    INDICES: Const,
    PAGES: Const,
    FIRST_STEP: Const,
    ATTEND: Const,
    TOKENS: Const,
    THREADS: Const,
    CAUSAL: Const,
    TILE: Const,
    PDL: Const,
) -> None:
    """Compiled around either of the `passes`. A program is a head tile, within a split, within a tile of tokens."""
    begin(PDL)
    row, d, dv, _ = INDICES(TILE, THREADS)
    head_tile, rest = tl.program_id(0) % TILE.head_tiles, tl.program_id(0) // TILE.head_tiles
    tile, split = rest // splits, rest % splits
    # The last queries see the most keys, so they go first.
    sequence, first = (tile % batch).to(tl.int64), (tl.cdiv(queries, TOKENS) - 1 - tile // batch) * TOKENS
    rows = rows_of(row, head_tile, tl.minimum(queries - first, TOKENS), TILE)
    token = (first + rows.step).to(tl.int64)
    block = load_queries(
        q + sequence * q_strides[0] + rows.head * q_strides[1] + token * q_strides[2], rows.live, d, TILE
    )

    start, end, sight = first * 0, keys, None
    if CAUSAL:
        position = keys - queries + first
        start, end = visible_keys(Band(window, 0, keys), position, position + TOKENS - 1)
    start, end = even_share(start, end, split, splits, TILE.keys)
    source = Source(k, v, k_strides, v_strides, kv_head_of(head_tile, TILE), sequence, None, 0, 0)
    if FIRST_STEP is not None:
        sight = FIRST_STEP(source, PAGES(source, start, end, TILE, False), start, end, TILE)
    elif CAUSAL:
        sight = Sight(position + rows.step, Band(window, 0, end))
    if mask is not None:
        own = sequence * mask_strides[0] + rows.head * mask_strides[1] + token * mask_strides[2]
        mask += tl.where(rows.live, own, 0)[:, None]
    state = ATTEND(block, empty_state(row, dv), source, start, end, sight, Scoring(scale, softcap), TILE, mask)
    if partial is None:
        store_result(Output(out, lse, sinks), state, sequence * queries + first, rows, dv, TILE.heads, TILE.dv)
    else:
        store_partial(partial, state, (sequence * queries + first) * splits + split, splits, rows, dv, TILE)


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
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    by_token = Spec.dense((batch * queries, heads, out.shape[3]), out.dtype, out.device)
    work = Work(
        by_token, lse, q, sinks, batch, kv_heads, keys, scale, softcap, window, 0 if causal else choices.UNLIMITED
    )
    aligned, has_few_queries = in_aligned_rows(k) and in_aligned_rows(v), queries <= choices.FEW_QUERIES
    if has_few_queries:
        configs = choices.for_decode(work, aligned)
    else:
        regular = aligned and in_aligned_rows(out) and in_aligned_rows(q) and mask is None
        configs = choices.for_dense(work, regular and work.suits_hopper)

    def launch(config: Config, precision: str) -> Launch:
        if config.gluon and not has_few_queries:
            return dense_hopper.plan(work, config, out, q, k, v)
        function, parts = _IN_WARPS if config.gluon else _IN_TILES
        tile = work.tile_shape(config, precision)
        tokens = 1 if config.gluon else tile.tokens

        def attention(partial: Spec | None, schedule: Spec | None, most_items: int) -> Launch:
            return Kernel(
                function,
                batch * triton.cdiv(queries, tokens) * config.splits * tile.head_tiles,
                *(out, lse, partial, schedule, q, k, v, mask, sinks),
                q_strides=q.strides[:3],
                k_strides=(*k.transposed(1, 2).strides[:3], 1),
                v_strides=(*v.transposed(1, 2).strides[:3], 1),
                mask_strides=mask.broadcast_to(mask.shape).strides[:3] if mask else (0, 0, 0),
                batch=batch,
                queries=queries,
                keys=keys,
                TOKENS=tokens,
                CAUSAL=causal,
                TILE=tile,
                **parts,
                **work.arguments(config),
            )

        return split_kv.evenly(work, config.splits, attention)

    return choices.candidates(work, configs, launch)
