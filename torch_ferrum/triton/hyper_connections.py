"""The steps of hyper-connections."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import (
    Const,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    load_float,
    prefetch_vector,
    program,
)
from torch_ferrum.triton.common.sums import block_sum
from torch_ferrum.triton.runtime.launcher import Kernel

_MIX_WARPS, _MIX_COLUMNS, _GATE_COLUMNS = 8, 2048, 2048


@triton.jit
def _inject_rms_norm(
    normed: Pointer,
    total: Pointer,
    streams: Pointer,
    weight: Pointer,
    update: Pointer,
    gates: Pointer,
    strides: Extents,
    eps: Real,
    C: Const,
    W: Const,
    COLUMNS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """A program for each stream of each token."""
    let_next_kernel_start(PDL)
    token, stream, column = program() // C, program() % C, tl.arange(0, COLUMNS)
    if PDL and token == 0:
        prefetch_vector(weight + stream * W, W, tl.arange(0, max(COLUMNS // 16, 32)))
    await_earlier_kernels(PDL)
    x = load_float(streams + token * strides[0] + stream * strides[1] + column, column < W)
    gain = tl.load(weight + stream * W + column, column < W)
    if update is not None:
        x += load_float(update + token * W + column, column < W) * tl.load(gates + program()).to(tl.float32)
    tl.store(total + program() * W + column, x, column < W)
    scale = tl.rsqrt(block_sum(x * x, INVARIANT) / W + eps)
    tl.store(normed + program() * W + column, x * scale * gain, column < W)


@triton.jit
def _mix_streams(
    out: Pointer,
    gates: Pointer,
    streams: Pointer,
    shares: Pointer,
    gate_weight: Pointer,
    C: Const,
    W: Const,
    PARTS: Const,
    COLUMNS: Const,
    STEP: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """A token has PARTS programs: one for each of its gates, and then one for each run of columns."""
    let_next_kernel_start(PDL)
    GATES: Const = 0 if gate_weight is None else C
    token, part = program() // PARTS, program() % PARTS
    streams += token * (C * W)
    if part >= GATES:
        await_earlier_kernels(PDL)
        column = (part - GATES) * COLUMNS + tl.arange(0, COLUMNS)
        mixed = tl.zeros((COLUMNS,), tl.float32)
        for stream in tl.static_range(C):
            share = load_float(shares + (token * C + stream) * W + column, column < W)
            mixed += load_float(streams + stream * W + column, column < W) * share
        tl.store(out + token * W + column, mixed, column < W)
    elif gate_weight is not None:
        row, at = gate_weight + part * (C * W), tl.arange(0, STEP)
        if PDL and token == 0:
            prefetch_vector(row, C * W, tl.arange(0, 1024))
        await_earlier_kernels(PDL)
        products = tl.zeros((STEP,), tl.float32)
        for first in tl.static_range(0, C * W, STEP):
            inside = first + at < C * W
            products += load_float(streams + first + at, inside) * load_float(row + first + at, inside)
        tl.store(gates + token * C + part, 2 * activate(block_sum(products, INVARIANT), "sigmoid"))


def inject_rms_norm(
    normed: Spec, total: Spec, streams: Spec, weight: Spec, update: Spec | None, gates: Spec | None, eps: float
) -> Launch:
    tokens, count, width = streams.shape
    return Kernel(
        _inject_rms_norm,
        tokens * count,
        *(normed, total, streams, weight, update, gates),
        strides=streams.strides[:2],
        eps=eps,
        C=count,
        W=width,
        COLUMNS=bucket(width),
        num_warps=min(max(bucket(width) // 512, 1), 16),
    )


def mix_streams(out: Spec, gates: Spec, streams: Spec, shares: Spec, gate_weight: Spec | None) -> Launch:
    tokens, count, width = streams.shape
    columns = min(bucket(width), _MIX_COLUMNS)
    parts = gates.shape[1] + triton.cdiv(width, columns)
    sizes = {"C": count, "W": width, "PARTS": parts, "COLUMNS": columns}
    step = min(bucket(count * width), _GATE_COLUMNS)
    pointers = (out, gates, streams, shares, gate_weight)
    return Kernel(_mix_streams, tokens * parts, *pointers, STEP=step, num_warps=_MIX_WARPS, **sizes)
