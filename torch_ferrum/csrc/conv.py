"""Convolution: our kernels, and oneDNN or the platform's library through torch."""

import functools

import torch
from torch import Tensor

from torch_ferrum.csrc import advantage, movement
from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Candidates, Launch, Spec, Staging, bucket, in_three_dimensions, through_copies
from torch_ferrum.torch_internals import without_autocast

_VECTOR_CHANNELS, _MANY_CHANNELS = 8, 64
"""A partly filled vector of channels is slow to load, which only many whole ones make up for."""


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
    tensors, steps = in_three_dimensions((out, x, weight), stride, padding, dilation)
    settings = (*steps.stride, *steps.padding, *steps.dilation, ACTIVATIONS.index(activation))
    rank = len(x.shape) - 2
    through_torch = functools.partial(_through_torch, out, [each[-rank:] for each in steps], groups, activation)
    options = {
        "tiles": functools.partial(native.launch, "conv", *tensors, bias, *settings),
        "torch in float32": functools.partial(through_torch, torch.float32),
    }
    default = "tiles" if advantage.conv(out, weight, groups=groups, captured=False) else "torch in float32"
    # Elsewhere torch's 16-bit convolutions are many times slower than its float32 ones.
    if x.dtype == torch.bfloat16 and native.instruction_set() == "avx512":
        options["torch"] = functools.partial(through_torch, x.dtype)
        if default != "tiles" and activation in ("none", "relu"):  # the others would round twice
            default = "torch"
    if 1 < groups == x.shape[1] == out.shape[1]:
        options["depthwise"] = functools.partial(_depthwise, tensors, bias, settings)
        if groups % _VECTOR_CHANNELS == 0 or groups > _MANY_CHANNELS:
            default = "depthwise"

    pixels = bucket(out.numel // out.shape[1])
    sizes = f"{pixels} pixels, filters {list(weight.shape)}, {groups} groups, steps {list(steps)}"
    problem = f"{str(x.dtype).removeprefix('torch.')} {sizes}, channels {'last' if x.strides[1] == 1 else 'first'}"
    return Candidates(problem, options, default, fallback="tiles")


def _with_innermost(spec: Spec, axis: int) -> Spec:
    """`spec` if that axis is contiguous, or else a new tensor in which it is."""
    if spec.strides[axis] == 1:
        return spec
    *others, _ = Spec.dense(
        (*spec.shape[:axis], *spec.shape[axis + 1 :], spec.shape[axis]), spec.dtype, spec.device
    ).strides
    return spec._replace(strides=(*others[:axis], 1, *others[axis:]), misalignment=0)


def _depthwise(given: list[Spec], bias: Spec | None, settings: tuple[int, ...]) -> Launch:
    """Transposing the tensors, so that the channels are innermost, takes less time than it saves."""
    out, x, weight = given
    tensors = [Staging(spec, _with_innermost(spec, axis)) for spec, axis in ((out, 1), (x, 1), (weight, 0))]
    launch = native.launch("conv_depthwise", *(each.needed for each in tensors), bias, *settings)
    staged = {at: each for at, each in enumerate(tensors) if each.needed is not each.given}
    return through_copies(launch, movement.relayout, staged, read=(1, 2), written=(0,))


def _through_torch(out: Spec, steps: list[tuple[int, ...]], groups: int, activation: str, dtype: torch.dtype) -> Launch:
    sums = Spec.dense((1, out.numel), dtype, out.device)
    activate = native.launch("gemm_epilogue", sums, sums, None, ACTIVATIONS.index(activation), False)
    stride, padding, dilation = steps

    def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        with without_autocast():
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
            result = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
            if activation != "none":
                activate(result, result, None)  # it has no gaps, and the order of its elements does not matter
            out.copy_(result)

    return run
