"""Quantizes float weights and activations by rounding each to the nearest level. It needs no calibration data."""

import torch
from torch import Tensor

from torch_ferrum.quant.layout import BLOCK, Layout, widest_group
from torch_ferrum.quant.packing import Unpacked

SCHEMES = ("int4", "int8", "fp8")
ACTIVATION_FORMATS = ("float", "fp8", "int8")
LEAST_MAGNITUDE = 2.0**-100
"""Stands in for a row's largest if that is smaller, and its reciprocal might overflow."""


def layout_for(scheme: str, columns: int) -> Layout:
    if scheme not in SCHEMES:
        raise ValueError(f"quantize must be one of {', '.join(SCHEMES)}, got {scheme!r}")
    if columns < 1 or columns % BLOCK:
        raise ValueError(f"the input width must be a positive multiple of {BLOCK}, got {columns}")
    return Layout("fp", 8, widest_group(columns), 32) if scheme == "fp8" else Layout("int", int(scheme[-1]), BLOCK)


def round_to(layout: Layout, weight: Tensor) -> Unpacked:
    """`layout` comes from `layout_for`."""
    groups = weight.float().unflatten(1, (-1, layout.group))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # Integers reach one step further below zero than above, so the largest magnitude goes there, whatever its sign.
    lowest = torch.finfo(torch.float8_e4m3fn).min if layout.kind == "fp" else -layout.middle
    scales = (torch.where(high > -low, high, low) / lowest).to(layout.scale_dtype)
    levels = groups / scales.float().masked_fill(scales == 0, 1)
    if layout.kind == "fp":
        codes = levels.clamp_(lowest, -lowest).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = levels.round_().clamp_(lowest, -lowest - 1).to(torch.int8).view(torch.uint8) + layout.middle
    return Unpacked(layout, codes.flatten(1), scales)


def round_activations(x: Tensor, activations: str) -> Tensor:
    """The most that `quantized_gemm` may do to x. A row has one scale, which puts its largest magnitude at the top."""
    if activations == "float":
        return x
    top = torch.finfo(torch.float8_e4m3fn).max if activations == "fp8" else torch.iinfo(torch.int8).max
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE)
    levels = x.float() * (top / largest)
    levels = levels.to(torch.float8_e4m3fn) if activations == "fp8" else levels.round()
    return (levels.double() * largest / top).to(x.dtype)
