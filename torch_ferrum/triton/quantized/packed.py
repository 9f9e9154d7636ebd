"""A packed weight, as the kernels' planners see it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torch_ferrum.launch import Spec, bucket
from torch_ferrum.quant.codebooks import table_words
from torch_ferrum.quant.layout import BLOCK, Layout


@dataclass(frozen=True, repr=False)
class _Constants:
    """A layout whose attributes count as constants in a kernel."""

    layout: Layout

    def __getattr__(self, name: str) -> Any:
        return tl.constexpr(getattr(self.layout, name))

    @property
    def zero_code(self) -> Any:
        """The byte of a quad whose level is zero. A power of two, or 0."""
        levels, zero = self.layout.levels, self.layout.middle if self.layout.kind == "int" else 0
        return tl.constexpr(bucket(max(max(levels) + 1, -min(levels))) if levels else zero)

    @property
    def table(self) -> Any:
        """The codebook's levels plus the zero code, in four words."""
        return tl.constexpr(table_words((level + self.zero_code.value for level in self.layout.levels), "i"))

    @property
    def has_signs(self) -> Any:
        """Whether the codebook is eight `magnitudes`, and then their negatives."""
        levels = self.layout.levels
        return tl.constexpr(len(levels) == 16 and levels[8:] == tuple(-abs(level) for level in levels[:8]))

    @property
    def magnitudes(self) -> Any:
        return tl.constexpr(table_words(self.layout.levels[:8], "i"))

    @property
    def has_codebook(self) -> Any:
        return tl.constexpr(bool(self.layout.codebook))

    def __repr__(self) -> str:
        return repr(self.layout).replace("-", "_")


class Packed(NamedTuple):
    records: Spec
    layout: Layout

    @property
    def words(self) -> Spec:
        return self.records._replace(dtype=torch.int32)

    @property
    def blocks(self) -> int:
        """In a row."""
        return self.records.shape[1] * self.layout.group // BLOCK

    @property
    def is_small(self) -> bool:
        """Whether a block takes few registers to hold and to decode."""
        return self.layout.bits <= 4 and self.layout.terms == 1 and not self.layout.codebook

    def shrinks(self, dtype: torch.dtype) -> bool:
        """Whether the weights may be decoded SHRINKAGE times too small, which is quicker. See decode.py."""
        layout = self.layout
        return dtype == torch.bfloat16 and (bool(layout.codebook) or (layout.kind, layout.scale_bits) == ("int", 16))

    @property
    def arguments(self) -> dict[str, Any]:
        """Of every kernel that reads the weight."""
        tiles, groups, record_bytes = self.records.shape
        sizes = {"tiles": tiles, "tile_words": groups * record_bytes // 4, "blocks": self.blocks}
        return {**sizes, "LAYOUT": _Constants(self.layout)}
