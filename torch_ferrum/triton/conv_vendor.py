"""Convolution through cuDNN, and then our bias and activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.torch_internals import convolution, without_autocast
from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import Const, Count, Extent, Pointer, begin, load_float, tile
from torch_ferrum.triton.runtime.compiler import ahead
from torch_ferrum.triton.runtime.launcher import Kernel, tiling


@triton.jit
def _finish(
    out: Pointer,
    sums: Pointer,
    bias: Pointer,
    rows: Count,
    width: Extent,
    filters: Count,
    CHANNELS_LAST: Const,
    ACTIVATION: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    """A row is one pixel's channels, or else one channel's pixels."""
    begin(PDL)
    row, column, inside = tile(rows, width, ROWS, COLUMNS)
    value = load_float(sums + row * width + column, inside)
    if bias is not None:
        value += (
            load_float(bias + column, column < width) if CHANNELS_LAST else load_float(bias + row % filters, row < rows)
        )
    tl.store(out + row * width + column, activate(value, ACTIVATION), inside)


def through_cudnn(out: Spec, bias: Spec | None, steps: tuple[list[int], ...], groups: int, activation: str) -> Launch:
    """`steps` are the stride, the padding and the dilation."""
    rank, filters, is_last = len(out.shape) - 2, out.shape[1], out.strides[1] == 1
    width = filters if is_last else out.strides[1]
    programs, cut = tiling(out.numel // width, width)
    finish = Kernel(
        _finish, programs, out, out, bias, filters=filters, CHANNELS_LAST=is_last, ACTIVATION=activation, **cut
    )
    stride, padding, dilation = (values * (rank // len(values)) for values in steps)
    settings = (stride, padding, dilation, False, [0] * rank, groups)

    def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        sums = out
        if ahead.wanted is None:
            # Unlike F.conv2d, this leaves out cuDNN's own switches: it is repeatable, and TF32 follows the products'.
            in_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
            with without_autocast():
                sums = convolution(x.detach(), weight.detach(), None, *settings, False, True, True, in_tf32)
            sums = sums if sums.stride() == out.stride() else out.copy_(sums)
        finish(out, sums, bias)

    return run
