"""The weighted sum of each token's pairs, in the order of `ids`."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import Const, Count, Extent, Pointer, begin, load_float
from torch_ferrum.triton.runtime.launcher import Kernel

_COLUMNS = tl.constexpr(512)


@triton.jit
def _combine(
    out: Pointer,
    parts: Pointer,
    ids: Pointer,
    weights: Pointer,
    residual: Pointer,
    top_k: Count,
    experts: Count,
    width: Extent,
    residual_stride: Extent,
    SLOTS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    across = tl.cast(tl.cdiv(width, _COLUMNS), tl.int32)
    token = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_COLUMNS,), tl.float32)
    if residual is not None:
        total = load_float(residual + token * residual_stride + column, column < width)
    for first in range(0, top_k, SLOTS):
        for step in tl.static_range(SLOTS):
            pair, is_slot = token * top_k + first + step, first + step < top_k
            expert = tl.load(ids + pair, is_slot, -1)
            # A stray pair's row is garbage. Reading it all the same keeps the loads from waiting for each other.
            part = load_float(parts + pair * width + column, is_slot & (column < width))
            total += tl.where((expert >= 0) & (expert < experts), load_float(weights + pair, is_slot) * part, 0.0)
    tl.store(out + token * width + column, total, column < width)


def combine(out: Spec, parts: Spec, ids: Spec, weights: Spec, residual: Spec | None, experts: int) -> Launch:
    (tokens, width), top_k = out.shape, ids.shape[1]
    return Kernel(
        _combine,
        tokens * triton.cdiv(width, _COLUMNS.value),
        *(out, parts, ids, weights, residual),
        top_k=top_k,
        experts=experts,
        width=width,
        residual_stride=residual.strides[0] if residual else 0,
        SLOTS=min(bucket(top_k), 8),
        num_warps=2,
    )
