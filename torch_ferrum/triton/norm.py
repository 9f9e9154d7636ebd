"""Normalizations over the last dimension. A row stays in registers; only what exceeds `COLUMNS` is read again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import (
    INF,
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
)
from torch_ferrum.triton.common.sums import block_sum, row_sums
from torch_ferrum.triton.runtime.launcher import Kernel

_LOGSUMEXP_BLOCK = 4096
_MAX_COLUMNS = 16384
_MIN_TILE = 1024


@triton.jit
def _load_sum(x: Pointer, residual: Pointer, column: Block, inside: Block) -> Block:
    value = load_float(x + column, inside)
    if residual is not None:
        value += load_float(residual + column, inside)
    return value


@triton.jit
def _store_affine(
    out: Pointer, normed: Block, gain: Block, bias: Pointer, column: Block, width: Extent, live: Block
) -> None:
    if gain is not None:
        normed *= gain.to(tl.float32)
    if bias is not None:
        normed += load_float(bias + column, column < width)
    tl.store(out + column, normed, live & (column < width))


@triton.jit
def _norm(
    out: Pointer,
    total: Pointer,
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    residual_stride: Extent,
    eps: Real,
    CENTERED: Const,
    WIDE: Const,
    ROWS: Const,
    COLUMNS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    if PDL and tl.program_id(0) == 0:
        prefetch_vector(weight, width, tl.arange(0, 256))
    await_earlier_kernels(PDL)
    row, column = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live, count = row < rows, tl.cast(width, tl.float32)
    inside, end = live & (column < width), width if WIDE else COLUMNS
    x, out = x + row * x_stride, out + row * width
    if residual is not None:
        residual += row * residual_stride
    if total is not None:
        total += row * width

    # Loaded after the sum, the weight would cost a second trip to memory.
    gain = tl.load(weight + column, column < width) if weight is not None else None
    held = _load_sum(x, residual, column, inside)
    if total is not None:
        tl.store(total + column, held, inside)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTERED:
        sums = held
        for start in range(COLUMNS, end, COLUMNS):
            sums += _load_sum(x, residual, start + column, live & (start + column < width))
        mean = row_sums(sums, INVARIANT)[:, None] / count
        held = tl.where(inside, held - mean, 0.0)
    squares = held * held
    for start in range(COLUMNS, end, COLUMNS):
        more = live & (start + column < width)
        value = tl.where(more, _load_sum(x, residual, start + column, more) - mean, 0.0)
        squares += value * value
    scale = tl.rsqrt(row_sums(squares, INVARIANT)[:, None] / count + eps)

    _store_affine(out, held * scale, gain, bias, column, width, live)
    for start in range(COLUMNS, end, COLUMNS):
        more = live & (start + column < width)
        value = _load_sum(x, residual, start + column, more)
        if total is not None:
            tl.store(total + start + column, value, more)
        rest = tl.load(weight + start + column, start + column < width) if weight is not None else None
        _store_affine(out, (value - mean) * scale, rest, bias, start + column, width, live)


@triton.jit
def _norm_add(
    out: Pointer,
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    scale: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    residual_stride: Extent,
    eps: Real,
    WIDE: Const,
    ROWS: Const,
    COLUMNS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    if PDL and tl.program_id(0) == 0:
        prefetch_vector(weight, width, tl.arange(0, 256))
        prefetch_vector(scale, 1, tl.arange(0, 256))
    await_earlier_kernels(PDL)
    row, column = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live, end = row < rows, width if WIDE else COLUMNS
    starts = (x + row * x_stride, residual + row * residual_stride)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    value, gain, added = _terms(starts, weight, column, width, live)
    squares = value * value
    for start in range(COLUMNS, end, COLUMNS):
        more = load_float(starts[0] + start + column, live & (start + column < width))
        squares += more * more
    inverse_rms = tl.rsqrt(row_sums(squares, INVARIANT)[:, None] / tl.cast(width, tl.float32) + eps)
    out += row * width + column
    tl.store(out, (value * inverse_rms * gain + added) * factor, live & (column < width))
    for start in range(COLUMNS, end, COLUMNS):
        rest, its_gain, its_added = _terms(starts, weight, start + column, width, live)
        tl.store(out + start, (rest * inverse_rms * its_gain + its_added) * factor, live & (start + column < width))


@triton.jit
def _terms(starts: Extents, weight: Pointer, column: Block, width: Extent, live: Block) -> Extents:
    """The input, its gains and the residual, in one trip to memory."""
    inside = live & (column < width)
    gain = 1.0 if weight is None else load_float(weight + column, column < width)
    return load_float(starts[0] + column, inside), gain, load_float(starts[1] + column, inside)


@triton.jit
def _logsumexp(
    out: Pointer, x: Pointer, width: Extent, x_stride: Extent, BLOCK: Const, INVARIANT: Const, PDL: Const
) -> None:
    """Of each block of a row."""
    begin(PDL)
    blocks = tl.cast((width + BLOCK - 1) // BLOCK, tl.int64)
    column = program() % blocks * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + program() // blocks * x_stride + column, column < width, -INF).to(tl.float32)
    block_max = tl.max(values)
    shift = tl.where(tl.abs(block_max) < INF, block_max, 0)
    tl.store(out + program(), shift + tl.log(block_sum(tl.exp(values - shift), INVARIANT)))


@triton.jit
def _softmax(
    out: Pointer,
    x: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    WIDE: Const,
    ROWS: Const,
    COLUMNS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, column = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live, end = row < rows, width if WIDE else COLUMNS
    x, out = x + row * x_stride + column, out + row * width + column

    held = tl.load(x, live & (column < width), -INF).to(tl.float32)
    maxima = held
    for start in range(COLUMNS, end, COLUMNS):
        maxima = tl.maximum(maxima, tl.load(x + start, live & (start + column < width), -INF).to(tl.float32))
    row_max = tl.max(maxima, 1, keep_dims=True)
    held = tl.exp(held - row_max)
    sums = held
    for start in range(COLUMNS, end, COLUMNS):
        sums += tl.exp(tl.load(x + start, live & (start + column < width), -INF).to(tl.float32) - row_max)
    scale = 1 / row_sums(sums, INVARIANT)[:, None]

    tl.store(out, held * scale, live & (column < width))
    for start in range(COLUMNS, end, COLUMNS):
        more = live & (start + column < width)
        tl.store(out + start, tl.exp(load_float(x + start, more) - row_max) * scale, more)


@triton.jit
def _gated_norm(
    out: Pointer,
    x: Pointer,
    gate: Pointer,
    weight: Pointer,
    rows: Count,
    heads: Count,
    width: Extent,
    x_stride: Extent,
    gate_stride: Extent,
    eps: Real,
    ACTIVATION: Const,
    WIDE: Const,
    ROWS: Const,
    COLUMNS: Const,
    INVARIANT: Const,
    PDL: Const,
) -> None:
    """Each head is a row."""
    let_next_kernel_start(PDL)
    if PDL and tl.program_id(0) == 0:
        prefetch_vector(weight, width, tl.arange(0, 256))
    await_earlier_kernels(PDL)
    row, column = program() * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    token, start_in_token, end = row // heads, row % heads * width, width if WIDE else COLUMNS
    x, gate = x + token * x_stride + start_in_token, gate + token * gate_stride + start_in_token
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, end, COLUMNS):
        value = load_float(x + start + column, (row < rows) & (start + column < width))
        squares += value * value
    scale = tl.rsqrt(row_sums(squares, INVARIANT)[:, None] / tl.cast(width, tl.float32) + eps)
    for start in range(0, end, COLUMNS):
        inside = (row < rows) & (start + column < width)
        value = load_float(x + start + column, inside) * activate(load_float(gate + start + column, inside), ACTIVATION)
        gain = tl.load(weight + start + column, start + column < width)
        _store_affine(out + row * width, value * scale, gain, None, start + column, width, row < rows)


def _by_rows(x: Spec) -> tuple[int, dict[str, int]]:
    (rows, width), (stride, _) = x.matrix().shape, x.matrix().strides
    columns = min(bucket(width), _MAX_COLUMNS)
    height = max(_MIN_TILE // columns, 1)
    warps = min(max(columns // 512, 4), 16)
    sizes = {"rows": rows, "width": width, "x_stride": stride, "WIDE": width > columns}
    return triton.cdiv(rows, height), {**sizes, "ROWS": height, "COLUMNS": columns, "num_warps": warps}


def _plan_norm(
    out: Spec, x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None, eps: float, centered: bool
) -> Launch:
    programs, cut = _by_rows(x)
    stride = residual.matrix().strides[0] if residual else 0
    pointers = (out, None if centered else residual and out, x, residual, weight, bias)
    return Kernel(_norm, programs, *pointers, residual_stride=stride, eps=eps, CENTERED=centered, **cut)


def rms_norm(out: Spec, x: Spec, weight: Spec | None, eps: float) -> Launch:
    norm = _plan_norm(out, x, None, weight, None, eps, centered=False)
    return lambda out, x, weight: norm(out, None, x, None, weight, None)


def fused_add_rms_norm(out: Spec, total: Spec, x: Spec, residual: Spec, weight: Spec | None, eps: float) -> Launch:
    norm = _plan_norm(out, x, residual, weight, None, eps, centered=False)
    return lambda *tensors: norm(*tensors, None)


def rms_norm_add(out: Spec, x: Spec, residual: Spec, weight: Spec | None, eps: float, scale: Spec | None) -> Launch:
    programs, cut = _by_rows(x)
    stride = residual.matrix().strides[0]
    return Kernel(_norm_add, programs, out, x, residual, weight, scale, residual_stride=stride, eps=eps, **cut)


def gated_rms_norm(out: Spec, x: Spec, gate: Spec, weight: Spec, eps: float, activation: str) -> Launch:
    programs, cut = _by_rows(Spec.dense((out.numel // weight.numel, weight.numel), out.dtype, out.device))
    cut |= {"x_stride": x.matrix().strides[0], "gate_stride": gate.matrix().strides[0]}
    heads = out.shape[-1] // weight.numel
    return Kernel(_gated_norm, programs, out, x, gate, weight, heads=heads, eps=eps, ACTIVATION=activation, **cut)


def layer_norm(out: Spec, x: Spec, weight: Spec | None, bias: Spec | None, eps: float) -> Launch:
    norm = _plan_norm(out, x, None, weight, bias, eps, centered=True)
    return lambda out, x, weight, bias: norm(out, None, x, None, weight, bias)


def layer_norm_of_sum(out: Spec, x: Spec, residual: Spec, weight: Spec | None, bias: Spec | None, eps: float) -> Launch:
    norm = _plan_norm(out, x, residual, weight, bias, eps, centered=True)
    return lambda out, *others: norm(out, None, *others)


def logsumexp(out: Spec, x: Spec) -> Launch:
    """A row as wide as a vocabulary is spread over the GPU, and a second pass joins its blocks."""
    (rows, width), (stride, _) = x.matrix().shape, x.matrix().strides
    block = min(bucket(width), _LOGSUMEXP_BLOCK)
    parts = Spec.dense((rows, triton.cdiv(width, block)), torch.float32, out.device)
    first = Kernel(_logsumexp, parts.numel, parts, x, width=width, x_stride=stride, BLOCK=block)
    if width <= block:
        return first
    rest = logsumexp(out, parts)

    def run(out: Tensor, x: Tensor) -> None:
        first(partial := parts.empty(), x)
        rest(out, partial)

    return run


def softmax(out: Spec, x: Spec) -> Launch:
    programs, cut = _by_rows(x)
    return Kernel(_softmax, programs, out, x, **cut)
