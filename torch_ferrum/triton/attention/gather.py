"""The producers' copies into Hopper's `pipeline`, of rows that lie scattered: packed heads, and keys on pages.

Swizzled shared memory holds a matrix as panels of 64 columns, one after the other, and each copy fills a box of one.
Every producer has its own code, and all of it shares the instruction cache with the consumers', so the loops are tight.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from torch_ferrum.launch import Spec
from torch_ferrum.triton.attention.pipeline import Pipeline, Stages, acquire
from torch_ferrum.triton.attention.tiles import Source, locate
from torch_ferrum.triton.common.hopper import barriers, tma_load
from torch_ferrum.triton.common.language import Block, Const, Extents, Pointer
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.kv_cache import cache_entry, widen
from torch_ferrum.triton.runtime.eviction import begin_read_once, end_read_once
from torch_ferrum.triton.runtime.internals import cp_async, reinterpreted, sync_warps
from torch_ferrum.triton.runtime.launcher import TmaDescriptor

PANEL = gl.constexpr(64)
RUN = gl.constexpr(16)
"""Keys that lie on one page."""
_ZEROS, _NO_TMA = gl.constexpr(-1), gl.constexpr(-2)
"""In place of a page. Outside a tensor lie zeros."""


class Span(NamedTuple):
    """The keys to copy, in one block at least. Blocks count from `origin`, and hold zeros outside the span."""

    origin: Block
    start: Block
    end: Block
    nan_row: Pointer
    """Stands in for the rows of a page that does not exist."""


def in_runs(cache: Spec) -> TmaDescriptor:
    """As `[blocks, kv_heads, page, D]`, for `stream_runs`."""
    return TmaDescriptor(cache.transposed(1, 2), [1, 1, RUN.value, PANEL.value])


@gluon.constexpr_function
def _layout(warps: int, elements: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, elements], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _panels(buffers: list[int], barriers: list[int]) -> int:
    return buffers[0] // barriers[0] * buffers[2] // PANEL.value


@gluon.jit
def allocate(
    DTYPE: Const, STAGES: Const, HEIGHT: Const, PARTS: Const, WIDTH: Const, WRITERS: Const, READERS: Const
) -> Stages:
    SWIZZLED: Const = gl.NVMMASharedLayout(2 * PANEL, 16)
    buffers = gl.allocate_shared_memory(DTYPE, [STAGES * PARTS, HEIGHT, WIDTH // PARTS], SWIZZLED)
    return Stages(buffers, barriers(STAGES, WRITERS), barriers(STAGES, READERS))


@gluon.jit
def _box(stages: Stages, stage: Block, down: Block, across: Block, SHAPE: Const) -> Pointer:
    DOWN: Const = stages.buffers.shape[1] // SHAPE[len(SHAPE) - 2]
    ACROSS: Const = _panels(stages.buffers.shape, stages.full.shape)
    SWIZZLED: Const = gl.NVMMASharedLayout(2 * PANEL, 16, rank=len(SHAPE))
    boxes = reinterpreted(
        stages.buffers, stages.buffers.dtype, [stages.full.shape[0] * ACROSS * DOWN] + SHAPE, SWIZZLED
    )
    return boxes.index((stage * ACROSS + across) * DOWN + down)


@gluon.jit
def row_indices(HEIGHT: Const, ELEMENTS: Const = 8) -> Block:
    return gl.arange(0, HEIGHT, gl.SliceLayout(1, _layout(gl.num_warps(), ELEMENTS)))[:, None]


@gluon.jit
def copy_rows(stages: Stages, stage: Block, down: Block, starts: Pointer, live: Block, D: Const) -> None:
    """Starts to copy a row of boxes with `cp.async`. Rows that are not live become zeros."""
    for panel in gl.static_range(_panels(stages.buffers.shape, stages.full.shape)):
        d = panel * PANEL + gl.arange(0, PANEL, gl.SliceLayout(0, starts.type.layout))[None, :]
        cp_async(_box(stages, stage, down, panel, [starts.shape[0], PANEL]), starts + d, live & (d < D))


@gluon.jit
def arrive_after_copies(stages: Stages, stage: Block) -> None:
    async_copy.mbarrier_arrive(stages.full.index(stage))  # which holds the barrier until this thread's have landed
    sync_warps()
    mbarrier.arrive(stages.full.index(stage))


@gluon.jit
def await_copies() -> None:
    """A thread must not end with any under way."""
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _is_live(position: Block, span: Span) -> Block:
    return (position - span.start).to(gl.uint32) < (span.end - span.start).to(gl.uint32)


@gluon.jit
def _tma_pages(source: Source, position: Block, span: Span, limit: Block, TILE: Const) -> Block:
    """Of the runs at `position`. The TMA cannot leave out the slots of a page that may hold anything."""
    block, _, exists = locate(source, position.to(gl.uint32), position < span.end, TILE.page)
    is_whole = (position >= span.start) & (position + RUN <= span.end) & exists
    # Packed keys are one block, and their sequence is the index of its first.
    page = gl.where(is_whole, 0 if source.table is None else block.to(gl.int32), _NO_TMA)
    return gl.where((position >= span.end) & (position < limit), _ZEROS, page)


@gluon.jit
def stream_runs(
    stages: Stages,
    count: Block,
    source: Source,
    cache: Pointer,
    strides: Extents,
    descriptor: Pointer,
    span: Span,
    FIRST: Const,
    STEP: Const,
    D: Const,
    TILE: Const,
    ONCE: Const = False,
) -> Block:
    """For one warp: copies each STEP-th run of keys or values from the FIRST on, and returns the next block's count.

    `descriptor` is the cache `in_runs`. Each run is one arrival at its stage's barrier. With ONCE, L2 need not keep it.
    """
    RUNS: Const = TILE.keys // RUN
    PANELS: Const = _panels(stages.buffers.shape, stages.full.shape)
    blocks = gl.maximum(gl.cdiv(span.end - span.origin, TILE.keys), 1)
    run, position = gl.to_tensor(FIRST).to(gl.uint32), span.origin + FIRST * RUN
    limit, lane = span.origin + blocks * TILE.keys, threads(32)
    while position < limit:
        # Each lane looks up one run. While memory is busy, a trip to the table takes longer than a block's products.
        pages, taken = _tma_pages(source, position + lane * STEP * RUN, span, limit, TILE), gl.to_tensor(0)
        fence_async_shared()  # or Triton would put one in the loop
        page = gl.max(gl.where(lane == 0, pages, _NO_TMA), 0)
        while page != _NO_TMA:
            following = gl.max(gl.where(lane == taken + 1, pages, _NO_TMA), 0)
            offset = (
                source.sequence + position
                if source.table is None
                else (position.to(gl.uint32) % TILE.page).to(gl.int32)
            )
            stage = acquire(stages, count + (run // RUNS).to(gl.int32))
            mbarrier.expect(stages.full.index(stage), PANELS * descriptor.block_type.nbytes)
            begin_read_once(ONCE)
            for panel in gl.static_range(PANELS):
                box = _box(stages, stage, (run % RUNS).to(gl.int32), panel, [1, 1, RUN, PANEL])
                tma_load(
                    descriptor, [page, source.head.to(gl.int32), offset, panel * PANEL], stages.full.index(stage), box
                )
            end_read_once(ONCE)
            run, position, page, taken = run + STEP, position + STEP * RUN, following, taken + 1
        if (position < limit) & (taken < 32):
            edge_block, edge_offset, exists = locate(source, position, position < span.end, TILE.page)
            start = cache_entry(cache, strides, edge_block, edge_offset, source.head, 0)
            start, row = gl.where(exists, start, span.nan_row.to(cache.dtype)), row_indices(RUN)
            starts = start + row * gl.where(exists, strides[1], 0)
            edge_stage = acquire(stages, count + (run // RUNS).to(gl.int32))
            copy_rows(stages, edge_stage, (run % RUNS).to(gl.int32), starts, _is_live(position + row, span), D)
            arrive_after_copies(stages, edge_stage)
            run, position = run + STEP, position + STEP * RUN
    return count + blocks


@gluon.jit
def _load_codes(
    source: Source, cache: Pointer, strides: Extents, places: Extents, live: Block, span: Span, D: Const, WIDTH: Const
) -> Extents:
    """The words of a block of heads, and their scales."""
    block, offset, exists = places
    starts = cache_entry(cache, strides, block, offset, source.head, 0).to(gl.pointer_type(gl.int32))
    starts = gl.where(exists, starts, span.nan_row)
    word = gl.arange(0, WIDTH // 4, gl.SliceLayout(0, starts.type.layout))[None, :]
    return gl.load(starts + word, live & (word < D // 4), 0), gl.load(starts + D // 4, live, 0)


@gluon.jit
def _store_scaled(stages: Stages, count: Block, codes: Extents) -> Block:
    words, scales = codes
    stage = acquire(stages, count)
    buffer = stages.buffers.index(stage)
    heads = widen(words).reshape(buffer.shape)
    scales = scales.to(gl.float32, bitcast=True).reshape(buffer.shape[0])
    scales = gl.convert_layout(scales, gl.SliceLayout(1, heads.type.layout), assert_trivial=True)
    buffer.store((heads * scales[:, None]).to(buffer.dtype))
    return stage


@gluon.jit
def stream_codes(pipeline: Pipeline, count: Block, source: Source, span: Span, TILE: Const) -> Block:
    """For a warpgroup and an int8 cache. A block is scaled in registers while the next one's loads are under way."""
    position = span.origin + row_indices(TILE.keys, 2)
    places, live = locate(source, position.to(gl.uint32), position < span.end, TILE.page), _is_live(position, span)
    keys = _load_codes(source, source.k, source.k_strides, places, live, span, TILE.d, TILE.block_d)
    values = _load_codes(source, source.v, source.v_strides, places, live, span, TILE.dv, TILE.block_dv)
    position += TILE.keys
    places = locate(source, position.to(gl.uint32), position < span.end, TILE.page)
    for _ in range(span.origin, gl.maximum(span.end, span.origin + 1), TILE.keys):
        live = _is_live(position, span)
        next_keys = _load_codes(source, source.k, source.k_strides, places, live, span, TILE.d, TILE.block_d)
        next_values = _load_codes(source, source.v, source.v_strides, places, live, span, TILE.dv, TILE.block_dv)
        position += TILE.keys
        places = locate(source, position.to(gl.uint32), position < span.end, TILE.page)
        k_stage, v_stage = _store_scaled(pipeline.k, count, keys), _store_scaled(pipeline.v, count, values)
        fence_async_shared()  # which also waits for the loads
        sync_warps()
        mbarrier.arrive(pipeline.k.full.index(k_stage))
        mbarrier.arrive(pipeline.v.full.index(v_stage))
        keys, values, count = next_keys, next_values, count + 1
    return count
