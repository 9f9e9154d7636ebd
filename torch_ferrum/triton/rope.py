"""Rotary position embedding."""

from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, RopeOptions, Spec, bucket
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    begin,
    let_next_kernel_start,
    load_float,
    prefetch_vector,
    program,
    start_loads,
)
from torch_ferrum.triton.common.sums import row_sums
from torch_ferrum.triton.kv_cache import cache_entry, store_heads
from torch_ferrum.triton.runtime.launcher import Kernel

_BLOCK_ELEMENTS, _MOST_Q_BLOCKS = 1024, 4


@triton.jit
def load_pairs(heads: Pointer, live: Block, d: Block, norm: Pointer, D: Const, R: Const, INTERLEAVED: Const) -> Extents:
    """Elements `d` of `heads [n, 1]` and the partners that they turn with; then the norm's weights for both, if any."""
    partner = d ^ 1 if INTERLEAVED else (d + R // 2) % max(R, 1)
    pairs = (tl.load(heads + d, live & (d < D), 0.0), tl.load(heads + partner, live & (d < R), 0.0))
    if norm is not None:
        pairs += (tl.load(norm + d, d < D, 0.0), tl.load(norm + partner, d < R, 0.0))
    return pairs


@triton.jit
def load_turn(cos_sin: Pointer, position: Block, positions: Count, d: Block, R: Const, INTERLEAVED: Const) -> Extents:
    """The cosines and sines for elements `d`, and whether the table has the position."""
    known = (position >= 0) & (position < positions)
    table = cos_sin + position.to(tl.int64) * R + (d // 2 if INTERLEAVED else d % max(R // 2, 1))
    return tl.load(table, known & (d < R), 1.0), tl.load(table + R // 2, known & (d < R), 0.0), known


@triton.jit
def rotated(
    pairs: Extents, turn: Extents, d: Block, eps: Real, D: Const, R: Const, INTERLEAVED: Const, INVARIANT: Const = False
) -> Block:
    """The heads, normed and turned, in float32. NaN for a bad position."""
    own, partners = pairs[:2]
    x, other = own.to(tl.float32), partners.to(tl.float32)
    cos, sin, known = turn
    scale = tl.where(known, 1.0, float("nan"))
    if len(pairs) > 2:
        scale *= tl.rsqrt(row_sums(x * x, INVARIANT)[:, None] / D + eps)
        own_gain, partner_gain = pairs[2:]
        x, other = x * own_gain.to(tl.float32), other * partner_gain.to(tl.float32)
    leads = d % 2 == 0 if INTERLEAVED else d < R // 2
    return (x * cos + other * tl.where(leads, -sin, sin)) * scale


@triton.jit
def grown(q: Block, position: Block, growth: Real, step: Count) -> Block:
    """The queries, scaled for their position. `growth` may be None."""
    if growth is not None:
        q *= 1 + growth * tl.log((1 + position // step).to(tl.float32))
    return q


@triton.jit
def normed_values(v: Block, eps: Real, D: Const, V_NORM: Const, INVARIANT: Const) -> Block:
    """Past their end, the heads must hold zeros."""
    if V_NORM:
        x = v.to(tl.float32)
        v = (x * tl.rsqrt(row_sums(x * x, INVARIANT)[:, None] / D + eps)).to(v.dtype)
    return v


@triton.jit
def _qkv_append(
    q: Pointer,
    qkv: Pointer,
    positions: Pointer,
    cos_sin: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    slots: Pointer,
    q_norm: Pointer,
    k_norm: Pointer,
    strides: Extents,
    k_strides: Extents,
    v_strides: Extents,
    blocks: Count,
    table_rows: Count,
    eps: Real,
    q_growth: Real,
    q_growth_step: Count,
    HEADS: Const,
    KV_HEADS: Const,
    KV_PARTS: Const,
    V_NORM: Const,
    D: Const,
    R: Const,
    INTERLEAVED: Const,
    BLOCK_SIZE: Const,
    SHARES: Const,
    Q_BLOCKS: Const,
    BLOCK_H: Const,
    BLOCK_D: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """A program takes a block of one token's KV heads and Q_BLOCKS of its queries. `slots` may be None."""
    let_next_kernel_start(PDL)
    token, share = (tl.program_id(0) // SHARES).to(tl.int64), tl.program_id(0) % SHARES
    if PDL:  # the position and its angles would be two trips to memory. It may yet change, and is read again
        likely, lane = tl.load(positions + token, volatile=True).to(tl.int64), tl.arange(0, 128)
        prefetch_vector(cos_sin + likely * R, tl.where((likely >= 0) & (likely < table_rows), R, 0), lane)
        if slots is not None:
            prefetch_vector(slots + token, 1, lane)
    await_earlier_kernels(PDL)
    head, d = share * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    position, source, queries = tl.load(positions + token), qkv + token * strides[0] + head * strides[1], ()
    for first in tl.static_range(0, Q_BLOCKS * SHARES * BLOCK_H, SHARES * BLOCK_H):
        queries += (load_pairs(source + first * strides[1], first + head < HEADS, d, q_norm, D, R, INTERLEAVED),)
    if KV_PARTS:
        slot, live = token if slots is None else tl.load(slots + token).to(tl.int64), head < KV_HEADS
        keys = load_pairs(source + HEADS * strides[1], live, d, k_norm, D, R, INTERLEAVED)
        values = tl.load(source + (HEADS + (KV_PARTS - 1) * KV_HEADS) * strides[1] + d, live & (d < D), 0.0)
    # In the heads' shape, the angles get their layout, and nothing passes through shared memory.
    turn = load_turn(cos_sin + head * 0, position, table_rows, d, R, INTERLEAVED)
    start_loads(table_rows)

    if KV_PARTS:
        block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        live &= (slot >= 0) & (block < blocks)
        values = normed_values(values, eps, D, V_NORM, INVARIANT)
        store_heads(cache_entry(v_cache, v_strides, block, offset, head, 0), v_strides[3], values, live, d, D)
        new_keys = rotated(keys, turn, d, eps, D, R, INTERLEAVED, INVARIANT).to(values.dtype)
        store_heads(cache_entry(k_cache, k_strides, block, offset, head, 0), k_strides[3], new_keys, live, d, D)
    for at in tl.static_range(Q_BLOCKS):
        q_head = at * SHARES * BLOCK_H + head
        turned = rotated(queries[at], turn, d, eps, D, R, INTERLEAVED, INVARIANT)
        turned = grown(turned, position, q_growth, q_growth_step)
        tl.store(q + (token * HEADS + q_head) * D + d, turned, (q_head < HEADS) & (d < D))


def rope_arguments(options: RopeOptions) -> dict[str, Any]:
    constants = {"INTERLEAVED": options.interleaved, "KV_PARTS": options.kv_parts, "V_NORM": options.v_norm}
    growth = {"q_growth": options.q_growth or None, "q_growth_step": options.q_growth_step}
    return {"eps": options.eps, **growth, **constants}


def qkv_append(
    q: Spec,
    qkv: Spec,
    positions: Spec,
    cos_sin: Spec,
    k_cache: Spec,
    v_cache: Spec,
    slots: Spec | None,
    q_norm: Spec | None,
    k_norm: Spec | None,
    *scalars: Any,
) -> Launch:
    (tokens, heads, size), (blocks, block_size, kv_heads, _) = q.shape, k_cache.shape
    block = _BLOCK_ELEMENTS // bucket(size)
    shares = max(triton.cdiv(kv_heads, block), triton.cdiv(heads, _MOST_Q_BLOCKS * block))
    return Kernel(
        _qkv_append,
        tokens * shares,
        *(q, qkv, positions, cos_sin, k_cache, v_cache, slots, q_norm, k_norm),
        strides=qkv.strides[:2],
        k_strides=k_cache.strides,
        v_strides=v_cache.strides,
        blocks=blocks,
        table_rows=cos_sin.shape[0],
        **rope_arguments(RopeOptions(*scalars)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=size,
        R=cos_sin.shape[1],
        BLOCK_SIZE=block_size,
        SHARES=shares,
        Q_BLOCKS=triton.cdiv(heads, shares * block),
        BLOCK_H=block,
        BLOCK_D=bucket(size),
    )


def qk_norm_rope(
    q: Spec, k: Spec, v: Spec, qkv: Spec, positions: Spec, cos_sin: Spec, kv_heads: int, *options: Any
) -> Launch:
    """k and v are caches with a block for each token."""
    cache = Spec.dense((k.shape[0], 1, *k.shape[1:]), k.dtype, k.device)
    append = qkv_append(q, qkv, positions, cos_sin, cache, cache, None, *options)
    return lambda q, k, v, qkv, positions, cos_sin, *norms: append(q, qkv, positions, cos_sin, k, v, None, *norms)


@triton.jit
def _rotate_heads(
    out: Pointer, x: Pointer, stride: Extent, angles: Extents, HEADS: Const, HALF: Const, BLOCK_H: Const, BLOCK_D: Const
) -> None:
    """Those of one token."""
    cos_first, cos_second, sin_first, sin_second = angles
    d = tl.arange(0, BLOCK_D)[None, :]
    for start in tl.static_range(0, HEADS, BLOCK_H):
        head = start + tl.arange(0, BLOCK_H)[:, None]
        live, source = (head < HEADS) & (d < HALF), x + head.to(tl.int64) * stride + d
        first, second = load_float(source, live), load_float(source + HALF, live)
        tl.store(out + head * 2 * HALF + d, first * cos_first - second * sin_first, live)
        tl.store(out + head * 2 * HALF + HALF + d, second * cos_second + first * sin_second, live)


@triton.jit
def _rotate_halves(
    q_out: Pointer,
    k_out: Pointer,
    q: Pointer,
    k: Pointer,
    cos: Pointer,
    sin: Pointer,
    q_strides: Extents,
    k_strides: Extents,
    cos_strides: Extents,
    sin_strides: Extents,
    tokens: Count,
    HEADS: Const,
    KV_HEADS: Const,
    HALF: Const,
    BLOCK_H: Const,
    BLOCK_D: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    sequence, token, d = program() // tokens, program() % tokens, tl.arange(0, BLOCK_D)[None, :]
    cos += sequence * cos_strides[0] + token * cos_strides[2] + d
    sin += sequence * sin_strides[0] + token * sin_strides[2] + d
    live = d < HALF
    angles = load_float(cos, live), load_float(cos + HALF, live), load_float(sin, live), load_float(sin + HALF, live)
    q += sequence * q_strides[0] + token * q_strides[2]
    k += sequence * k_strides[0] + token * k_strides[2]
    _rotate_heads(q_out + program() * HEADS * 2 * HALF, q, q_strides[1], angles, HEADS, HALF, BLOCK_H, BLOCK_D)
    _rotate_heads(k_out + program() * KV_HEADS * 2 * HALF, k, k_strides[1], angles, KV_HEADS, HALF, BLOCK_H, BLOCK_D)


def rotate_halves(q_out: Spec, k_out: Spec, q: Spec, k: Spec, cos: Spec, sin: Spec) -> Launch:
    (batch, heads, tokens, size), given = q.shape, {"q": q, "k": k, "cos": cos, "sin": sin}
    strides: dict[str, Any] = {f"{name}_strides": x.broadcast_to(x.shape).strides[:3] for name, x in given.items()}
    block_d = bucket(size // 2)
    return Kernel(
        _rotate_halves,
        batch * tokens,
        *(q_out, k_out, *given.values()),
        **strides,
        tokens=tokens,
        HEADS=heads,
        KV_HEADS=k.shape[1],
        HALF=size // 2,
        BLOCK_H=min(1024 // block_d, bucket(heads)),
        BLOCK_D=block_d,
    )
