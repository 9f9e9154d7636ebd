"""Writes to a paged KV cache."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.quant.heads import LARGEST_CODE
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Extents, Pointer, begin, tile
from torch_ferrum.triton.runtime.launcher import Kernel, tiling

_LARGEST = tl.constexpr(float(LARGEST_CODE))


@triton.jit
def cache_entry(cache: Pointer, strides: Extents, block: Block, offset: Block, head: Block, d: Block) -> Pointer:
    return cache + head * strides[2] + (block.to(tl.int64) * strides[0] + offset * strides[1]) + d * strides[3]


@triton.jit
def widen(words: Block) -> Block:
    """Each word's four codes along two new axes. A byte put under the exponent of 2 ** 23 needs no conversion."""
    words ^= -0x7F7F7F80
    codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 255 | 0x4B000000
    return codes.to(tl.float32, bitcast=True) - (2.0**23 + 128)


@triton.jit
def load_heads(rows: Pointer, step: Extent, live: Block, d: Block, D: Const, DTYPE: Const) -> Block:
    """From the starts of heads in a cache. Those in an int8 cache are as quant/heads.py describes them."""
    if rows.dtype.element_ty == tl.int8:
        rows, word = rows.to(tl.pointer_type(tl.int32)), tl.arange(0, d.shape[1] // 4)[None, :]
        words, scale = tl.load(rows + word, live & (word < D // 4), 0), tl.load(rows + D // 4, live, 0)
        return (widen(words).reshape(rows.shape[0], d.shape[1]) * scale.to(tl.float32, bitcast=True)).to(DTYPE)
    else:
        return tl.load(rows + d * step, live & (d < D), 0.0)


@triton.jit
def _round(heads: Block) -> tuple[Block, Block]:
    """Codes and scales. Past their end, the heads must hold zeros."""
    values = heads.to(tl.float32)
    scale = tl.div_rn(tl.max(tl.abs(values), 1), _LARGEST) + tl.sum(values * 0, 1)
    steps = tl.div_rn(tl.where(scale[:, None] > 0, values, 0.0), tl.where(scale > 0, scale, 1.0)[:, None])
    # Adding 1.5 * 2 ** 23 rounds, and leaves the integer in the low bits.
    return (tl.clamp(steps, -_LARGEST, _LARGEST) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), scale[:, None]


@triton.jit
def as_cached(heads: Block, cache: Pointer) -> Block:
    """What `load_heads` will give for them."""
    if cache.dtype.element_ty == tl.int8:
        codes, scale = _round(heads)
        heads = (codes * scale).to(heads.dtype)
    return heads


@triton.jit
def store_heads(rows: Pointer, step: Extent, heads: Block, live: Block, d: Block, size: Extent) -> None:
    if rows.dtype.element_ty == tl.int8:
        heads, scale = _round(tl.where(d < size, heads, 0.0))
        tl.store((rows + size + d * 0).to(tl.pointer_type(tl.float32)), scale, live & (d == 0))
    tl.store(rows + d * step, heads, live & (d < size))


@triton.jit
def _kv_cache_append(
    k: Pointer,
    v: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    slots: Pointer,
    rows: Count,
    width: Extent,
    v_width: Extent,
    blocks: Count,
    k_strides: Extents,
    v_strides: Extents,
    k_cache_strides: Extents,
    v_cache_strides: Extents,
    KV_HEADS: Const,
    BLOCK_SIZE: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, d, inside = tile(rows, width, ROWS, COLUMNS)
    token, head = row // KV_HEADS, row % KV_HEADS
    slot = tl.load(slots + token, row < rows, -1).to(tl.int64)
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    keys = tl.load(k + token * k_strides[0] + head * k_strides[1] + d, inside)
    values = tl.load(v + token * v_strides[0] + head * v_strides[1] + d, inside & (d < v_width))
    live = (slot >= 0) & (block < blocks)
    store_heads(cache_entry(k_cache, k_cache_strides, block, offset, head, 0), k_cache_strides[3], keys, live, d, width)
    store_heads(
        cache_entry(v_cache, v_cache_strides, block, offset, head, 0), v_cache_strides[3], values, live, d, v_width
    )


def kv_cache_append(k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> Launch:
    tokens, kv_heads, size = k.shape
    programs, cut = tiling(tokens * kv_heads, size, elements=1024)
    return Kernel(
        _kv_cache_append,
        programs,
        *(k, v, k_cache, v_cache, slots),
        v_width=v.shape[2],
        blocks=k_cache.shape[0],
        k_strides=k.strides[:2],
        v_strides=v.strides[:2],
        k_cache_strides=k_cache.strides,
        v_cache_strides=v_cache.strides,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=k_cache.shape[1],
        **cut,
    )
