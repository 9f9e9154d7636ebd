"""One token's pass over cached keys, in Gluon, for 16-bit floats.

Each warp takes 16 keys at a time from memory straight into the registers that the tensor cores read, and keeps its own
running softmax: the warps meet only at the end. Keys fill the instruction's 16 rows, and query heads its 8 columns.

A head that is too wide for one warp's registers is cut into parts. Neighbouring warps then form a team, which takes the
same keys and adds up its scores in each step.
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
def _merge_layout(teams: int, warps: int, size: int) -> gl.BlockedLayout:
    """Of `[teams, heads, size]`, with all teams' shares of an element in one thread."""
    return gl.BlockedLayout([teams, 1, size // 32], [1, 1, 32], [1, warps, 1], [2, 1, 0])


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
    TEAMS: Const = gl.num_warps() // TILE.team
    ROWS: Const = gl.SliceLayout(0, _merge_layout(TEAMS, gl.num_warps(), TILE.block_d))
    d = gl.arange(0, TILE.block_d, gl.SliceLayout(0, ROWS))[None, :]
    return gl.arange(0, TILE.rows, gl.SliceLayout(1, ROWS)), d, d, threads(THREADS)


@gluon.jit
def pages_at(source: Source, first: Block, end: Block, TILE: Const, EARLY: Const) -> Pages:
    """Of the step that holds position `first`."""
    team = along(gl.num_warps(), 0, product_layout(gl.num_warps())) // TILE.team
    position = first // KEYS * KEYS + team * KEYS
    block, offset, exists = locate(source, position, position < end, TILE.page, EARLY)
    return Pages(position, block, offset, exists)


@gluon.jit
def _load(
    cache: Pointer, strides: Extents, head: Block, pages: Pages, start: Block, end: Block, TILE: Const, LAYOUT: Const
) -> Extents:
    PER_WORD: Const = 32 // cache.dtype.element_ty.primitive_bitwidth
    position, block, offset, exists = pages
    TEAM: Const = TILE.team
    WORDS: Const = TILE.block_d // PER_WORD // TEAM
    key, word = along(KEYS, 1, LAYOUT), along(WORDS, 2, LAYOUT)
    if TEAM > 1:
        word += along(gl.num_warps(), 0, LAYOUT) % TEAM * WORDS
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
    SIZE: Const = TILE.block_d // TILE.team
    LAYOUT: Const = _values_layout(gl.num_warps(), SIZE, source.v.dtype.element_ty.primitive_bitwidth // 4)
    return _load(source.v, source.v_strides, source.head, pages, start, end, TILE, LAYOUT)


@gluon.jit
def first_step(source: Source, pages: Pages, start: Block, end: Block, TILE: Const) -> Loaded:
    """Starts the first loads, so that they arrive while the query is prepared."""
    return Loaded(pages, _keys(source, pages, start, end, TILE), _values(source, pages, start, end, TILE))


@gluon.jit
def own_columns(q: Block, TEAM: Const, LAYOUT: Const) -> Block:
    """From `[heads, size]`, each warp's `[columns, heads]`."""
    SIZE: Const = q.shape[1] // TEAM
    warp, own = along(gl.num_warps(), 0, LAYOUT), None
    for member in gl.static_range(TEAM):
        part = q
        if TEAM > 1:
            d = gl.arange(0, q.shape[1], gl.SliceLayout(0, q.type.layout))[None, :]
            part = gl.sum(gl.where(d // SIZE == member, q.to(gl.float32), 0.0).reshape(HEADS, TEAM, SIZE), 1)
        part = gl.convert_layout(part.to(q.dtype).permute(1, 0), gl.SliceLayout(0, LAYOUT))[None, :, :]
        own = gl.where(warp % TEAM == member, part, own) if member else gl.broadcast(part, warp)[0]
    return own


@gluon.jit
def _summed_in_teams(scores: Block, TEAM: Const) -> Block:
    if TEAM > 1:
        parts = scores.reshape(scores.shape[0] // TEAM, TEAM, KEYS, HEADS)
        total = gl.broadcast(gl.sum(parts, 1)[:, None, :, :], parts)[0]
        scores = gl.convert_layout(total.reshape(scores.shape), scores.type.layout, assert_trivial=True)
    return scores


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
    TEAM: Const = TILE.team
    SIZE: Const = TILE.block_d // TEAM
    STEP: Const = KEYS * WARPS // TEAM
    DTYPE: Const = q[0].dtype
    PRODUCT: Const = product_layout(WARPS)
    query = own_columns(q[0], TEAM, gl.DotOperandLayout(1, PRODUCT, 8))
    pages, keys, values = loaded
    sums = gl.zeros((WARPS, SIZE, HEADS), gl.float32, PRODUCT)
    row_max = gl.full((WARPS, HEADS), -INF, gl.float32, gl.SliceLayout(1, PRODUCT))
    row_sum = gl.zeros_like(row_max)
    if mask is not None:
        mask = gl.convert_layout(mask.permute(1, 0), gl.SliceLayout(0, PRODUCT))[None, :, :]
    following = pages_at(source, start + STEP, end, TILE, False)
    for first in range(start // KEYS * KEYS, end, STEP):
        position, exists = pages.position + along(KEYS, 1, PRODUCT), pages.exists
        bias = load_bias(mask + position, position < end) if mask is not None else None
        rows = gl.convert_layout(_floats(keys, DTYPE), gl.DotOperandLayout(0, PRODUCT, 8), assert_trivial=True)
        scores = mma_v2(rows, query, gl.zeros((WARPS, KEYS, HEADS), gl.float32, PRODUCT))
        pages, following = following, pages_at(source, first + 2 * STEP, end, TILE, False)
        keys = _keys(source, pages, start, end, TILE)
        scores, factor = modified(_summed_in_teams(scores, TEAM), scoring, bias)
        scores = gl.where((position >= start) & (position < end), gl.where(exists, scores, float("nan")), -INF)
        weights, decay, row_max, row_sum = softmax_step(scores, factor, row_max, row_sum)
        weights = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(1, PRODUCT, 2))
        turned = _swap_eights(_floats(values, DTYPE)).permute(0, 2, 1)
        turned = gl.convert_layout(turned, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
        sums = mma_v2(turned, weights, sums * decay[:, None, :])
        values = _values(source, pages, start, end, TILE)
    sums = _swap_eights(sums.permute(0, 2, 1))
    if TEAM > 1:  # a team's members have the same row max and row sum
        TEAMS: Const = WARPS // TEAM
        sums = sums.reshape(TEAMS, TEAM, HEADS, SIZE).permute(0, 2, 1, 3).reshape(TEAMS, HEADS, TILE.block_d)
        row_max = gl.max(row_max.reshape(TEAMS, TEAM, HEADS), 1)
        row_sum = gl.sum(row_sum.reshape(TEAMS, TEAM, HEADS), 1) / TEAM
    return across_teams(state, sums, row_max, row_sum)


@gluon.jit
def across_teams(state: State, sums: Block, maxes: Block, row_sums: Block) -> State:
    """Adds each team's share to the state."""
    values, row_max, row_sum = state
    MERGE: Const = _merge_layout(sums.shape[0], gl.num_warps(), sums.shape[2])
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
