"""One token's pass over cached keys, in Gluon, for 16-bit floats.

Each warp takes 16 keys at a time from memory straight into the registers that the tensor cores read, and keeps its own
running softmax: the warps meet only at the end. Keys fill the instruction's 16 rows, and query heads its 8 columns.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from torch_ferrum.triton.attention.softmax import Scoring, State, finite, load_bias, modified, softmax_step
from torch_ferrum.triton.attention.tiles import Source, locate
from torch_ferrum.triton.common.language import INF, Block, Const, Extents, Pointer
from torch_ferrum.triton.common.warps import along, as_pairs, product_layout, threads, unpaired
from torch_ferrum.triton.kv_cache import cache_entry, widen

KEYS, HEADS = gl.constexpr(16), gl.constexpr(8)


class Pages(NamedTuple):
    """Each warp's first position in a step, and where `locate` finds it."""

    position: Block
    block: Block
    offset: Block
    exists: Block


class Loaded(NamedTuple):
    """A step's keys and values: their words, and in an int8 cache their scales."""

    pages: Pages
    k: Extents
    v: Extents


@gluon.constexpr_function
def _merge_layout(warps: int, size: int) -> gl.BlockedLayout:
    """Of `[warps, heads, size]`, with all warps' parts of an element in one thread."""
    return gl.BlockedLayout([warps, 1, size // 32], [1, 1, 32], [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _values_layout(warps: int, size: int, run: int) -> gl.DistributedLinearLayout:
    """Of `[warps, keys, words]`. A thread has the instruction's four keys, with eight values in each `run` of words."""
    further_runs = [[0, 0, 8 * run << bit] for bit in range((size // 64).bit_length() - 1)]
    registers = [*[[0, 0, 1], [0, 0, 2]][: run // 2], [0, 1, 0], [0, 8, 0], *further_runs]
    lanes = [[0, 2, 0], [0, 4, 0], [0, 0, run], [0, 0, 2 * run], [0, 0, 4 * run]]
    across = [[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [warps, 16, size // 8 * run])


@gluon.jit
def _swap_eights(block: Block) -> Block:
    """Transposes each 8 x 8 run along the last dimension. The instruction wants neighbours in different threads."""
    warps: Const = block.shape[0]
    rows: Const = block.shape[1]
    return block.reshape(warps, rows, block.shape[2] // 64, 8, 8).permute(0, 1, 2, 4, 3).reshape(block.shape)


@gluon.jit
def indices(TILE: Const, THREADS: Const) -> tuple[Block, ...]:
    """As `tiles.indices`. Values must be as wide as keys."""
    ROWS: Const = gl.SliceLayout(0, _merge_layout(gl.num_warps(), TILE.block_d))
    d = gl.arange(0, TILE.block_d, gl.SliceLayout(0, ROWS))[None, :]
    return gl.arange(0, TILE.rows, gl.SliceLayout(1, ROWS)), d, d, threads(THREADS)


@gluon.jit
def pages_at(source: Source, first: Block, end: Block, TILE: Const, EARLY: Const) -> Pages:
    """Of the step that holds position `first`."""
    position = first // KEYS * KEYS + along(gl.num_warps(), 0, product_layout(gl.num_warps())) * KEYS
    block, offset, exists = locate(source, position, position < end, TILE.page, EARLY)
    return Pages(position, block, offset, exists)


@gluon.jit
def _load(
    cache: Pointer, strides: Extents, head: Block, pages: Pages, start: Block, end: Block, TILE: Const, LAYOUT: Const
) -> Extents:
    PER_WORD: Const = 32 // cache.dtype.element_ty.primitive_bitwidth
    position, block, offset, exists = pages
    key, word = along(KEYS, 1, LAYOUT), along(TILE.block_d // PER_WORD, 2, LAYOUT)
    rows = gl.convert_layout(cache_entry(cache, strides, block, offset, head, 0), LAYOUT, assert_trivial=True)
    position = gl.convert_layout(gl.where(exists, position, end), LAYOUT, assert_trivial=True) + key
    rows, wanted = as_pairs(rows + key * strides[1]), (position >= start) & (position < end)
    loaded = (gl.load(rows + word, wanted & (word < TILE.d // PER_WORD), 0, eviction_policy="evict_first"),)
    return loaded if PER_WORD == 2 else (loaded[0], gl.load(rows + TILE.d // PER_WORD, wanted, 0))


@gluon.jit
def _floats(loaded: Extents, DTYPE: Const) -> Block:
    if len(loaded) == 1:
        return unpaired(loaded[0], DTYPE)
    else:
        codes = widen(loaded[0]).reshape(loaded[0].shape[0], KEYS, 4 * loaded[0].shape[2])
        scale = loaded[1].reshape(codes.shape[0], KEYS).to(gl.float32, bitcast=True)
        scale = gl.convert_layout(scale, gl.SliceLayout(2, codes.type.layout), assert_trivial=True)
        return (codes * scale[:, :, None]).to(DTYPE)


@gluon.jit
def _keys(source: Source, pages: Pages, start: Block, end: Block, TILE: Const) -> Extents:
    RUN: Const = source.k.dtype.element_ty.primitive_bitwidth // 4
    LAYOUT: Const = gl.DotOperandLayout(0, product_layout(gl.num_warps()), RUN)
    return _load(source.k, source.k_strides, source.head, pages, start, end, TILE, LAYOUT)


@gluon.jit
def _values(source: Source, pages: Pages, start: Block, end: Block, TILE: Const) -> Extents:
    LAYOUT: Const = _values_layout(gl.num_warps(), TILE.block_d, source.v.dtype.element_ty.primitive_bitwidth // 4)
    return _load(source.v, source.v_strides, source.head, pages, start, end, TILE, LAYOUT)


@gluon.jit
def first_step(source: Source, pages: Pages, start: Block, end: Block, TILE: Const) -> Loaded:
    """Starts the first loads, so that they arrive while the query is prepared."""
    return Loaded(pages, _keys(source, pages, start, end, TILE), _values(source, pages, start, end, TILE))


@gluon.jit
def attend(
    q: Extents,
    state: State,
    source: Source,
    start: Block,
    end: Block,
    loaded: Loaded,
    scoring: Scoring,
    TILE: Const,
    mask: Pointer = None,
) -> State:
    """As `tiles.attend`, for rows that see all the keys. A block must hold a multiple of 16 of those."""
    WARPS: Const = gl.num_warps()
    SIZE: Const = TILE.block_d
    DTYPE: Const = q[0].dtype
    PRODUCT: Const = product_layout(WARPS)
    QUERY: Const = gl.DotOperandLayout(1, PRODUCT, 8)
    query = gl.convert_layout(q[0].permute(1, 0), gl.SliceLayout(0, QUERY))[None, :, :]
    query = gl.broadcast(query, along(WARPS, 0, QUERY))[0]
    pages, keys, values = loaded
    sums = gl.zeros((WARPS, SIZE, HEADS), gl.float32, PRODUCT)
    row_max = gl.full((WARPS, HEADS), -INF, gl.float32, gl.SliceLayout(1, PRODUCT))
    row_sum = gl.zeros_like(row_max)
    if mask is not None:
        mask = gl.convert_layout(mask.permute(1, 0), gl.SliceLayout(0, PRODUCT))[None, :, :]
    following = pages_at(source, start + TILE.keys, end, TILE, False)
    for first in range(start // KEYS * KEYS, end, TILE.keys):
        position, exists = pages.position + along(KEYS, 1, PRODUCT), pages.exists
        bias = load_bias(mask + position, position < end) if mask is not None else None
        rows = gl.convert_layout(_floats(keys, DTYPE), gl.DotOperandLayout(0, PRODUCT, 8), assert_trivial=True)
        scores = mma_v2(rows, query, gl.zeros((WARPS, KEYS, HEADS), gl.float32, PRODUCT))
        scores, factor = modified(scores, scoring, bias)
        scores = gl.where((position >= start) & (position < end), gl.where(exists, scores, float("nan")), -INF)
        pages, following = following, pages_at(source, first + 2 * TILE.keys, end, TILE, False)
        keys = _keys(source, pages, start, end, TILE)
        weights, decay, row_max, row_sum = softmax_step(scores, factor, row_max, row_sum)
        weights = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(1, PRODUCT, 2))
        turned = _swap_eights(_floats(values, DTYPE)).permute(0, 2, 1)
        turned = gl.convert_layout(turned, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
        sums = mma_v2(turned, weights, sums * decay[:, None, :])
        values = _values(source, pages, start, end, TILE)
    return _across_warps(state, _swap_eights(sums.permute(0, 2, 1)), row_max, row_sum)


@gluon.jit
def _across_warps(state: State, sums: Block, maxes: Block, row_sums: Block) -> State:
    """Adds each warp's part to the state."""
    values, row_max, row_sum = state
    MERGE: Const = _merge_layout(sums.shape[0], sums.shape[2])
    PLAIN: Const = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    ROW: Const = row_max.type.layout
    # Stored first, these share the one barrier that the sums need.
    shared_maxes = gl.allocate_shared_memory(gl.float32, maxes.shape, PLAIN, maxes)
    shared_row_sums = gl.allocate_shared_memory(gl.float32, maxes.shape, PLAIN, row_sums)
    sums = gl.convert_layout(sums, MERGE)
    maxes, row_sums = shared_maxes.load(gl.SliceLayout(2, MERGE)), shared_row_sums.load(gl.SliceLayout(2, MERGE))
    higher = gl.maximum(gl.convert_layout(row_max, gl.SliceLayout(0, maxes.type.layout)), gl.max(maxes, 0))
    weights = gl.exp2(maxes - finite(higher)[None, :])
    decay = gl.exp2(row_max - gl.convert_layout(finite(higher), ROW))
    row_sum = row_sum * decay + gl.convert_layout(gl.sum(row_sums * weights, 0), ROW)
    values = values * decay[:, None] + gl.sum(sums * weights[:, :, None], 0)
    return State(values, gl.convert_layout(higher, ROW), row_sum)
