"""Activation functions."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, coalesce
from torch_ferrum.triton.kernel import Kernel, tiling
from torch_ferrum.triton.language import Block, Const, Count, Extent, Pointer, begin, load_float, tile


@triton.jit
def _normal_cdf(x: Block) -> Block:
    """Abramowitz and Stegun 26.2.17: within 1e-7, at half the cost of `erf`."""
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714))))
    tail = series * tl.exp2(-0.7213475204444817 * x * x)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activate(x: Block, ACTIVATION: Const) -> Block:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= _normal_cdf(x)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z).
        x = x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    return x


@triton.jit
def _activation(
    out: Pointer,
    x: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    ACTIVATION: Const,
    GATED: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, column, inside = tile(rows, width, ROWS, COLUMNS)
    source = x + row * x_stride + column
    y = activate(load_float(source, inside), ACTIVATION)
    if GATED:
        y *= load_float(source + width, inside)
    tl.store(out + row * width + column, y, inside)


def _plan(out: Spec, x: Spec, shape: tuple[int, ...], stride: int, activation: str, gated: bool) -> Launch:
    programs, cut = tiling(*shape)
    return Kernel(_activation, programs, out, x, x_stride=stride, ACTIVATION=activation, GATED=gated, **cut)


def gelu(out: Spec, x: Spec) -> Launch:
    if coalesce(x.shape, x.strides)[1] == ((1,),):
        return _plan(out, x, (1, x.numel), 0, "gelu", gated=False)
    return _plan(out, x, x.matrix().shape, x.matrix().strides[0], "gelu", gated=False)


def gated_activation(out: Spec, x: Spec, activation: str) -> Launch:
    return _plan(out, x, out.matrix().shape, x.matrix().strides[0], activation, gated=True)
