"""One token's pass over cached keys, in Gluon, for 16-bit floats.

Each warp takes 16 keys at a time from memory straight into the registers that the tensor cores read, and keeps its own
running softmax: the warps meet only at the end. Keys fill the instruction's 16 rows, and query heads its 8 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from torch_ferrum.triton.attention.online_softmax import fold, mask_in_bits
from torch_ferrum.triton.common.language import INF, Block, Const, Extents, Pointer, Real
from torch_ferrum.triton.common.sequences import place
from torch_ferrum.triton.common.warps import along, as_pairs, product_layout, threads, unpaired
from torch_ferrum.triton.kv_cache import cache_entry, widen

KEYS, HEADS = gl.constexpr(16), gl.constexpr(8)


@gluon.constexpr_function
def _merge_layout(warps: int, size: int) -> gl.BlockedLayout:
    """Of `[warps, heads, size]`, with all warps' parts of an element in one thread."""
    return gl.BlockedLayout([warps, 1, size // 32], [1, 1, 32], [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _values_layout(warps: int, size: int, run: int) -> gl.DistributedLinearLayout:
    """Of `[warps, keys, words]`. A thread has the instruction's four keys, with eight values in each `run` of words."""
    registers = [[0, 0, 1], [0, 0, 2]][: run // 2] + [[0, 1, 0], [0, 8, 0]] + [[0, 0, 8 * run]] * (size > 64)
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
def indices(BLOCK_M: Const, BLOCK_D: Const, THREADS: Const) -> tuple[Block, Block, Block]:
    ROWS: Const = gl.SliceLayout(0, _merge_layout(gl.num_warps(), BLOCK_D))
    lane = threads(THREADS)
    return gl.arange(0, BLOCK_M, gl.SliceLayout(1, ROWS)), gl.arange(0, BLOCK_D, gl.SliceLayout(0, ROWS))[None, :], lane


@gluon.jit
def pages_at(source: Extents, first: Block, end: Block, BLOCK_SIZE: Const, EARLY: Const) -> tuple[Block, ...]:
    """Each warp's first position in the step that holds `first`, and its `place`."""
    position = first // KEYS * KEYS + along(gl.num_warps(), 0, product_layout(gl.num_warps())) * KEYS
    if source[5] is None:
        block, offset, exists = position * 0 + source[6], position.to(gl.int64), position < end
    else:
        block, offset, exists = place(source[5], position, position < end, source[6], BLOCK_SIZE, EARLY)
    return position, block, offset, exists


@gluon.jit
def _load(
    cache: Pointer, strides: Extents, head: Block, pages: Extents, span: Extents, D: Const, SIZE: Const, LAYOUT: Const
) -> Extents:
    """The words of the heads, and in an int8 cache their scales."""
    PER_WORD: Const = 32 // cache.dtype.element_ty.primitive_bitwidth
    position, block, offset, exists = pages
    key, word = along(KEYS, 1, LAYOUT), along(SIZE // PER_WORD, 2, LAYOUT)
    rows = gl.convert_layout(cache_entry(cache, strides, block, offset, head, 0), LAYOUT, assert_trivial=True)
    position = gl.convert_layout(gl.where(exists, position, span[1]), LAYOUT, assert_trivial=True) + key
    rows, wanted = as_pairs(rows + key * strides[1]), (position >= span[0]) & (position < span[1])
    loaded = (gl.load(rows + word, wanted & (word < D // PER_WORD), 0, eviction_policy="evict_first"),)
    return loaded if PER_WORD == 2 else (loaded[0], gl.load(rows + D // PER_WORD, wanted, 0))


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
def _keys(source: Extents, pages: Extents, span: Extents, D: Const, SIZE: Const) -> Extents:
    LAYOUT: Const = gl.DotOperandLayout(
        0, product_layout(gl.num_warps()), source[0].dtype.element_ty.primitive_bitwidth // 4
    )
    return _load(source[0], source[2], source[4], pages, span, D, SIZE, LAYOUT)


@gluon.jit
def _values(source: Extents, pages: Extents, span: Extents, D: Const, SIZE: Const) -> Extents:
    LAYOUT: Const = _values_layout(gl.num_warps(), SIZE, source[1].dtype.element_ty.primitive_bitwidth // 4)
    return _load(source[1], source[3], source[4], pages, span, D, SIZE, LAYOUT)


@gluon.jit
def first_step(source: Extents, pages: Extents, span: Extents, D: Const, BLOCK_D: Const) -> Extents:
    """Starts the first loads, so that they arrive while the query is prepared."""
    return pages, _keys(source, pages, span, D, BLOCK_D), _values(source, pages, span, D, BLOCK_D)


@gluon.jit
def attend(
    q: Block,
    state: Extents,
    source: Extents,
    start: Block,
    end: Block,
    loaded: Extents,
    scale: Real,
    D: Const,
    BLOCK_SIZE: Const,
    BLOCK_N: Const,
    PRECISION: Const,
    mask: Pointer = None,
) -> tuple[Block, Block, Block]:
    """As `online_softmax.attend`. A block must hold a multiple of 16 keys."""
    WARPS: Const = gl.num_warps()
    SIZE: Const = q.shape[1]
    PRODUCT: Const = product_layout(WARPS)
    QUERY: Const = gl.DotOperandLayout(1, PRODUCT, 8)
    query = gl.convert_layout(q.permute(1, 0), gl.SliceLayout(0, QUERY))[None, :, :]
    query = gl.broadcast(query, along(WARPS, 0, QUERY))[0]
    pages, keys, values = loaded
    sums = gl.zeros((WARPS, SIZE, HEADS), gl.float32, PRODUCT)
    peak = gl.full((WARPS, HEADS), -INF, gl.float32, gl.SliceLayout(1, PRODUCT))
    total = gl.zeros_like(peak)
    if mask is not None:
        mask = gl.convert_layout(mask.permute(1, 0), gl.SliceLayout(0, PRODUCT))[None, :, :]
    following = pages_at(source, start + BLOCK_N, end, BLOCK_SIZE, False)
    for first in range(start // KEYS * KEYS, end, BLOCK_N):
        position, exists = pages[0] + along(KEYS, 1, PRODUCT), pages[3]
        added = mask_in_bits(mask + position, position < end) if mask is not None else None
        rows = gl.convert_layout(_floats(keys, q.dtype), gl.DotOperandLayout(0, PRODUCT, 8), assert_trivial=True)
        scores = mma_v2(rows, query, gl.zeros((WARPS, KEYS, HEADS), gl.float32, PRODUCT))
        if mask is not None:
            scores = scores * scale + added
        scores = gl.where((position >= start) & (position < end), gl.where(exists, scores, float("nan")), -INF)
        pages, following = following, pages_at(source, first + 2 * BLOCK_N, end, BLOCK_SIZE, False)
        keys = _keys(source, pages, (start, end), D, SIZE)
        weights, decay, peak, total = fold(scores, peak, total, scale if mask is None else 1.0)
        weights = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(1, PRODUCT, 2))
        turned = _swap_eights(_floats(values, q.dtype)).permute(0, 2, 1)
        turned = gl.convert_layout(turned, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
        sums = mma_v2(turned, weights, sums * decay[:, None, :])
        values = _values(source, pages, (start, end), D, SIZE)
    return _merged(state, _swap_eights(sums.permute(0, 2, 1)), peak, total)


@gluon.jit
def _merged(state: Extents, sums: Block, peaks: Block, totals: Block) -> tuple[Block, Block, Block]:
    """Adds each warp's part to the state."""
    values, peak, total = state
    MERGE: Const = _merge_layout(sums.shape[0], sums.shape[2])
    PLAIN: Const = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    # Stored first, these share the one barrier that the sums need.
    shared_peaks = gl.allocate_shared_memory(gl.float32, peaks.shape, PLAIN, peaks)
    shared_totals = gl.allocate_shared_memory(gl.float32, peaks.shape, PLAIN, totals)
    sums = gl.convert_layout(sums, MERGE)
    peaks, totals = shared_peaks.load(gl.SliceLayout(2, MERGE)), shared_totals.load(gl.SliceLayout(2, MERGE))
    higher = gl.maximum(gl.convert_layout(peak, gl.SliceLayout(0, peaks.type.layout)), gl.max(peaks, 0))
    base = gl.where(higher == -INF, 0.0, higher)
    weights = gl.exp2(peaks - base[None, :])
    decay = gl.exp2(peak - gl.convert_layout(base, peak.type.layout))
    total = total * decay + gl.convert_layout(gl.sum(totals * weights, 0), peak.type.layout)
    values = values * decay[:, None] + gl.sum(sums * weights[:, :, None], 0)
    return values, gl.convert_layout(higher, peak.type.layout), total
