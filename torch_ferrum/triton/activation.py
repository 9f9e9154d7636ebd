"""Activation functions, alone or as gates (SwiGLU, GeGLU)."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, coalesce
from torch_ferrum.mixture import ClampedSwiGLU
from torch_ferrum.triton.common.language import (
    COMPILED,
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    await_earlier_kernels,
    begin,
    let_next_kernel_start,
    load_float,
    prefetch_vector,
    tile,
)
from torch_ferrum.triton.runtime.launcher import Kernel, tiling


@triton.jit
def _normal_cdf(x: Block) -> Block:
    """Within 2e-7, without a division: a minimax fit to the tail's logarithm, which keeps falling beyond the fit."""
    t = tl.abs(x)
    high = -4.98382179e-4 + t * (-3.7466851e-5 + t * (9.21596401e-6 + t * -4.69742113e-7))
    tail = tl.exp2(-1 + t * (-1.15111297 + t * (-0.459123552 + t * (-0.0527903579 + t * (7.52157788e-3 + t * high)))))
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def tanh(x: Block) -> Block:
    """Near zero, the exponential's form would cancel, and the hardware's own tanh has only 11 bits."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))


@triton.jit
def _sigmoid(x: Block) -> Block:
    """Triton's `exp` and division take three times the instructions, for the sake of results below 1e-38."""
    denominator = 1 + tl.exp2(-1.4426950408889634 * x)
    if COMPILED:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    else:
        return 1 / denominator


@triton.jit
def activate(x: Block, ACTIVATION: Const) -> Block:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= _normal_cdf(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z).
        x *= _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif ACTIVATION == "silu":
        x *= _sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = _sigmoid(x)
    return x


@triton.constexpr_function
def _is_name(activation: str | ClampedSwiGLU) -> bool:
    return isinstance(activation, str)


@triton.jit
def gated(gate: Block, up: Block, ACTIVATION: Const) -> Block:
    if _is_name(ACTIVATION):
        return activate(gate, ACTIVATION) * up
    else:
        LIMIT: Const = ACTIVATION.limit
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `minimum`, this keeps a NaN
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        return gate / (1 + tl.exp(gate * -ACTIVATION.alpha)) * (up + 1)


@triton.jit
def _activation(
    out: Pointer,
    x: Pointer,
    up: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    up_stride: Extent,
    up_start: Extent,
    ACTIVATION: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    row, column, inside = tile(rows, width, ROWS, COLUMNS)
    if PDL and up is not None and tl.program_id(0) == 0:  # an earlier layer may have written it
        prefetch_vector(up + up_start, width, tl.arange(0, 128))
    await_earlier_kernels(PDL)
    y = load_float(x + row * x_stride + column, inside)
    if up is None:
        y = activate(y, ACTIVATION)
    else:
        y = gated(y, load_float(up + row * up_stride + up_start + column, inside), ACTIVATION)
    tl.store(out + row * width + column, y, inside)


@triton.jit
def _softcap(
    out: Pointer,
    x: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    limit: Real,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, column, inside = tile(rows, width, ROWS, COLUMNS)
    values = load_float(x + row * x_stride + column, inside)
    tl.store(out + row * width + column, limit * tanh(values * (1 / limit)), inside)


def softcap(out: Spec, x: Spec, limit: float) -> Launch:
    programs, cut = tiling(*x.matrix().shape)
    return Kernel(_softcap, programs, out, x, x_stride=x.matrix().strides[0], limit=limit, **cut)


def gelu(out: Spec, x: Spec) -> Launch:
    is_dense = coalesce(x.shape, x.strides)[1] == ((1,),)
    programs, cut = tiling(1, x.numel) if is_dense else tiling(*x.matrix().shape)
    strides = {"x_stride": 0 if is_dense else x.matrix().strides[0], "up_stride": 0, "up_start": 0}
    kernel = Kernel(_activation, programs, out, x, None, ACTIVATION="gelu", **strides, **cut)
    return lambda out, x: kernel(out, x, None)


def gated_activation(out: Spec, x: Spec, activation: str | ClampedSwiGLU, up: Spec | None) -> Launch:
    programs, cut = tiling(*out.matrix().shape)
    strides = {"x_stride": x.matrix().strides[0], "up_stride": (up or x).matrix().strides[0]}
    start = 0 if up else out.shape[-1]
    kernel = Kernel(_activation, programs, out, x, up or x, ACTIVATION=activation, up_start=start, **strides, **cut)
    return kernel if up else lambda out, x, up: kernel(out, x, x)
