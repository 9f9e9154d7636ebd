"""Into and out of a layout, in plain PyTorch on any device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.quant.layout import BLOCK, IQ4_LEVELS, TILE, Layout


class Unpacked(NamedTuple):
    """A weight's fields, with a row for each of its rows and the columns in their natural order."""

    layout: Layout
    codes: Tensor
    """uint8 `[N, K]`."""
    scales: Tensor
    """`[N, K / group, terms]`."""
    factors: Tensor | None = None
    """int8 `[N, K / subgroup, terms]`."""

    def pack(self) -> Tensor:
        layout = self.layout
        packed = self.codes.new_empty(layout.shape(*self.codes.shape))
        planes, scales, factors = _sections(packed, layout)
        # Codes move in pairs, which halves the cost of the shuffle. A half block is [2][t], and a quad takes [:][t].
        halves = _tiled(self.codes, packed).view(torch.int16).unflatten(-1, (layout.group // BLOCK, 2, 2, 4))
        quads = torch.stack(halves.permute(4, 5, 6, 0, 1, 3, 2).unbind(1), -1).view(torch.int32).squeeze(-1)
        low = 0
        for width, plane in zip(layout.planes, planes, strict=True):
            if width == 8:
                plane.copy_(quads.flatten(0, 1))
            else:
                bits = quads if width == layout.bits else quads >> low & _ones(width)
                first, *others = bits.reshape(8 // width, *plane.shape)
                for index, other in enumerate(others, start=1):
                    first = first | other << index * width
                plane.copy_(first)
            low += width
        scales.copy_(_tiled(self.scales, packed).transpose(-1, -2))
        if self.factors is not None:
            factors.copy_(_tiled(self.factors, packed).transpose(-1, -2))
        return packed

    def dequantize(self) -> Tensor:
        """In float32, which holds each product exactly unless the scales are float32 themselves."""
        layout, terms = self.layout, self.scales.float()[:, :, None]
        if self.factors is not None:
            terms = terms * self.factors.unflatten(1, (terms.shape[1], layout.group // layout.subgroup))
        levels = _levels(self.codes, layout).unflatten(1, (*terms.shape[1:3], layout.subgroup or layout.group))
        values = levels * terms[..., :1]
        return (values + terms[..., 1:] if layout.terms == 2 else values).flatten(1)


Fields = tuple[Tensor, Tensor, Tensor | None]


class BlockType(NamedTuple):
    """How a checkpoint stores a row: as a block of bytes for each of the layout's groups."""

    layout: Layout
    block_bytes: int
    fields: Callable[[Tensor], Fields]
    """From uint8 `[N, blocks, bytes]` to codes, scales and factors."""

    def read(self, data: Tensor) -> Unpacked:
        """`data` is uint8 `[N, row_bytes]`."""
        blocks = data.clone() if data.storage_offset() % 2 else data
        codes, scales, factors = self.fields(blocks.contiguous().unflatten(1, (-1, self.block_bytes)))
        if factors is not None:
            factors = factors.reshape(len(data), -1, self.layout.terms).view(torch.int8)
        return Unpacked(self.layout, codes.flatten(1), scales, factors)


def unpack(packed: Tensor, layout: Layout, rows: int) -> Unpacked:
    planes, scales, factors = _sections(packed.clone(memory_format=torch.contiguous_format), layout)
    fields, low = [], 0
    for width, plane in zip(layout.planes, planes, strict=True):
        fields.append(torch.cat([plane >> shift & _ones(width) for shift in range(0, 8, width)]) << low)
        low += width
    quads = sum(fields[1:], fields[0]).unflatten(0, (2, 4))
    codes = torch.stack([quads >> shift for shift in range(0, 32, 8)]).to(torch.uint8).unflatten(0, (2, 2))
    codes = codes.permute(4, 7, 5, 6, 2, 0, 3, 1).flatten(2).flatten(0, 1)[:rows]

    def by_row(section: Tensor) -> Tensor:
        return section.unflatten(2, (section.shape[2] // layout.terms, layout.terms)).movedim(-1, 1).flatten(0, 1)

    scales, factors = (by_row(section)[:rows].flatten(1, 2) for section in (scales, factors))
    return Unpacked(layout, codes, scales, factors if layout.subgroup else None)


def _sections(packed: Tensor, layout: Layout) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """Views of each plane as `[word, tile, group, block, 16]`, and of scales and factors as `[tile, group, :, 16]`."""

    def section(dtype: torch.dtype, start: int, end: int) -> Tensor:
        values = packed.view(dtype)[..., start // dtype.itemsize : end // dtype.itemsize]
        return values.unflatten(-1, (values.shape[-1] // TILE, TILE))

    words = section(torch.int32, 0, layout.scales_start).unflatten(2, (layout.group // BLOCK, layout.bits))
    return (
        words.movedim(3, 0).split(layout.planes),
        section(layout.scale_dtype, layout.scales_start, layout.factors_start),
        section(torch.int8, layout.factors_start, layout.record_bytes),
    )


def _tiled(field: Tensor, packed: Tensor) -> Tensor:
    """`[tile, group, 16, a row's values in the group]`, with zeros for the rows that fill the last tile."""
    tiles, groups, _ = packed.shape
    rows = field.flatten(1)
    rows = F.pad(rows, (0, 0, 0, -len(rows) % TILE)) if len(rows) % TILE else rows.contiguous()
    return rows.view(tiles, TILE, groups, rows.shape[1] // groups).transpose(1, 2)


def _ones(width: int) -> int:
    """The low `width` bits of each byte of an int32."""
    return -1 if width == 8 else 0x01010101 * ((1 << width) - 1)


def _levels(codes: Tensor, layout: Layout) -> Tensor:
    if layout.kind == "fp":
        return codes.view(torch.float8_e4m3fn).float()
    if layout.kind == "iq":
        return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float() - (layout.middle if layout.kind == "int" else 0)
