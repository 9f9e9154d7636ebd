"""Rounds each row of x to 8 bits with one scale, after any RMS norm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.quant.rounding import LEAST_MAGNITUDE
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
    prefetch_vector,
    program,
)
from torch_ferrum.triton.runtime.launcher import Kernel

_MAX_COLUMNS = 16384
_MOST_PROGRAMS = 4096
"""A card starts about one in a nanosecond, which is longer than a short row takes."""
_LEAST_MAGNITUDE = tl.constexpr(LEAST_MAGNITUDE)


class Rounded(NamedTuple):
    codes: Spec
    """`[rows or more, K]`, with each block's columns in `_operand_order`."""
    scales: Spec

    @classmethod
    def of(cls, x: Spec, activations: str, block_m: int) -> "Rounded":
        """TMA is slow past the last row, so there are whole blocks of them. No result depends on the spare ones."""
        dtype = torch.float8_e4m3fn if activations == "fp8" else torch.int8
        rows, k = x.shape
        return cls(
            Spec.dense((rows + -rows % block_m, k), dtype, x.device), Spec.dense((rows,), torch.float32, x.device)
        )


def round_rows(rounded: Rounded, x: Spec, norm_weight: Spec | None, eps: float, places: Spec | None = None) -> Launch:
    """The launch takes the codes, the scales, x, the norm's weight and the places.

    With `places`, each row of x has as many of those as there are scales for it. It goes to each that is not -1.
    """
    rows, k = x.shape
    columns = min(bucket(k), _MAX_COLUMNS)
    sizes = {"K": k, "x_stride": x.strides[0], "WIDE": k > columns, "COLUMNS": columns}
    sizes |= {"COPIES": rounded.scales.numel // rows, "num_warps": max(columns // 1024, 1)}
    return Kernel(
        _round_rows, min(rows, _MOST_PROGRAMS), *rounded, x, norm_weight, places, count=rows, eps=eps, **sizes
    )


@triton.jit
def _operand_order(codes: Block) -> Block:
    """Orders each block of 32 as the weights' bytes reach the tensor core. See `operands.py`."""
    bits = codes.reshape(codes.shape[0] // 32, 2, 2, 2, 2, 2)
    return bits.permute(0, 3, 1, 4, 2, 5).reshape(codes.shape)


@triton.jit
def _load(x: Pointer, norm_weight: Pointer, column: Block, K: Extent) -> tuple[Block, Block]:
    """The values, without and with the norm's weight."""
    raw = load_float(x + column, column < K)
    return raw, raw * load_float(norm_weight + column, column < K) if norm_weight is not None else raw


@triton.jit
def _store(codes: Pointer, rows: Extents, levels: Block, column: Block, K: Extent) -> None:
    if codes.dtype.element_ty == tl.int8:
        # Beside 1.5 * 2 ** 23, a float's last bits are the nearest integer.
        levels = (levels + 12582912.0).to(tl.int32, bitcast=True)
    ordered = _operand_order(levels.to(codes.dtype.element_ty))
    for at in tl.static_range(len(rows)):
        tl.store(codes + rows[at] * K + column, ordered, (column < K) & (rows[at] >= 0))


@triton.jit
def _round_rows(
    codes: Pointer,
    scales: Pointer,
    x: Pointer,
    norm_weight: Pointer,
    places: Pointer,
    count: Count,
    K: Extent,
    x_stride: Extent,
    eps: Real,
    WIDE: Const,
    COLUMNS: Const,
    COPIES: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    if PDL and tl.program_id(0) == 0:
        prefetch_vector(norm_weight, K, tl.arange(0, 256))
    await_earlier_kernels(PDL)
    for row in range(program(), count, tl.num_programs(0)):
        targets = ()
        for at in tl.static_range(COPIES):
            targets += (row if places is None else tl.load(places + row * COPIES + at),)
        _round_row(codes, scales, x + row * x_stride, norm_weight, targets, K, eps, WIDE, COLUMNS)


@triton.jit
def _round_row(
    codes: Pointer,
    scales: Pointer,
    x: Pointer,
    norm_weight: Pointer,
    rows: Extents,
    K: Extent,
    eps: Real,
    WIDE: Const,
    COLUMNS: Const,
) -> None:
    """The norm's factor is the same for a whole row, so it changes only the scale."""
    TOP: Const = 127.0 if codes.dtype.element_ty == tl.int8 else 448.0
    K = K // 32 * 32  # tells Triton that whole vectors of codes are inside
    column, end = tl.arange(0, COLUMNS), K if WIDE else COLUMNS

    raw, held = _load(x, norm_weight, column, K)
    squares, largest = raw * raw, tl.abs(held)
    for start in range(COLUMNS, end, COLUMNS):
        raw, more = _load(x, norm_weight, start + column, K)
        squares, largest = squares + raw * raw, _larger(largest, tl.abs(more))
    largest = _larger(tl.reduce(largest, 0, _larger), _LEAST_MAGNITUDE)
    scale, inverse = largest / TOP, TOP / largest
    if norm_weight is not None:
        scale *= tl.rsqrt(tl.sum(squares) / tl.cast(K, tl.float32) + eps)

    for at in tl.static_range(len(rows)):
        tl.store(scales + rows[at], scale, rows[at] >= 0)
    _store(codes, rows, held * inverse, column, K)
    for start in range(COLUMNS, end, COLUMNS):
        _store(codes, rows, _load(x, norm_weight, start + column, K)[1] * inverse, start + column, K)


@triton.jit
def _larger(a: Block, b: Block) -> Block:
    """Keeps a NaN, which integer codes could not pass on."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
