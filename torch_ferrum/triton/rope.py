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
    begin,
    load_float,
    program,
)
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
