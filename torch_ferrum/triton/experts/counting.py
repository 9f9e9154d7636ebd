"""What the two sorts share. Each has a program for each expert, which counts all pairs to learn where its own go."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Spec, bucket
from torch_ferrum.triton.common.language import Block, Const, Count, Pointer
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.runtime.launcher import Kernel


def most_groups(product: ExpertGemm, rows: int) -> int:
    return min(product.ids.numel, product.ids.numel // rows + product.experts)


def sorter(function: Any, product: ExpertGemm, routes: Spec, rows: int) -> Callable[[Tensor], Tensor]:
    """Makes the routes from the ids, for groups of up to that many rows."""
    (tokens, top_k), experts, new_routes = product.ids.shape, product.experts, routes.allocator()
    at_once, warps = _sort_shape(bucket(tokens) * top_k, experts)
    sizes = {"pairs": product.ids.numel, "groups": most_groups(product, rows), "experts": experts}
    constants = {"ROWS": rows, "EXPERTS": max(bucket(experts), 32), "AT_ONCE": at_once}
    kernel = Kernel(function, experts, routes, product.ids, num_warps=warps, **sizes, **constants)

    def sort(ids: Tensor) -> Tensor:
        kernel(result := new_routes(), ids)
        return result

    return sort


def _sort_shape(pairs: int, experts: int) -> tuple[int, int]:
    """How many pairs a program takes at once, and its warps. With many experts, their counts need the registers."""
    if pairs <= 512:
        return 512, 8
    return (2048, 8) if pairs <= 2048 or experts > 512 else (4096, 16)


@triton.jit
def count_pairs(ids: Pointer, pairs: Count, experts: Count, EXPERTS: Const, AT_ONCE: Const) -> Block:
    counts, lane = tl.zeros((EXPERTS,), tl.int32), tl.arange(0, AT_ONCE)
    for start in range(0, pairs, AT_ONCE):
        expert = tl.load(ids + start + lane, start + lane < pairs, -1)
        exists = (expert >= 0) & (expert < experts)
        counts += tl.histogram(tl.where(exists, expert, 0).to(tl.int32), EXPERTS, exists)
    return counts
