"""Rotary position embedding."""

from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, RopeOptions, Spec, bucket
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer, Real, begin, program
from torch_ferrum.triton.common.sums import row_sums
from torch_ferrum.triton.runtime.launcher import Kernel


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
def _qk_norm_rope(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    qkv: Pointer,
    positions: Pointer,
    cos_sin: Pointer,
    q_norm: Pointer,
    k_norm: Pointer,
    strides: Extents,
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
    BLOCK_H: Const,
    BLOCK_D: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    q_blocks: Const = (HEADS + BLOCK_H - 1) // BLOCK_H
    blocks: Const = q_blocks + (KV_HEADS + BLOCK_H - 1) // BLOCK_H
    token, block = program() // blocks, program() % blocks
    head, d = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(positions + token)
    turn = load_turn(cos_sin, position, table_rows, d, R, INTERLEAVED)
    qkv += token * strides[0]
    if block < q_blocks:
        q_head = block * BLOCK_H + head
        source, live = qkv + q_head * strides[1], q_head < HEADS
        queries = load_pairs(source, live, d, q_norm, D, R, INTERLEAVED)
        turned = rotated(queries, turn, d, eps, D, R, INTERLEAVED, INVARIANT)
        tl.store(q + (token * HEADS + q_head) * D + d, grown(turned, position, q_growth, q_growth_step), live & (d < D))
    else:
        kv_head = (block - q_blocks) * BLOCK_H + head
        source, live = qkv + (HEADS + kv_head) * strides[1], kv_head < KV_HEADS
        keys = load_pairs(source, live, d, k_norm, D, R, INTERLEAVED)
        turned = rotated(keys, turn, d, eps, D, R, INTERLEAVED, INVARIANT)
        values = tl.load(source + (KV_PARTS - 1) * KV_HEADS * strides[1] + d, live & (d < D), 0.0)
        target = (token * KV_HEADS + kv_head) * D + d
        tl.store(k + target, turned, live & (d < D))
        tl.store(v + target, normed_values(values, eps, D, V_NORM, INVARIANT), live & (d < D))


def rope_arguments(options: RopeOptions) -> dict[str, Any]:
    constants = {"INTERLEAVED": options.interleaved, "KV_PARTS": options.kv_parts, "V_NORM": options.v_norm}
    growth = {"q_growth": options.q_growth or None, "q_growth_step": options.q_growth_step}
    return {"eps": options.eps, **growth, **constants}


def qk_norm_rope(
    q: Spec,
    k: Spec,
    v: Spec,
    qkv: Spec,
    positions: Spec,
    cos_sin: Spec,
    kv_heads: int,
    q_norm: Spec | None,
    k_norm: Spec | None,
    *scalars: Any,
) -> Launch:
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    block = 1024 // bucket(size)
    return Kernel(
        _qk_norm_rope,
        tokens * (triton.cdiv(heads, block) + triton.cdiv(kv_heads, block)),
        *(q, k, v, qkv, positions, cos_sin, q_norm, k_norm),
        strides=qkv.strides[:2],
        table_rows=cos_sin.shape[0],
        **rope_arguments(RopeOptions(*scalars)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=size,
        R=cos_sin.shape[1],
        BLOCK_H=block,
        BLOCK_D=bucket(size),
    )
