"""Repacking only moves bits and adds constants, so a table can say how. It is found by packing one bit at a time."""

import functools
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.quant.layout import TILE
from torch_ferrum.quant.packing import BlockType


class Recipe(NamedTuple):
    """From one row's block, read as 32-bit words, to its values in a record."""

    values: Tensor
    """int64 `[:, 4]`: the offset of a run of 16 values, their size, what to add to each of their bytes, their moves."""
    moves: Tensor
    """int64 `[:, 3]`: a word, how far to rotate it left, and the bits to keep. Those of each value follow in turn."""


@functools.cache
def recipe_for(kind: BlockType) -> Recipe:
    layout, bit = kind.layout, torch.arange(8 * kind.block_bytes, device="cpu")
    probes = bit.new_zeros((len(bit) + 1, kind.block_bytes), dtype=torch.uint8)
    probes[bit, bit // 8] = (1 << bit % 8).byte()
    records, values, moves = kind.read(probes).pack()[:, 0], [], []
    sections = ((layout.scales_start, 4), (layout.factors_start, layout.scale_dtype.itemsize), (layout.record_bytes, 1))
    start = 0
    for end, size in sections:
        for offset in range(start, end, TILE * size):
            probed = records[:, offset : offset + TILE * size].reshape(-1, size)[: len(probes)]
            changes, masks = probed[:-1] - probed[-1], defaultdict[tuple[int, int], int](int)
            for (source, byte), change in zip(changes.nonzero().tolist(), changes[changes != 0].tolist(), strict=True):
                place = 8 * byte + change.bit_length() - 1
                masks[source // 32, (place - source) % 32] |= 1 << place
            values.append((offset, size, int.from_bytes(probed[-1].tolist(), "little"), len(masks)))
            moves += [(*move, mask) for move, mask in masks.items()]
        start = end
    return Recipe(bit.new_tensor(values), bit.new_tensor(moves))
