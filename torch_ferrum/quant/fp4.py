"""MXFP4 and NVFP4 as safetensors files store them: codes of E2M1, two to a byte, and a byte for each 32 or 16."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ferrum.quant.grouped import joined_by_group
from torch_ferrum.quant.layout import Layout, fp4_layout
from torch_ferrum.quant.packing import BlockType, nibble_blocks


class Fp4(NamedTuple):
    """Has the part that `Grouping` has for integers."""

    layout: Layout
    order: None = None

    def blocks(self, codes: Tensor, block_scales: Tensor, scales: Tensor | None = None) -> tuple[BlockType, Tensor]:
        """From bytes `[N, K / 2]` and `[N, K / subgroup]`. NVFP4 also has the tensor's scale, as `[N, 1]`."""
        fields, count = [codes, block_scales.view(torch.uint8)], 2 * codes.shape[1] // self.layout.group
        if scales is not None:
            fields.append((scales.float() / 2).expand(-1, count).contiguous().view(torch.uint8))  # levels are doubled
        return nibble_blocks(self.layout), joined_by_group(fields, count)


def mxfp4(columns: int) -> Fp4:
    return Fp4(fp4_layout("mxfp", columns))


def nvfp4(columns: int) -> Fp4:
    return Fp4(fp4_layout("nvfp", columns))


def rescale(packed: Tensor, layout: Layout, scale: float) -> None:
    """Multiplies an NVFP4 weight on the host, in place."""
    packed.numpy()[..., layout.scales_start : layout.factors_start].view(np.float32)[...] *= scale
