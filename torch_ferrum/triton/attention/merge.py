"""`merge_attention`: two finished results, as one."""

from typing import Any

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.attention.softmax import LOG2_E, State, finished, merged
from torch_ferrum.triton.common.language import INF, Block, Const, Count, Extent, Extents, Pointer, begin, tile
from torch_ferrum.triton.runtime.launcher import Kernel, tiling


@triton.jit
def _offset(row: Block, strides: Extents, tokens: Count, HEADS: Const) -> Block:
    token = (row // HEADS).to(tl.int32)
    return (
        (token // tokens).to(tl.int64) * strides[0]
        + row % HEADS * strides[1]
        + (token % tokens).to(tl.int64) * strides[2]
    )


@triton.jit
def _state(values: Pointer, lse: Pointer, inside: Block, live: Block) -> State:
    row_max = tl.load(lse, live, -INF).reshape(lse.shape[0])
    has_keys = row_max != -INF
    values = tl.where(has_keys[:, None], tl.load(values, inside, 0.0).to(tl.float32), 0.0)
    return State(values, row_max, has_keys.to(tl.float32))


@triton.jit
def _merge_attention(
    out: Pointer,
    lse: Pointer,
    out_a: Pointer,
    lse_a: Pointer,
    out_b: Pointer,
    lse_b: Pointer,
    out_a_strides: Extents,
    lse_a_strides: Extents,
    out_b_strides: Extents,
    lse_b_strides: Extents,
    rows: Count,
    width: Extent,
    tokens: Count,
    HEADS: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, d, inside = tile(rows, width, ROWS, COLUMNS)
    out_a, out_b = (
        out_a + _offset(row, out_a_strides, tokens, HEADS),
        out_b + _offset(row, out_b_strides, tokens, HEADS),
    )
    a = _state(out_a + d, lse_a + _offset(row, lse_a_strides, tokens, HEADS), inside, row < rows)
    b = _state(out_b + d, lse_b + _offset(row, lse_b_strides, tokens, HEADS), inside, row < rows)
    # Taken off before the change to bits, a large log-sum-exp costs the weights no precision.
    base = tl.maximum(a.row_max, b.row_max)
    base = tl.where(base == -INF, 0.0, base)
    a, b = State(a.acc, (a.row_max - base) * LOG2_E, a.row_sum), State(b.acc, (b.row_max - base) * LOG2_E, b.row_sum)
    values, total = finished(merged(a, b), None, None, None)
    tl.store(out + row * width + d, values, inside)
    tl.store(lse + row + d * 0, (base + total)[:, None], (row < rows) & (d == 0))


def merge_attention(out: Spec, lse: Spec, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec) -> Launch:
    is_batched = len(out.shape) == 4
    named = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    strides: dict[str, Any] = {
        f"{name}_strides": x.strides[:3] if is_batched else (*x.strides[:2], 0) for name, x in named.items()
    }
    programs, cut = tiling(lse.numel, out.shape[-1], elements=1024)
    tokens = out.shape[2] if is_batched else 1
    return Kernel(
        _merge_attention, programs, out, lse, *named.values(), tokens=tokens, HEADS=out.shape[1], **strides, **cut
    )
