"""Convolution as an implicit GEMM of pixels and filters, whose left operand is gathered as it is needed."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.launch import Candidates, Launch, Spec, bucket, in_three_dimensions
from torch_ferrum.triton.common.language import Block, Const, Count, Extents, Pointer, begin
from torch_ferrum.triton.conv_vendor import through_cudnn
from torch_ferrum.triton.gemm.epilogue import finish
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, at_matmul_precision

_SMALL = 2**27
"""Up to this many multiplications, one launch is quicker than cuDNN's faster kernels in two or more."""


class ConvTile(NamedTuple):
    block_m: int
    """Pixels."""
    block_n: int
    """Filters."""
    block_k: int
    warps: int


@triton.jit
def _unravel(index: Block, planes: Count, rows: Count, columns: Count) -> tuple[Block, Block, Block, Block]:
    """What is left of an index, and its coordinates along three axes."""
    row = index // columns
    plane = row // rows
    return plane // planes, plane % planes, row % rows, index % columns


@triton.jit
def _conv(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    pixels: Count,
    out_planes: Count,
    out_rows: Count,
    out_columns: Count,
    planes: Count,
    rows: Count,
    columns: Count,
    out_strides: Extents,
    x_strides: Extents,
    FILTERS: Const,
    CHANNELS: Const,
    TAPS: Const,
    STRIDE: Const,
    PADDING: Const,
    DILATION: Const,
    CHANNELS_LAST: Const,
    ACTIVATION: Const,
    PRECISION: Const,
    WIDE: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    PDL: Const,
) -> None:
    """`FILTERS` and `CHANNELS` count those of one group. `WIDE` is for positions beyond 32 bits."""
    begin(PDL)
    AREA: Const = TAPS[0] * TAPS[1] * TAPS[2]
    K: Const = CHANNELS * AREA
    ACROSS: Const = (FILTERS + BLOCK_N - 1) // BLOCK_N
    work = tl.program_id(0).to(tl.int64 if WIDE else tl.int32)
    down = (pixels + BLOCK_M - 1) // BLOCK_M
    group = (work // ACROSS // down).to(tl.int64)
    pixel = work // ACROSS % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    own_filter = work % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    image, plane, row, column = _unravel(pixel, out_planes, out_rows, out_columns)
    x += image * x_strides[0] + group * CHANNELS * x_strides[1]
    weight += (group * FILTERS + own_filter) * K + tl.arange(0, BLOCK_K)[:, None]
    sizes, corner = (planes, rows, columns), (plane, row, column)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :].to(work.dtype)
        slowest, tap_plane, tap_row, tap_column = _unravel(
            k // CHANNELS if CHANNELS_LAST else k, TAPS[0], TAPS[1], TAPS[2]
        )
        tap = (tap_plane, tap_row, tap_column)
        source = x + (k % CHANNELS if CHANNELS_LAST else slowest) * x_strides[1]
        inside = (pixel < pixels) & (k < K)
        for axis in tl.static_range(3):
            position = corner[axis] * STRIDE[axis] - PADDING[axis]
            if TAPS[axis] > 1:
                position += tap[axis] * DILATION[axis]
            if PADDING[axis] > 0:
                inside &= (position >= 0) & (position < sizes[axis])
            source += position * x_strides[axis + 2]
        filters = tl.load(weight + first, (own_filter < FILTERS) & (first + tl.arange(0, BLOCK_K)[:, None] < K), 0.0)
        total = tl.dot(tl.load(source, inside, 0.0), filters, total, input_precision=PRECISION)

    channel = group * FILTERS + own_filter
    out += image * out_strides[0] + plane * out_strides[2] + row * out_strides[3] + column * out_strides[4]
    value = finish(total, None, bias, None, channel, (group + 1) * FILTERS, ACTIVATION)
    tl.store(out + channel * out_strides[1], value, (pixel < pixels) & (own_filter < FILTERS))


def _tiles(x: Spec, pixels: int, filters: int, groups: int) -> list[ConvTile]:
    """The default first: the largest that still gives each SM a program."""
    block_k = 128 // x.dtype.itemsize
    shapes = [ConvTile(128, 128, block_k // 2, 8), ConvTile(64, 64, block_k, 4), ConvTile(32, 32, block_k, 4)]
    tiles = [tile._replace(block_n=min(tile.block_n, max(bucket(filters), 16))) for tile in shapes]

    def programs(tile: ConvTile) -> int:
        return triton.cdiv(bucket(pixels), tile.block_m) * triton.cdiv(filters, tile.block_n) * groups

    return [next((tile for tile in tiles if programs(tile) >= hardware(x.device).sm_count), tiles[-1]), *tiles]


def conv(
    out: Spec,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    activation: str,
) -> Candidates:
    vendor = functools.partial(through_cudnn, out, bias, (stride, padding, dilation), groups, activation)
    (out, x, weight), steps = in_three_dimensions((out, x, weight), stride, padding, dilation)
    strides, pads, dilations = steps
    pixels, filters = out.shape[0] * math.prod(out.shape[2:]), weight.shape[0] // groups
    is_wide = max(pixels, weight.numel, max(x.shape) + 2 * max(pads)) >= 2**30
    gpu = hardware(x.device)
    extents = ("out_planes", "out_rows", "out_columns", "planes", "rows", "columns")

    def kernel(tile: ConvTile, precision: str) -> Launch:
        return Kernel(
            _conv,
            triton.cdiv(pixels, tile.block_m) * triton.cdiv(filters, tile.block_n) * groups,
            *(out, x, weight, bias),
            pixels=pixels,
            **dict(zip(extents, out.shape[2:] + x.shape[2:], strict=True)),
            out_strides=out.strides,
            x_strides=x.strides,
            FILTERS=filters,
            CHANNELS=weight.shape[1],
            TAPS=weight.shape[2:],
            STRIDE=strides,
            PADDING=pads,
            DILATION=dilations,
            CHANNELS_LAST=weight.strides[1] == 1,
            ACTIVATION=activation,
            PRECISION=precision,
            WIDE=is_wide,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=tile.block_k,
            num_warps=tile.warps,
            num_stages=gpu.stages((tile.block_m + tile.block_n) * tile.block_k * x.dtype.itemsize, most=3),
        )

    tiles = _tiles(x, pixels, filters, groups)
    names = ["tile-" + "-".join(map(str, tile)) for tile in tiles]
    options: dict[str, Callable[[], Launch]] = {
        name: functools.partial(at_matmul_precision, x.dtype, functools.partial(kernel, tile))
        for name, tile in zip(names, tiles, strict=True)
    }
    default = names[0]
    if x.device.type == "cuda" and not is_wide:
        options["cudnn"] = vendor
        # A group with few filters leaves most of a tile idle.
        default = "cudnn" if out.numel * weight.numel // weight.shape[0] * max(16 // filters, 1) > _SMALL else default
    sizes = f"{bucket(pixels)} pixels, filters {list(weight.shape)}, {groups} groups, steps {steps}"
    layouts = "/".join("last" if spec.strides[1] == 1 else "first" for spec in (x, weight))
    problem = f"{str(x.dtype).removeprefix('torch.')} {sizes}, channels {layouts}"
    return Candidates(problem, options, default=default, fallback=names[-1])
