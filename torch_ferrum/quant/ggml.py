"""The block types of GGUF files."""

import torch
from torch import Tensor

from torch_ferrum.quant.layout import Layout
from torch_ferrum.quant.packing import BlockType, Fields


def _fields(data: Tensor, width: int, run: int) -> Tensor:
    """Cuts bytes into fields of `width` bits: the lowest of each of `run` bytes, then the next lowest, and so on."""
    data, mask = data.contiguous(), (1 << width) - 1
    # Whole runs move as the widest elements that fit.
    unit = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(run, torch.complex128)
    runs = [(data >> shift & mask).unflatten(-1, (-1, run)).view(unit) for shift in range(0, 8, width)]
    return torch.stack(runs, -2).view(torch.uint8).flatten(-3)


def _halves(data: Tensor) -> Tensor:
    return data.view(torch.float16)


def _scale_and_minimum(data: Tensor) -> Tensor:
    """The K types subtract their second term."""
    scale, minimum = _halves(data).unbind(-1)
    return torch.stack([scale, -minimum], -1)


def _four_bits(blocks: Tensor) -> Fields:
    return _fields(blocks[..., -16:], 4, 16), _halves(blocks[..., :-16]), None


def _five_bits(blocks: Tensor) -> Fields:
    codes = _fields(blocks[..., -16:], 4, 16) | _fields(blocks[..., -20:-16], 1, 1) << 4
    return codes, _halves(blocks[..., :-20]), None


def _q8_0(blocks: Tensor) -> Fields:
    return blocks[..., 2:] ^ 128, _halves(blocks[..., :2]), None


def _q2_k(blocks: Tensor) -> Fields:
    factors, codes, scales = blocks.split([16, 64, 4], -1)
    return _fields(codes, 2, 32), _scale_and_minimum(scales), _fields(factors, 4, 1)


def _q3_k(blocks: Tensor) -> Fields:
    high, low, factors_low, factors_high, scale = blocks.split([32, 64, 8, 4, 2], -1)
    factors = _fields(factors_low, 4, 8) | _fields(factors_high, 2, 4) << 4
    return _fields(low, 2, 32) | _fields(high, 1, 32) << 2, _halves(scale), factors - 32


def _six_bit_pairs(data: Tensor) -> Tensor:
    """Eight factors for the scale and eight for the minimum. The last four of each borrow the first four's top bits."""
    first, rest = data.split([8, 4], -1)
    last = _fields(rest, 4, 4) | first >> 6 << 4
    return torch.cat([part.unflatten(-1, (2, 4)) for part in (first & 63, last)], -1).transpose(-1, -2)


def _q4_k(blocks: Tensor) -> Fields:
    return _fields(blocks[..., -128:], 4, 32), _scale_and_minimum(blocks[..., :4]), _six_bit_pairs(blocks[..., 4:16])


def _q5_k(blocks: Tensor) -> Fields:
    low, scales, factors = _q4_k(blocks)
    return low | _fields(blocks[..., 16:48], 1, 32) << 4, scales, factors


def _q6_k(blocks: Tensor) -> Fields:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], -1)
    return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, _halves(scale), factors


def _iq4_xs(blocks: Tensor) -> Fields:
    scale, factors_high, factors_low, codes = blocks.split([2, 2, 4, 128], -1)
    factors = _fields(factors_low, 4, 1) | _fields(factors_high, 2, 1) << 4
    return _fields(codes, 4, 16), _halves(scale), factors - 32


TYPES = {
    "Q4_0": BlockType(Layout("int", 4, 32), 18, _four_bits),
    "Q4_1": BlockType(Layout("uint", 4, 32), 20, _four_bits),
    "Q5_0": BlockType(Layout("int", 5, 32), 22, _five_bits),
    "Q5_1": BlockType(Layout("uint", 5, 32), 24, _five_bits),
    "Q8_0": BlockType(Layout("int", 8, 32), 34, _q8_0),
    "Q2_K": BlockType(Layout("uint", 2, 256, subgroup=16), 84, _q2_k),
    "Q3_K": BlockType(Layout("int", 3, 256, subgroup=16), 110, _q3_k),
    "Q4_K": BlockType(Layout("uint", 4, 256, subgroup=32), 144, _q4_k),
    "Q5_K": BlockType(Layout("uint", 5, 256, subgroup=32), 176, _q5_k),
    "Q6_K": BlockType(Layout("int", 6, 256, subgroup=16), 210, _q6_k),
    "IQ4_NL": BlockType(Layout("iq", 4, 32), 18, _four_bits),
    "IQ4_XS": BlockType(Layout("iq", 4, 256, subgroup=32), 136, _iq4_xs),
}
