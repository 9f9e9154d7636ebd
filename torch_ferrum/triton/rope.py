"""Rotary position embedding."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer, Real, begin, program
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
def rotated(pairs: Extents, turn: Extents, d: Block, eps: Real, D: Const, R: Const, INTERLEAVED: Const) -> Block:
    """The heads, normed and turned, in float32. NaN for a bad position."""
    own, partners = pairs[:2]
    x, other = own.to(tl.float32), partners.to(tl.float32)
    cos, sin, known = turn
    scale = tl.where(known, 1.0, float("nan"))
    if len(pairs) > 2:
        scale *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / D + eps)
        own_gain, partner_gain = pairs[2:]
        x, other = x * own_gain.to(tl.float32), other * partner_gain.to(tl.float32)
    leads = d % 2 == 0 if INTERLEAVED else d < R // 2
    return (x * cos + other * tl.where(leads, -sin, sin)) * scale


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
    HEADS: Const,
    KV_HEADS: Const,
    D: Const,
    R: Const,
    INTERLEAVED: Const,
    BLOCK_H: Const,
    BLOCK_D: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    q_blocks: Const = (HEADS + BLOCK_H - 1) // BLOCK_H
    blocks: Const = q_blocks + (KV_HEADS + BLOCK_H - 1) // BLOCK_H
    token, block = program() // blocks, program() % blocks
    head, d = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    turn = load_turn(cos_sin, tl.load(positions + token), table_rows, d, R, INTERLEAVED)
    qkv += token * strides[0]
    if block < q_blocks:
        q_head = block * BLOCK_H + head
        source, live = qkv + q_head * strides[1], q_head < HEADS
        turned = rotated(load_pairs(source, live, d, q_norm, D, R, INTERLEAVED), turn, d, eps, D, R, INTERLEAVED)
        tl.store(q + (token * HEADS + q_head) * D + d, turned, live & (d < D))
    else:
        kv_head = (block - q_blocks) * BLOCK_H + head
        source, live = qkv + (HEADS + kv_head) * strides[1], kv_head < KV_HEADS
        turned = rotated(load_pairs(source, live, d, k_norm, D, R, INTERLEAVED), turn, d, eps, D, R, INTERLEAVED)
        values = tl.load(source + KV_HEADS * strides[1] + d, live & (d < D))
        target = (token * KV_HEADS + kv_head) * D + d
        tl.store(k + target, turned, live & (d < D))
        tl.store(v + target, values, live & (d < D))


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
    eps: float,
    interleaved: bool,
) -> Launch:
    tokens, heads, size = q.shape
    block = 1024 // bucket(size)
    return Kernel(
        _qk_norm_rope,
        tokens * (triton.cdiv(heads, block) + triton.cdiv(kv_heads, block)),
        *(q, k, v, qkv, positions, cos_sin, q_norm, k_norm),
        strides=qkv.strides[:2],
        table_rows=cos_sin.shape[0],
        eps=eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=size,
        R=cos_sin.shape[1],
        INTERLEAVED=interleaved,
        BLOCK_H=block,
        BLOCK_D=bucket(size),
    )
