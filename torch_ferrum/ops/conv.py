"""Convolution in one to three dimensions, with the bias and an activation fused in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.ops.registry import define

Steps = int | Sequence[int]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = (1,),
    padding: Steps = (0,),
    dilation: Steps = (1,),
    groups: int = 1,
    activation: str = "none",
) -> Tensor:
    """`activation(F.conv1d, conv2d or conv3d(x, weight, ...))`, with `x [B, C, ...]` and `weight [N, C / groups, ...]`.

    `stride`, `padding` and `dilation` hold one value, or one for each spatial dimension. If the channels are innermost
    in `x`, they are so in the result.
    """
    steps = ([value] if isinstance(value, int) else value for value in (stride, padding, dilation))
    return _conv(x, weight, bias, *steps, groups, activation)


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    activation: str,
) -> Tensor:
    rank = x.dim() - 2
    stride, padding, dilation = (values * (rank // len(values)) for values in (stride, padding, dilation))
    return ACTIVATIONS[activation](
        torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * rank, groups)
    )


def _each_dimension(name: str, values: list[int], rank: int, least: int) -> list[int]:
    checks.require(len(values) in (1, rank), name, f"hold one value or {rank}", values)
    checks.require(all(least <= value < 2**30 for value in values), name, f"be from {least} to 2**30 - 1", values)
    return values * (rank // len(values))


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    activation: str,
) -> Tensor:
    checks.dtype_in("x", x, checks.FLOATS)
    checks.require(3 <= x.dim() <= 5, "x", "have a batch, channels and 1 to 3 more dimensions", x.shape)
    rank, channels = x.dim() - 2, x.shape[1]
    checks.require(groups > 0 and channels % groups == 0, "groups", f"divide the {channels} channels", groups)
    checks.tensor("weight", weight, ("N", channels // groups, *["taps"] * rank), x.dtype)
    checks.require(weight.shape[0] % groups == 0, "weight", f"have a multiple of {groups} filters", weight.shape)
    checks.require(all(size > 0 for size in weight.shape[1:]), "weight", "have filters with elements", weight.shape)
    checks.tensor("bias", bias, weight.shape[:1], x.dtype)
    checks.one_of("activation", activation, ACTIVATIONS)
    named = (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1))
    steps = (_each_dimension(name, values, rank, least) for name, values, least in named)
    sizes = [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap in zip(x.shape[2:], weight.shape[2:], *steps, strict=True)
    ]
    checks.require(all(size > 0 for size in sizes), "x", "be at least as large as a filter, once padded", x.shape)
    if channels > 1 and x.stride(1) == 1:
        order = (0, *range(2, x.dim()), 1)
        return torch.empty_permuted((x.shape[0], weight.shape[0], *sizes), order, dtype=x.dtype, device=x.device)
    return x.new_empty((x.shape[0], weight.shape[0], *sizes))


_conv = define(
    "conv(Tensor x, Tensor weight, Tensor? bias=None, int[] stride=[1], int[] padding=[0], int[] dilation=[1], "
    'int groups=1, str activation="none") -> Tensor',
    _check,
    _reference,
    {"x": layout.strided, "weight": layout.filters},
    differentiable=True,
)
