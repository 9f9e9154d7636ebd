"""The block types of GGUF files."""

import functools

import torch
from torch import Tensor

from torch_ferrum.quant.layout import Layout, fp4_layout
from torch_ferrum.quant.packing import BlockType, CodedType, Fields, as_scales, bit_fields, nibble_blocks


def _halves(data: Tensor) -> Tensor:
    return data.view(torch.float16)


def _scale_and_minimum(data: Tensor) -> Tensor:
    """The K types subtract their second term."""
    scale, minimum = _halves(data).unbind(-1)
    return torch.stack([scale, -minimum], -1)


def _four_bits(blocks: Tensor) -> Fields:
    return bit_fields(blocks[..., -16:], 4, 16), _halves(blocks[..., :-16]), None


def _five_bits(blocks: Tensor) -> Fields:
    codes = bit_fields(blocks[..., -16:], 4, 16) | bit_fields(blocks[..., -20:-16], 1, 1) << 4
    return codes, _halves(blocks[..., :-20]), None


def _q8_0(blocks: Tensor) -> Fields:
    return blocks[..., 2:] ^ 128, _halves(blocks[..., :2]), None


def _q2_k(blocks: Tensor) -> Fields:
    factors, codes, scales = blocks.split([16, 64, 4], -1)
    return bit_fields(codes, 2, 32), _scale_and_minimum(scales), bit_fields(factors, 4, 1)


def _q3_k(blocks: Tensor) -> Fields:
    high, low, factors_low, factors_high, scale = blocks.split([32, 64, 8, 4, 2], -1)
    factors = bit_fields(factors_low, 4, 8) | bit_fields(factors_high, 2, 4) << 4
    return bit_fields(low, 2, 32) | bit_fields(high, 1, 32) << 2, _halves(scale), factors - 32


def _six_bit_pairs(data: Tensor) -> Tensor:
    """Eight factors for the scale and eight for the minimum. The last four of each borrow the first four's top bits."""
    first, rest = data.split([8, 4], -1)
    last = bit_fields(rest, 4, 4) | first >> 6 << 4
    return torch.cat([part.unflatten(-1, (2, 4)) for part in (first & 63, last)], -1).transpose(-1, -2)


def _q4_k(blocks: Tensor) -> Fields:
    return bit_fields(blocks[..., -128:], 4, 32), _scale_and_minimum(blocks[..., :4]), _six_bit_pairs(blocks[..., 4:16])


def _q5_k(blocks: Tensor) -> Fields:
    low, scales, factors = _q4_k(blocks)
    return low | bit_fields(blocks[..., 16:48], 1, 32) << 4, scales, factors


def _q6_k(blocks: Tensor) -> Fields:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], -1)
    return bit_fields(low, 4, 64) | bit_fields(high, 2, 32) << 4, _halves(scale), factors


def _iq4_xs(blocks: Tensor) -> Fields:
    scale, factors_high, factors_low, codes = blocks.split([2, 2, 4, 128], -1)
    factors = bit_fields(factors_low, 4, 1) | bit_fields(factors_high, 2, 1) << 4
    return bit_fields(codes, 4, 16), _halves(scale), factors - 32


@functools.cache
def _mxfp4(layout: Layout) -> BlockType:
    def fields(blocks: Tensor) -> Fields:
        factors, codes = blocks.unflatten(-1, (-1, 17)).split([1, 16], -1)
        return bit_fields(codes, 4, 16), as_scales(blocks[..., :0], layout), factors

    return BlockType(layout, layout.group // 32 * 17, fields)


def _coded(decoder: str, layout: Layout, block_bytes: int, run: int = 1) -> CodedType:
    def expand(data: Tensor) -> tuple[BlockType, Tensor]:
        from torch_ferrum.quant import ggml_coded  # it needs the `models` extra

        blocks = data.contiguous().numpy().reshape(-1, block_bytes)
        expanded = ggml_coded.joined(*getattr(ggml_coded, decoder)(blocks))
        return nibble_blocks(layout, run), torch.from_numpy(expanded).view(len(data), -1)

    return CodedType(layout, block_bytes, expand)


def _nvfp4(layout: Layout) -> CodedType:
    return _coded("nvfp4", layout, layout.group // 64 * 36, run=8)


TYPES: dict[str, BlockType | CodedType] = {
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
    "IQ1_S": _coded("iq1_s", Layout("iq1s", 2, 256, 32, 32), 50),
    "IQ1_M": _coded("iq1_m", Layout("iq1m", 3, 256, 32, 16), 56),
    "IQ2_XXS": _coded("iq2_xxs", Layout("iq2s", 3, 256, 32, 32), 66),
    "IQ2_XS": _coded("iq2_xs", Layout("iq2s", 3, 256, 32, 16), 74),
    "IQ2_S": _coded("iq2_s", Layout("iq2s", 3, 256, 32, 16), 82),
    "IQ3_XXS": _coded("iq3_xxs", Layout("iq3xxs", 4, 256, 32, 32), 98),
    "IQ3_S": _coded("iq3_s", Layout("iq3s", 4, 256, 32, 32), 110),
    "MXFP4": _mxfp4(fp4_layout("mxfp", 32)),
    "NVFP4": _nvfp4(fp4_layout("nvfp", 64)),
}
"""Each with one of GGUF's blocks to a group."""


def block_type(name: str, columns: int) -> BlockType | CodedType:
    """For a weight of this width. Several of FP4's small blocks may share a record."""
    if name == "MXFP4":
        return _mxfp4(fp4_layout("mxfp", columns))
    return _nvfp4(fp4_layout("nvfp", columns)) if name == "NVFP4" else TYPES[name]
