"""Weights that are `scale * (code - zero)` by groups of columns: GPTQ, AWQ, compressed-tensors and FP8."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.quant.layout import GROUPS, Layout
from torch_ferrum.quant.packing import BlockType, Fields


def on_arrays(function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """`function(xp, *arrays)`, where `xp` is torch on a GPU and numpy on the host.

    Many threads load at once, and on the host each torch op would start a team of threads of its own.
    """
    if tensors[0].is_cpu:
        return torch.from_numpy(function(np, *(tensor.numpy() for tensor in tensors)))
    return function(torch, *tensors)


def transposed(words: Tensor) -> Tensor:
    """A dense copy of a stack of matrices, each transposed."""
    if not words.is_cpu:
        return words.mT.contiguous()
    # Padding keeps rows that are a power of two apart from evicting each other.
    return torch.from_numpy(np.pad(words.numpy(), ((0, 0), (0, 0), (0, 17)))[..., :-17].swapaxes(1, 2).copy())


def split_nibbles(octets: Tensor) -> Tensor:
    """Along the last dimension, the lower first."""

    def spread(xp: Any, narrow: Any) -> Any:
        wide = xp.asarray(narrow, dtype=xp.int16)
        return (wide | wide << 4) & 0x0F0F

    return on_arrays(spread, octets).contiguous().view(torch.uint8)


def split_codes(octets: Tensor, bits: int) -> Tensor:
    """The codes that bytes hold with no gap, along the last dimension, the lowest first."""
    if bits in (4, 8):
        return octets if bits == 8 else split_nibbles(octets)
    runs = F.pad(octets.unflatten(-1, (-1, bits)), (0, 8 - bits)).view(torch.int64)  # of eight codes
    return torch.cat([(runs >> shift & (1 << bits) - 1).byte() for shift in range(0, 8 * bits, bits)], -1).flatten(-2)


def join_codes(codes: Tensor, bits: int) -> Tensor:
    """The reverse of `split_codes`."""
    eights = codes.contiguous().view(torch.int64)
    runs = functools.reduce(operator.or_, ((eights >> 8 * at & 255) << bits * at for at in range(8)))
    return runs.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)


def split_words(words: Tensor, bits: int) -> Tensor:
    """`split_codes` of int32 words."""
    return split_codes(words.clone(memory_format=torch.contiguous_format).view(torch.uint8), bits)


def joined_by_group(fields: list[Tensor], count: int) -> Tensor:
    """Rows of `count` blocks, each with its share of the bytes of every field. The first has a row for each row."""
    shares = (field.reshape(len(fields[0]), count, -1) for field in fields)
    return on_arrays(lambda xp, *arrays: xp.concatenate(arrays, -1), *shares).flatten(1)


def _columns(matrix: Tensor, indices: Tensor) -> Tensor:
    if matrix.is_cpu:
        return torch.from_numpy(matrix.numpy().take(indices.numpy(), 1))
    return matrix.index_select(1, indices.to(matrix.device))


class Grouping(NamedTuple):
    layout: Layout
    order: Tensor | None
    """The columns in the order in which they are packed, if that is not their own."""
    sources: Tensor
    """For each of the layout's groups, the stored group that it lies in."""

    @classmethod
    def of(cls, kind: str, bits: int, scale_dtype: torch.dtype, groups: Tensor) -> "Grouping":
        """`groups` has the group of each column."""
        in_order, order = groups.sort(stable=True)
        # An offset is the product of a scale and a zero point, which only float32 holds exactly.
        scale_bits = 16 if scale_dtype == torch.float16 and kind != "uint" else 32
        for size in GROUPS:
            if len(groups) % size == 0 and torch.equal(in_order[::size], in_order[size - 1 :: size]):
                needed = None if torch.equal(in_order, groups) else order.int()
                return cls(Layout(kind, bits, size, scale_bits), needed, in_order[::size].long())
        sizes = sorted(set(in_order.unique_consecutive(return_counts=True)[1].tolist()))
        raise ValueError(f"each group must have a multiple of {GROUPS[-1]} columns, got groups of {sizes}")

    def blocks(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> tuple[BlockType, Tensor]:
        """From codes, a byte each or with no gaps, with scales and, if they are unsigned, zero points `[N, groups]`."""
        layout, count = self.layout, len(self.sources)
        if self.order is not None:
            codes = codes if codes.shape[1] == len(self.order) else split_codes(codes, layout.bits)
            codes = _columns(codes, self.order)
        scales = scales.to(layout.scale_dtype)
        terms = scales[..., None] if zeros is None else torch.stack([scales, -scales * zeros], -1)
        octets = _columns(terms, self.sources).view(-1).view(torch.uint8)
        return _block_type(layout, codes.shape[1] // count), joined_by_group([codes, octets], count)


@functools.cache
def _block_type(layout: Layout, code_bytes: int) -> BlockType:
    def fields(blocks: Tensor) -> Fields:
        codes, terms = blocks[..., :code_bytes], blocks[..., code_bytes:].view(layout.scale_dtype)
        return codes if code_bytes == layout.group else split_codes(codes, layout.bits), terms, None

    return BlockType(layout, code_bytes + layout.terms * layout.scale_bits // 8, fields)
