"""A packed weight, as the kernels' planners see it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torch_ferrum.launch import Spec
from torch_ferrum.quant.layout import BLOCK, Layout


@dataclass(frozen=True, repr=False)
class _Constants:
    """A layout whose attributes count as constants in a kernel."""

    layout: Layout

    def __getattr__(self, name: str) -> Any:
        return tl.constexpr(getattr(self.layout, name))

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

    def shrinks(self, dtype: torch.dtype) -> bool:
        """Whether the weights may be decoded SHRINKAGE times too small, which is quicker. See decode.py."""
        return dtype == torch.bfloat16 and self.layout.kind in ("int", "iq") and self.layout.scale_bits == 16

    @property
    def arguments(self) -> dict[str, Any]:
        """Of every kernel that reads the weight."""
        tiles, groups, record_bytes = self.records.shape
        sizes = {"tiles": tiles, "tile_words": groups * record_bytes // 4, "blocks": self.blocks}
        return {**sizes, "LAYOUT": _Constants(self.layout)}
