"""The steps around attention in MLA."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    load_float,
    prefetch_lines,
    prefetch_vector,
    program,
    start_loads,
    widened,
)
from torch_ferrum.triton.common.sums import block_sum
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.rope import load_pairs, load_turn, rotated
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, at_matmul_precision

_FEW_TOKENS = 64
_VECTOR_TOKENS, _VECTOR_K, _VECTOR_WARPS = 4, 512, 2
_APPENDED_HEADS = 4


@gluon.constexpr_function
def _sums_within_warps(by_rows: bool, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8] if by_rows else [8, 4], [2, 16], [warps, 1], [1, 0] if by_rows else [0, 1])


@gluon.jit
def _head_gemv(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    tokens: Count,
    x_strides: Extents,
    weight_strides: Extents,
    H: Const,
    N: Const,
    K: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    BY_ROWS: Const,
    CONSTANT: Const,
    PDL: Const,
) -> None:
    """Holds its weights in registers. With tiles in shared memory, it could not join the GEMV before it on an SM."""
    let_next_kernel_start(PDL)
    ACROSS: Const = (N + BLOCK_N - 1) // BLOCK_N
    LAYOUT: Const = _sums_within_warps(BY_ROWS, gl.num_warps())
    first_n, head = program() % ACROSS * BLOCK_N, program() // ACROSS
    n = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT))
    k, weight = gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :], weight + head * weight_strides[0]
    if PDL and not CONSTANT:
        _prefetch_weight(weight, weight_strides, first_n, threads(512), N, K, BLOCK_N, BY_ROWS)
    await_earlier_kernels(PDL and not CONSTANT)
    tile = gl.load(weight + n[:, None] * weight_strides[1] + k * weight_strides[2], (n < N)[:, None] & (k < K), 0.0)
    await_earlier_kernels(PDL and CONSTANT)
    x += head * x_strides[1] + k
    row = gl.load(x, k < K, 0.0)
    start_loads(tokens)
    for token in range(tokens):
        total = gl.sum(widened(tile) * widened(row), 1)
        row = gl.load(x + (token + 1) * x_strides[0], (token + 1 < tokens) & (k < K), 0.0)
        gl.store(out + (token * H + head) * N + n, total, n < N)


@triton.jit
def _prefetch_weight(
    weight: Pointer, strides: Extents, first_n: Block, run: Block, N: Const, K: Const, BLOCK_N: Const, BY_ROWS: Const
) -> None:
    """`run` numbers runs of 32 neighbouring elements."""
    if BY_ROWS:
        row, column = first_n + run % BLOCK_N, run // BLOCK_N * 32
    else:
        RUNS: Const = (BLOCK_N + 31) // 32
        row, column = first_n + run % RUNS * 32, run // RUNS
    prefetch_lines(weight + row * strides[1] + column * strides[2], (row < N) & (column < K))


@triton.jit
def _head_gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    tokens: Count,
    x_strides: Extents,
    weight_strides: Extents,
    H: Const,
    N: Const,
    K: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    BY_ROWS: Const,
    PREFETCHES: Const,
    PRECISION: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    ACROSS: Const = (N + BLOCK_N - 1) // BLOCK_N
    first_n, head, k = program() % ACROSS * BLOCK_N, program() // ACROSS % H, tl.arange(0, BLOCK_K)
    token = program() // (ACROSS * H) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n, weight = first_n + tl.arange(0, BLOCK_N)[None, :], weight + head * weight_strides[0]
    if PDL and PREFETCHES:
        _prefetch_weight(weight, weight_strides, first_n, tl.arange(0, 512), N, K, BLOCK_N, BY_ROWS)
    await_earlier_kernels(PDL)
    weight += n * weight_strides[1] + k[:, None] * weight_strides[2]
    x += token * x_strides[0] + head * x_strides[1] + k[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        left = tl.load(x + first, (token < tokens) & (first + k[None, :] < K), 0.0)
        right = tl.load(weight + first * weight_strides[2], (n < N) & (first + k[:, None] < K), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + (token * H + head) * N + n, total, (token < tokens) & (n < N))


@triton.jit
def _latent_append(
    out: Pointer,
    q: Pointer,
    q_rope: Pointer,
    latents: Pointer,
    positions: Pointer,
    cos_sin: Pointer,
    norm_weight: Pointer,
    cache: Pointer,
    slots: Pointer,
    rope_strides: Extents,
    latent_stride: Extent,
    cache_strides: Extents,
    table_rows: Count,
    blocks: Count,
    eps: Real,
    H: Const,
    L: Const,
    R: Const,
    BLOCK_SIZE: Const,
    INTERLEAVED: Const,
    BLOCK_H: Const,
    BLOCK_L: Const,
    BLOCK_R: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """A token has a program for its latent, and then one for each block of heads."""
    let_next_kernel_start(PDL)
    PARTS: Const = 1 + (H + BLOCK_H - 1) // BLOCK_H
    token, part = program() // PARTS, program() % PARTS
    if PDL and program() == 0:
        prefetch_vector(norm_weight, L, tl.arange(0, 128))
    await_earlier_kernels(PDL)
    column, d = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    turn = load_turn(cos_sin, tl.load(positions + token), table_rows, d, R, INTERLEAVED)
    if part == 0:
        source, slot = latents + token * latent_stride, tl.load(slots + token).to(tl.int64)
        latent, gain = load_float(source + column, column < L), load_float(norm_weight + column, column < L)
        key = rotated(load_pairs(source + L, d < R, d, None, R, R, INTERLEAVED), turn, d, eps, R, R, INTERLEAVED)
        entry = cache + slot // BLOCK_SIZE * cache_strides[0] + slot % BLOCK_SIZE * cache_strides[1]
        exists = (slot >= 0) & (slot // BLOCK_SIZE < blocks)
        scale = tl.rsqrt(block_sum(latent * latent, INVARIANT) / L + eps)
        tl.store(entry + column, latent * scale * gain, exists & (column < L))
        tl.store(entry + L + d, key, exists & (d < R))
    else:
        head = (part - 1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        row, live = token * H + head, head < H
        kept = tl.load(q + row * L + column, live & (column < L))
        pairs = load_pairs(q_rope + token * rope_strides[0] + head * rope_strides[1], live, d, None, R, R, INTERLEAVED)
        tl.store(out + row * (L + R) + column, kept, live & (column < L))
        tl.store(out + row * (L + R) + L + d, rotated(pairs, turn, d, eps, R, R, INTERLEAVED), live & (d < R))


def head_gemm(out: Spec, x: Spec, weight: Spec, constant_weight: bool) -> Launch:
    (tokens, heads, n), k, is_narrow = out.shape, x.shape[2], x.dtype.itemsize == 2
    sizes: dict[str, Any] = {"tokens": tokens, "x_strides": x.strides[:2], "weight_strides": weight.strides}
    sizes |= {"H": heads, "N": n, "K": k, "BY_ROWS": weight.strides[2] == 1}
    is_vector = tokens <= _VECTOR_TOKENS and 0 < k <= _VECTOR_K and is_narrow
    if is_vector and hardware(x.device).runs_gluon and not is_batch_invariant():
        block_n = _VECTOR_WARPS * (4 if sizes["BY_ROWS"] else 16)
        tile = {"BLOCK_N": block_n, "BLOCK_K": max(bucket(k), 128), "num_warps": _VECTOR_WARPS}
        return Kernel(
            _head_gemv, heads * triton.cdiv(n, block_n), out, x, weight, **sizes, **tile, CONSTANT=constant_weight
        )
    # With few tokens, many small programs each ask for their part of the weight while the kernel before runs.
    has_few = tokens <= _FEW_TOKENS or not is_narrow
    block_m, block_n, most_k, stages = (16, 32, 512 // x.dtype.itemsize, 3) if has_few else (64, 128, 64, 3)

    def plan(precision: str) -> Launch:
        return Kernel(
            _head_gemm,
            triton.cdiv(tokens, block_m) * heads * triton.cdiv(n, block_n),
            *(out, x, weight),
            **sizes,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=min(max(bucket(k), 16), most_k),
            PREFETCHES=has_few,
            PRECISION=precision,
            num_stages=stages,
        )

    return at_matmul_precision(x.dtype, plan)


def latent_append(
    out: Spec,
    q: Spec,
    q_rope: Spec,
    latents: Spec,
    positions: Spec,
    cos_sin: Spec,
    norm_weight: Spec,
    cache: Spec,
    slots: Spec,
    eps: float,
    interleaved: bool,
) -> Launch:
    (tokens, heads, rank), turned = q.shape, q_rope.shape[2]
    return Kernel(
        _latent_append,
        tokens * (1 + triton.cdiv(heads, _APPENDED_HEADS)),
        *(out, q, q_rope, latents, positions, cos_sin, norm_weight, cache, slots),
        rope_strides=q_rope.strides[:2],
        latent_stride=latents.strides[0],
        cache_strides=cache.strides[:2],
        table_rows=cos_sin.shape[0],
        blocks=cache.shape[0],
        eps=eps,
        H=heads,
        L=rank,
        R=turned,
        BLOCK_SIZE=cache.shape[1],
        INTERLEAVED=interleaved,
        BLOCK_H=_APPENDED_HEADS,
        BLOCK_L=bucket(rank),
        BLOCK_R=bucket(turned),
    )
