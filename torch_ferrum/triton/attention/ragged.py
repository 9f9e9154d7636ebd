"""Attention for a ragged batch: any mix of sequences, packed or on pages, divided by a `schedule`."""

from collections.abc import Callable

import triton
import triton.language as tl

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.triton.attention import choices, ragged_hopper, split_kv, tiles
from torch_ferrum.triton.attention.choices import Config, Work
from torch_ferrum.triton.attention.rows import Output, kv_head_of, load_queries, rows_of, store_partial, store_result
from torch_ferrum.triton.attention.schedule import ITEM_COUNT, PREFILLS, Item, load_item
from torch_ferrum.triton.attention.softmax import Band, Scoring, empty_state, poisoned_unless
from torch_ferrum.triton.attention.tiles import Sight, Source
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.runtime.launcher import Kernel


@triton.jit
def _attend_item(
    output: Output,
    partial: Pointer,
    q: Pointer,
    q_strides: Extents,
    source: Source,
    item: Item,
    head_tile: Block,
    band: Band,
    scoring: Scoring,
    TILE: Const,
    HEIGHT: Const,
) -> None:
    """With the tile's first HEIGHT rows."""
    _, d, dv, _ = tiles.indices(TILE, 32)
    rows = rows_of(tl.arange(0, HEIGHT), head_tile, item.tokens, TILE)
    starts = q + (item.token + rows.step).to(tl.int64) * q_strides[0] + rows.head * q_strides[1]
    sight = Sight(item.position + tl.minimum(rows.step, item.tokens - 1), band)
    state = poisoned_unless(item.sound, empty_state(rows.step, dv))
    state = tiles.attend(
        load_queries(starts, rows.live, d, TILE), state, source, item.start, item.end, sight, scoring, TILE
    )
    if item.splits > 1:
        store_partial(partial, state, item.slot, item.splits, rows, dv, TILE)
    else:
        store_result(output, state, item.token, rows, dv, TILE.heads, TILE.dv)


@triton.jit
def _ragged_attention(
    out: Pointer,
    lse: Pointer,
    partial: Pointer,
    schedule: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    block_table: Pointer,
    sinks: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    table_stride: Count,
    blocks: Count,
    window: Count,
    lookahead: Count,
    scale: Real,
    softcap: Real,
    TILE: Const,
    PDL: Const,
) -> None:
    """A program for each item and head tile. The card starts them in order, which is the schedule's."""
    await_earlier_kernels(PDL)
    let_next_kernel_start(PDL)
    index, head_tile = tl.program_id(0) // TILE.head_tiles, tl.program_id(0) % TILE.head_tiles
    count, item = tl.load(schedule + ITEM_COUNT), load_item(schedule, index)
    if (index >= count) | (item.tokens == 0):
        return
    head = kv_head_of(head_tile, TILE)
    source = Source(k, v, k_strides, v_strides, head, item.sequence, block_table, table_stride, blocks)
    output, band, scoring = Output(out, lse, sinks), Band(window, lookahead, item.end), Scoring(scale, softcap)
    if TILE.rows > 16 and item.tokens * TILE.packed_heads <= 16:
        _attend_item(output, partial, q, q_strides, source, item, head_tile, band, scoring, TILE, 16)
    else:
        _attend_item(output, partial, q, q_strides, source, item, head_tile, band, scoring, TILE, TILE.rows)


def plan(
    work: Work,
    k: Spec,
    v: Spec,
    block_table: Spec | None,
    inputs: Callable[[tuple], tuple],
    decodes: split_kv.Pass | None = None,
) -> Candidates:
    """`k` and `v` are shaped as caches. `inputs` picks q, k, v, the table and the sinks from the op's tensors.

    `decodes` can take the sequences that have one query.
    """

    def launch(config: Config, precision: str) -> Launch:
        tile = work.tile_shape(config, precision)
        values = {**work.arguments(config), **choices.cache_arguments(work, k, v, block_table), "TILE": tile}
        beside = decodes if config.leaves_decodes else None

        def attention(partial: Spec | None, schedule: Spec | None, most_items: int) -> Launch:
            programs = most_items * tile.head_tiles
            pointers = work.out, work.lse, partial, schedule, work.q, k, v, block_table, work.sinks
            if config.gluon:
                prefetch = beside.prefetch if beside else 0
                hopper = ragged_hopper.plan(work, programs, (*pointers, schedule), k, v, prefetch, **values)
                return lambda out, lse, workspace, items, *given: hopper(
                    out, lse, workspace, items, *inputs((*given, None)), given[-1]
                )
            kernel = Kernel(_ragged_attention, programs, *pointers, **values)
            return lambda out, lse, workspace, items, *given: kernel(
                out, lse, workspace, items, *inputs((*given, None))
            )

        own = split_kv.Pass(attention, tile, tile.tokens)
        if beside:
            return split_kv.as_scheduled(work, own._replace(listed=PREFILLS), beside)
        return split_kv.as_scheduled(work, own)

    configs = choices.for_ragged(work, ragged_hopper.takes(work, k, v))
    apart = [config._replace(leaves_decodes=True) for config in configs if config.gluon and decodes]
    return choices.candidates(work, [*apart, *configs], launch)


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
) -> Candidates:
    keys, kv_heads, _ = k.shape
    ahead = lookahead if causal else choices.UNLIMITED
    work = Work(out, lse, q, sinks, cu_seqlens_q.shape[0] - 1, kv_heads, keys, scale, softcap, window, ahead)
    work = work._replace(boundaries=(cu_seqlens_q, None, cu_seqlens_k), boundaries_at=(3, -1, 4))
    # Each key starts a block, in which the others follow.
    k, v = (x._replace(shape=(1, *x.shape), strides=(x.strides[0], *x.strides[:2], 1)) for x in (k, v))
    return plan(work, k, v, None, lambda tensors: (*tensors[:3], None, tensors[5]))
