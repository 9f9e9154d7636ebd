"""Convolution: our kernels, and oneDNN or the platform's library through torch."""

import functools

import torch
from torch import Tensor

from torch_ferrum.csrc import advantage, movement
from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Candidates, Launch, Spec, bucket, in_three_dimensions
from torch_ferrum.torch_internals import without_autocast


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
    settings = (*steps[0], *steps[1], *steps[2], ACTIVATIONS.index(activation))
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
        if groups % 8 == 0 or groups > 64:  # a partly filled vector is slow to load
            default = "depthwise"

    sizes = f"{bucket(out.numel // out.shape[1])} pixels, filters {list(weight.shape)}, {groups} groups, steps {steps}"
    problem = f"{str(x.dtype).removeprefix('torch.')} {sizes}, channels {'last' if x.strides[1] == 1 else 'first'}"
    return Candidates(problem, options, default, fallback="tiles")


def _with_innermost(spec: Spec, axis: int) -> Spec:
    """`spec` if that axis is contiguous, or else a new tensor in which it is."""
    if spec.strides[axis] == 1:
        return spec
    *others, _ = Spec.dense((*spec.shape[:axis], *spec.shape[axis + 1 :], spec.shape[axis]), *spec[2:4]).strides
    return spec._replace(strides=(*others[:axis], 1, *others[axis:]), misalignment=0)


def _depthwise(given: list[Spec], bias: Spec | None, settings: tuple[int, ...]) -> Launch:
    """Turning the tensors, so that the channels are innermost, takes less time than it saves."""
    turned = [_with_innermost(spec, axis) for spec, axis in zip(given, (1, 1, 0), strict=True)]
    launch = native.launch("conv_depthwise", *turned, bias, *settings)
    allocators = {at: spec.allocator() for at, spec in enumerate(turned) if spec is not given[at]}
    inward = {at: movement.relayout(turned[at], given[at]) for at in allocators if at > 0}
    outward = movement.relayout(given[0], turned[0]) if 0 in allocators else None

    def run(*tensors: Tensor | None) -> None:
        staged = list(tensors)
        for at, allocate in allocators.items():
            staged[at] = allocate()
        for at, copy in inward.items():
            copy(staged[at], tensors[at])
        launch(*staged)
        if outward:
            outward(tensors[0], staged[0])

    return run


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
