"""A grouped GEMM for many tokens: the pairs are sorted by expert and cut into groups, each of which reads one matrix.

The weights are the tensor core's left operand, so a group may be as small as 16 rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import Const, Count, Pointer, begin
from torch_ferrum.triton.experts.hopper import ExpertHopper
from torch_ferrum.triton.experts.narrow import ExpertNarrow
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.experts.tiled import ExpertTile
from torch_ferrum.triton.runtime.launcher import Kernel

AnyTile = ExpertTile | ExpertNarrow | ExpertHopper


class Grouped(NamedTuple):
    rows: int
    first: AnyTile
    second: AnyTile
    up: AnyTile | None = None

    def table(self, product: ExpertGemm) -> Spec:
        """For each group, its expert and then its pairs. -1 stands for none."""
        pairs = product.ids.numel
        groups = min(pairs, pairs // self.rows + product.experts)
        return Spec.dense((groups, 1 + self.rows), torch.int32, product.x.device)

    def sort(self, product: ExpertGemm) -> Callable[[Tensor], Tensor]:
        """Makes the table from the ids."""
        table, experts = self.table(product), product.experts
        sizes = {"pairs": product.ids.numel, "groups": table.shape[0], "experts": experts, "ROWS": self.rows}
        at_once, warps = _sort_shape(bucket(product.ids.shape[0]) * product.ids.shape[1], experts)
        sizes |= {"EXPERTS": max(bucket(experts), 32), "AT_ONCE": at_once}
        kernel, new_table = Kernel(_sort, experts, table, product.ids, num_warps=warps, **sizes), table.allocator()

        def run(ids: Tensor) -> Tensor:
            kernel(result := new_table(), ids)
            return result

        return run

    def plan(self, products: Sequence[ExpertGemm]) -> list[Launch]:
        tiles, table = filter(None, (self.first, self.second, self.up)), self.table(products[0])
        return [tile.plan(product, table) for tile, product in zip(tiles, products, strict=True)]


def _sort_shape(pairs: int, experts: int) -> tuple[int, int]:
    """How many pairs a program takes at once, and its warps. With many experts, their counts need the registers."""
    if pairs <= 512:
        return 512, 8
    return (2048, 8) if pairs <= 2048 or experts > 512 else (4096, 16)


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
    """Each program fills the groups of one expert. It counts all experts' pairs to learn where those start."""
    begin(PDL)
    own, each, lane = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, AT_ONCE)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for start in range(0, pairs, AT_ONCE):
        expert = tl.load(ids + start + lane, start + lane < pairs, -1)
        exists = (expert >= 0) & (expert < experts)
        counts += tl.histogram(tl.where(exists, expert, 0).to(tl.int32), EXPERTS, exists)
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
