"""Convolution."""

from torch_ferrum.csrc import native
from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.launch import Launch, Spec, in_three_dimensions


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
) -> Launch:
    tensors, steps = in_three_dimensions((out, x, weight), stride, padding, dilation)
    return native.launch("conv", *tensors, bias, *steps[0], *steps[1], *steps[2], ACTIVATIONS.index(activation))
