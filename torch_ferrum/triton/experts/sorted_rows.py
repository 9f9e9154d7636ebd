"""Gives each pair a row in the order of the experts, so that TMA can copy a group's rows of x as one block.

The first products write their rows in that order too, and the last one returns to the order of `ids`.

The *routes* are int32: each pair's row, each row's pair, the number of groups, and for each group its expert, its first
row and how many rows it has. The sort and the gather let the next kernel start only once all earlier ones have ended.
So a product of unrounded rows may read the routes and its weights while it waits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    load_float,
    program,
)
from torch_ferrum.triton.experts.counting import count_pairs, most_groups, sorter
from torch_ferrum.triton.experts.eight_bit import ExpertEightBit
from torch_ferrum.triton.experts.operands import arranged
from torch_ferrum.triton.experts.persistent import ExpertPersistent
from torch_ferrum.triton.experts.pipeline import GROUP_FIELDS
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.runtime.launcher import Kernel

MAX_WIDTH = 16384
"""One program holds a row of x."""

SortedTile = ExpertPersistent | ExpertEightBit


class SortedRows(NamedTuple):
    rows: int
    first: SortedTile
    second: SortedTile
    up: SortedTile | None = None

    def routes(self, product: ExpertGemm) -> Spec:
        size = 2 * product.ids.numel + 1 + GROUP_FIELDS.value * most_groups(product, self.rows)
        return Spec.dense((size,), torch.int32, product.x.device)

    def sort(self, product: ExpertGemm) -> Callable[[Tensor], Tensor]:
        return sorter(_sort, product, self.routes(product), self.rows)

    def plan(self, products: Sequence[ExpertGemm]) -> list[Launch]:
        return list(map(self._plan, filter(None, (self.first, self.second, self.up)), products))

    def _plan(self, tile: SortedTile, product: ExpertGemm) -> Launch:
        routes, x, pairs = self.routes(product), product.x, product.ids.numel
        if product.is_down or isinstance(tile, ExpertEightBit):
            return tile.plan(product, routes, self.rows)
        rows, width = Spec.dense((pairs, x.shape[1]), x.dtype, x.device), bucket(x.shape[1])
        multiply, new_rows = tile.plan(product._replace(x=rows), routes, self.rows), rows.allocator()
        sizes = {"K": x.shape[1], "eps": product.eps, "COLUMNS": width, **product.arguments}
        gather = Kernel(
            _gather, x.shape[0], rows, x, product.norm_weight, routes, num_warps=max(width // 1024, 2), **sizes
        )

        def run(out: Tensor, x: Tensor, stack: Tensor, bias: Tensor, norm_weight: Tensor, routes: Tensor) -> None:
            gather(gathered := new_rows(), x, norm_weight, routes)
            multiply(out, gathered, stack, bias, None, routes)

        return run


@triton.jit
def _sort(
    routes: Pointer, ids: Pointer, pairs: Count, experts: Count, ROWS: Const, EXPERTS: Const, AT_ONCE: Const, PDL: Const
) -> None:
    """Each program places the pairs of one expert. The first also gives those of no expert the row -1."""
    await_earlier_kernels(PDL)
    let_next_kernel_start(PDL)
    own, each, lane = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, AT_ONCE)
    counts = count_pairs(ids, pairs, experts, EXPERTS, AT_ONCE)
    sizes = tl.where(each < own, (counts + ROWS - 1) // ROWS, 0)
    first_group, first_row = tl.sum(sizes), tl.sum(tl.where(each < own, counts, 0))
    count, placed = tl.sum(tl.where(each == own, counts, 0)), 0
    for start in range(0, pairs * ((count > 0) | (own == 0)), AT_ONCE):
        pair = start + lane
        expert = tl.load(ids + pair, pair < pairs, -1)
        is_own = expert == own
        place = placed + tl.cumsum(is_own.to(tl.int32)) - 1
        is_stray = (own == 0) & (pair < pairs) & ((expert < 0) | (expert >= experts))
        tl.store(routes + pair, tl.where(is_own, first_row + place, -1), is_own | is_stray)
        tl.store(routes + pairs + first_row + place, pair, is_own)
        placed += tl.sum(is_own.to(tl.int32))
    for start in range(0, count, ROWS):
        group = routes + 2 * pairs + 1 + (first_group + start // ROWS) * GROUP_FIELDS
        tl.store(group, own)
        tl.store(group + 1, first_row + start)
        tl.store(group + 2, tl.minimum(count - start, ROWS))
    tl.store(routes + 2 * pairs, first_group + tl.cdiv(count, ROWS), own == experts - 1)


@triton.jit
def _gather(
    out: Pointer,
    x: Pointer,
    norm_weight: Pointer,
    routes: Pointer,
    K: Extent,
    x_stride: Extent,
    eps: Real,
    pairs_per_row: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    """With a norm to apply, x is the op's own, which was complete before the sort began."""
    await_earlier_kernels(PDL and norm_weight is None)
    column = tl.arange(0, COLUMNS)
    source: Block = tl.max_contiguous(tl.multiple_of(arranged(column), 4), 4)
    row = tl.load(x + program() * x_stride + source, column < K, 0.0)
    if norm_weight is not None:
        values, gains = row.to(tl.float32), load_float(norm_weight + source, column < K)
        row = (values * tl.rsqrt(tl.sum(values * values) / tl.cast(K, tl.float32) + eps) * gains).to(row.dtype)
    await_earlier_kernels(PDL)
    let_next_kernel_start(PDL)
    for first in tl.static_range(0, pairs_per_row, 8):
        places = ()
        for slot in tl.static_range(first, min(first + 8, pairs_per_row)):
            places += (tl.load(routes + program() * pairs_per_row + slot),)
        for slot in tl.static_range(len(places)):
            tl.store(out + places[slot] * K + column, row, (places[slot] >= 0) & (column < K))
