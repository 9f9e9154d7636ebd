"""Into and out of a layout, in plain PyTorch on any device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.quant.layout import BLOCK, TILE, Layout


class Unpacked(NamedTuple):
    """A weight's fields, with a row for each of its rows and the columns in their natural order."""

    layout: Layout
    codes: Tensor
    """uint8 `[N, K]`."""
    scales: Tensor
    """`[N, K / group, layout.scales]`."""
    factors: Tensor | None = None
    """`[N, K / subgroup, terms]`, as int8 whatever the bytes mean."""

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
            factors = _factors(self.factors, layout).unflatten(1, (terms.shape[1], layout.group // layout.subgroup))
            terms = terms * factors if layout.scales else factors
        levels = _levels(self.codes, layout).unflatten(1, (*terms.shape[1:3], layout.subgroup or layout.group))
        values = levels * terms[..., :1]
        return (values + terms[..., 1:] if layout.terms == 2 else values).flatten(1)


Fields = tuple[Tensor, Tensor, Tensor | None]


def bit_fields(data: Tensor, width: int, run: int) -> Tensor:
    """Cuts bytes into fields of `width` bits: the lowest of each of `run` bytes, then the next lowest, and so on."""
    data, mask = data.contiguous(), (1 << width) - 1
    # Whole runs move as the widest elements that fit.
    unit = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(run, torch.complex128)
    runs = [(data >> shift & mask).unflatten(-1, (-1, run)).view(unit) for shift in range(0, 8, width)]
    return torch.stack(runs, -2).view(torch.uint8).flatten(-3)


def as_scales(octets: Tensor, layout: Layout) -> Tensor:
    """The scales that these bytes of each block hold, wherever they lie."""
    scales = octets.new_empty((*octets.shape[:-1], layout.scales), dtype=layout.scale_dtype)
    if layout.scales:
        scales.view(torch.uint8).copy_(octets)
    return scales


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


class CodedType(NamedTuple):
    """Blocks that take more than moving their bits, such as looking them up."""

    layout: Layout
    block_bytes: int
    expand: Callable[[Tensor], tuple[BlockType, Tensor]]
    """From rows of bytes on the host to the same weights in plain blocks."""

    def read(self, data: Tensor) -> Unpacked:
        kind, blocks = self.expand(data.cpu())
        return kind.read(blocks.to(data.device))


@functools.cache
def nibble_blocks(layout: Layout, run: int = 1) -> BlockType:
    """A group's codes in nibbles, ordered as in `bit_fields`, then its factors and then its scale."""
    sizes = [layout.group // 2, layout.group // layout.subgroup, layout.scale_bits // 8]

    def fields(blocks: Tensor) -> Fields:
        codes, factors, scales = blocks.split(sizes, -1)
        return bit_fields(codes, 4, run) & (1 << layout.bits) - 1, as_scales(scales, layout), factors

    return BlockType(layout, sum(sizes), fields)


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
        return section.movedim(-1, 1).flatten(0, 1)[:rows]

    factors = by_row(factors).flatten(1)
    factors = factors.unflatten(1, (factors.shape[1] // layout.terms, layout.terms))
    return Unpacked(layout, codes, by_row(scales), factors if layout.subgroup else None)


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


def _factors(factors: Tensor, layout: Layout) -> Tensor:
    if layout.factors == "e8m0":
        exponent = factors.int() & 255
        return torch.maximum(exponent - 1 << 23, exponent + 1 << 21).view(torch.float32)  # the lowest two are subnormal
    return (factors.short() << 7).view(torch.float16).float() * 256 if layout.factors == "e4m3" else factors


def _levels(codes: Tensor, layout: Layout) -> Tensor:
    if layout.kind == "fp":
        return codes.view(torch.float8_e4m3fn).float()
    if layout.levels:
        return torch.tensor(layout.levels, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float() - (layout.middle if layout.kind == "int" else 0)
