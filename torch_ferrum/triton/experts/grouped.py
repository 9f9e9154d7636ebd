"""A grouped GEMM for many tokens: the pairs are sorted by expert and cut into groups, each of which reads one matrix.

The weights are the tensor core's left operand, so a group may be as small as 16 rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import Const, Count, Pointer, begin
from torch_ferrum.triton.experts.counting import count_pairs, most_groups, sorter
from torch_ferrum.triton.experts.hopper import ExpertHopper
from torch_ferrum.triton.experts.narrow import ExpertNarrow
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.experts.tiled import ExpertTile

AnyTile = ExpertTile | ExpertNarrow | ExpertHopper


class Grouped(NamedTuple):
    rows: int
    first: AnyTile
    second: AnyTile
    up: AnyTile | None = None

    def table(self, product: ExpertGemm) -> Spec:
        """For each group, its expert and then its pairs. -1 stands for none."""
        return Spec.dense((most_groups(product, self.rows), 1 + self.rows), torch.int32, product.x.device)

    def sort(self, product: ExpertGemm) -> Callable[[Tensor], Tensor]:
        return sorter(_sort, product, self.table(product), self.rows)

    def plan(self, products: Sequence[ExpertGemm]) -> list[Launch]:
        tiles, table = filter(None, (self.first, self.second, self.up)), self.table(products[0])
        return [tile.plan(product, table) for tile, product in zip(tiles, products, strict=True)]


@triton.jit
def _sort(
    table: Pointer,
    ids: Pointer,
    pairs: Count,
    groups: Count,
    experts: Count,
    ROWS: Const,
    EXPERTS: Const,
    AT_ONCE: Const,
    PDL: Const,
) -> None:
    """Each program fills the groups of one expert."""
    begin(PDL)
    own, each, lane = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, AT_ONCE)
    counts = count_pairs(ids, pairs, experts, EXPERTS, AT_ONCE)
    sizes = (counts + ROWS - 1) // ROWS
    first, count = tl.sum(tl.where(each < own, sizes, 0)), tl.sum(tl.where(each == own, counts, 0))

    placed = 0
    for start in range(0, pairs * (count > 0), AT_ONCE):
        is_own = tl.load(ids + start + lane, start + lane < pairs, -1) == own
        place = placed + tl.cumsum(is_own.to(tl.int32)) - 1
        group = table + (first + place // ROWS) * (1 + ROWS)
        tl.store(group, own, is_own & (place % ROWS == 0))
        tl.store(group + 1 + place % ROWS, start + lane, is_own)
        placed += tl.sum(is_own.to(tl.int32))
    row = tl.arange(0, ROWS)
    tl.store(table + (first + count // ROWS) * (1 + ROWS) + 1 + row, -1, (count % ROWS > 0) & (row >= count % ROWS))
    for spare in range(tl.sum(sizes) + own, groups, experts):
        tl.store(table + spare * (1 + ROWS), -1)
