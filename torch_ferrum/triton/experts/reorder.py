"""For weights in act-order: a copy of x for each pair, with the columns in the order of the pair's expert."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import Const, Count, Extent, Pointer, begin, tile
from torch_ferrum.triton.runtime.launcher import Kernel, tiling


@triton.jit
def _reorder(
    out: Pointer,
    x: Pointer,
    ids: Pointer,
    order: Pointer,
    rows: Count,
    width: Extent,
    x_stride: Extent,
    top_k: Count,
    experts: Count,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    pair, column, inside = tile(rows, width, ROWS, COLUMNS)
    expert = tl.load(ids + pair, pair < rows, -1).to(tl.int64)
    source = tl.load(order + expert * width + column, inside & (expert >= 0) & (expert < experts), -1)
    values = tl.load(x + pair // top_k * x_stride + source, (source >= 0) & (source < width), float("nan"))
    tl.store(out + pair * width + column, values, inside)


def reorder(out: Spec, x: Spec, ids: Spec, order: Spec) -> Launch:
    programs, cut = tiling(out.shape[0], out.shape[1], elements=1024)
    sizes = {"x_stride": x.matrix().strides[0], "top_k": ids.shape[1], "experts": order.shape[0]}
    return Kernel(_reorder, programs, out, x, ids, order, **sizes, **cut)
