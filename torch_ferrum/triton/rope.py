"""Rotary position embedding."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.kernel import Kernel
from torch_ferrum.triton.language import (
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    Real,
    begin,
    load_float,
    program,
)


@triton.jit
def load_rotated(
    heads: Pointer,
    live: Block,
    d: Block,
    norm: Pointer,
    cos_sin: Pointer,
    position: Block,
    positions: Count,
    eps: Real,
    D: Const,
    R: Const,
    INTERLEAVED: Const,
) -> Block:
    """Loads elements `d` of `heads [n, 1]`, normed and turned to `position`, in float32. NaN for a bad position."""
    known = (position >= 0) & (position < positions)
    x = load_float(heads + d, live & (d < D))
    scale = tl.where(known, 1.0, float("nan"))
    if norm is not None:
        scale *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / D + eps)
        x *= load_float(norm + d, d < D)
    if R > 0:
        if INTERLEAVED:
            partner, angle, leads = d ^ 1, d // 2, d % 2 == 0
        else:
            partner, angle, leads = (d + R // 2) % R, d % (R // 2), d < R // 2
        other = load_float(heads + partner, live & (d < R))
        if norm is not None:
            other *= load_float(norm + partner, d < R)
        table = cos_sin + position.to(tl.int64) * R + angle
        cos, sin = tl.load(table, known & (d < R), 1.0), tl.load(table + R // 2, known & (d < R), 0.0)
        x = x * cos + other * tl.where(leads, -sin, sin)
    return x * scale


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
    position = tl.load(positions + token)
    qkv += token * strides[0]
    if block < q_blocks:
        q_head = block * BLOCK_H + head
        source, live = qkv + q_head * strides[1], q_head < HEADS
        turned = load_rotated(source, live, d, q_norm, cos_sin, position, table_rows, eps, D, R, INTERLEAVED)
        tl.store(q + (token * HEADS + q_head) * D + d, turned, live & (d < D))
    else:
        kv_head = (block - q_blocks) * BLOCK_H + head
        source, live = qkv + (HEADS + kv_head) * strides[1], kv_head < KV_HEADS
        turned = load_rotated(source, live, d, k_norm, cos_sin, position, table_rows, eps, D, R, INTERLEAVED)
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
