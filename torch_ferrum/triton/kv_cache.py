"""Writes to a paged KV cache."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.kernel import Kernel, tiling
from torch_ferrum.triton.language import Block, Const, Count, Extent, Extents, Pointer, begin, tile


@triton.jit
def cache_entry(cache: Pointer, strides: Extents, block: Block, offset: Block, head: Block, d: Block) -> Pointer:
    return cache + head * strides[2] + (block.to(tl.int64) * strides[0] + offset * strides[1]) + d * strides[3]


@triton.jit
def _kv_cache_append(
    k: Pointer,
    v: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    slots: Pointer,
    rows: Count,
    width: Extent,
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
    values = tl.load(v + token * v_strides[0] + head * v_strides[1] + d, inside)
    inside &= (slot >= 0) & (block < blocks)
    tl.store(cache_entry(k_cache, k_cache_strides, block, offset, head, d), keys, inside)
    tl.store(cache_entry(v_cache, v_cache_strides, block, offset, head, d), values, inside)


def kv_cache_append(k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> Launch:
    tokens, kv_heads, size = k.shape
    programs, cut = tiling(tokens * kv_heads, size, elements=1024)
    return Kernel(
        _kv_cache_append,
        programs,
        *(k, v, k_cache, v_cache, slots),
        blocks=k_cache.shape[0],
        k_strides=k.strides[:2],
        v_strides=v.strides[:2],
        k_cache_strides=k_cache.strides,
        v_cache_strides=v_cache.strides,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=k_cache.shape[1],
        **cut,
    )
