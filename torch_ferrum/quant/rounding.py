"""Quantizes float weights and activations by rounding to the nearest level. It needs no calibration data."""

import torch
from torch import Tensor

from torch_ferrum.quant.layout import BLOCK, Layout, widest_group
from torch_ferrum.quant.packing import Unpacked

SCHEMES = ("int4", "int5", "int6", "int8", "fp8")
ACTIVATION_FORMATS = ("float", "fp8", "int8")
LEAST_MAGNITUDE = 2.0**-100
"""Stands in for a row's largest if that is smaller, and its reciprocal might overflow."""
_REACHES = {
    4: (-1, -0.6, -0.3, 0, 0.25, 0.5, 0.8),
    5: (-1.4, -1, -0.6, -0.3, 0, 0.25, 0.5, 0.8),
    6: (-3, -2.5, -2, -1.5, -1, -0.6, -0.3, 0, 0.3, 0.6),
}
"""By bits, the scales that are tried: how many steps beyond the lowest level each puts a group's largest magnitude."""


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
    scales = torch.where(high > -low, high, low) / lowest
    if layout.bits in _REACHES:
        scales *= _best_stretch(groups / scales.masked_fill(scales == 0, 1), layout)
    scales = scales.to(layout.scale_dtype)
    levels = groups / scales.float().masked_fill(scales == 0, 1)
    if layout.kind == "fp":
        codes = levels.clamp_(lowest, -lowest).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = levels.round_().clamp_(lowest, -lowest - 1).to(torch.int8).view(torch.uint8) + layout.middle
    return Unpacked(layout, codes.flatten(1), scales)


def _best_stretch(steps: Tensor, layout: Layout) -> Tensor:
    """The factor for each group's scale that leaves the least squared error. `steps` are the weights over that scale.

    Large weights count for more, since they tend to meet large activations: clipping them costs more than it shows.
    """
    importance = steps.square()
    importance += importance.mean(-1, keepdim=True)
    weighted, levels = importance * steps, torch.empty_like(steps)
    products, squares = [], []
    for reach in _REACHES[layout.bits]:
        torch.mul(steps, 1 + reach / layout.middle, out=levels).round_().clamp_(-layout.middle, layout.middle - 1)
        products.append(torch.linalg.vecdot(weighted, levels))
        squares.append(torch.linalg.vecdot(importance, levels.square_()))
    # For given levels, least squares gives the factor. The error falls by that times the product.
    stretches = torch.stack(products, -1) / torch.stack(squares, -1).clamp_(min=1)
    return stretches.gather(-1, (stretches * torch.stack(products, -1)).argmax(-1, keepdim=True))


def round_activations(x: Tensor, activations: str) -> Tensor:
    """The most that `quantized_gemm` may do to x. A row has one scale, which puts its largest magnitude at the top."""
    if activations == "float":
        return x
    top = torch.finfo(torch.float8_e4m3fn).max if activations == "fp8" else torch.iinfo(torch.int8).max
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE)
    levels = x.float() * (top / largest)
    levels = levels.to(torch.float8_e4m3fn) if activations == "fp8" else levels.round()
    return (levels.double() * largest / top).to(x.dtype)
