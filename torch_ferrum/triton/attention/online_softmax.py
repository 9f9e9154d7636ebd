"""The core of every attention kernel: a pass over keys with a running softmax, and the merge of split passes."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import INF, Block, Const, Count, Extents, Pointer, Real, begin, program
from torch_ferrum.triton.common.sequences import place
from torch_ferrum.triton.kv_cache import cache_entry, load_heads
from torch_ferrum.triton.runtime.launcher import Kernel


@triton.jit
def assignment(row: Block, splits: Count, KV_HEADS: Const, GROUP: Const, TILE_HEADS: Const) -> tuple[Block, ...]:
    """This program's tile of tokens, KV head and split; and each row's token in the tile, head, and whether in use."""
    parts: Const = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    part, rest = tl.program_id(0) % (KV_HEADS * parts), tl.program_id(0) // (KV_HEADS * parts)
    kv_head = (part // parts).to(tl.int64)
    member = part % parts * TILE_HEADS + row % TILE_HEADS
    live = (row < row.shape[0] // TILE_HEADS * TILE_HEADS) & (member < GROUP)
    return rest // splits, kv_head, rest % splits, row // TILE_HEADS, kv_head * GROUP + member, live


@triton.jit
def load_queries(rows: Pointer, live: Block, d: Block, SIGN: Const, D: Const) -> Block:
    q = tl.load(rows + d, live[:, None] & (d < D), 0.0)
    return q if SIGN == 1 else (q.to(tl.float32) * SIGN).to(q.dtype)


@triton.jit
def empty_state(row: Block, d: Block) -> tuple[Block, Block, Block]:
    """Made from the indices, so that in Gluon it has their layout."""
    zeros = (row * 0).to(tl.float32)
    return (row[:, None] * d * 0).to(tl.float32), zeros - INF, zeros


@triton.jit
def share(start: Block, end: Block, split: Block, splits: Count, BLOCK_N: Const) -> tuple[Block, Block]:
    """One split's part of a range of keys."""
    each = tl.cdiv(tl.maximum(end - start, 0), splits * BLOCK_N) * BLOCK_N
    return start + split * each, tl.minimum(start + (split + 1) * each, end)


@triton.jit
def hide(scores: Block, position: Block, end: Block, newest: Block, window: Count) -> Block:
    """A row sees the `window` keys up to its `newest`; if that is None, it sees all before `end`."""
    if newest is None:
        visible = position[None, :] < end
    else:
        visible = (newest[:, None] - position[None, :]).to(tl.uint32) < tl.cast(window, tl.uint32)
    return tl.where(visible, scores, -INF)


@triton.jit
def mask_in_bits(mask: Pointer, wanted: Block) -> Block:
    value = tl.load(mask, wanted, 0)
    if value.dtype.is_floating():
        value = value.to(tl.float32)
        # The lowest finite value, which models use for padding, must stay finite.
        return tl.where((value < -1e38) & (value > -INF), -1e38, value) * 1.4426950408889634
    else:
        return tl.where(value, 0.0, -INF)


@triton.jit
def fold(scores: Block, peak: Block, total: Block, scale: Real) -> tuple[Block, Block, Block, Block]:
    """The scores' weights, the factor by which earlier weights shrink, and the new peak and total.

    `scale` gives scores in bits and must be positive.
    """
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    base = tl.where(higher == -INF, 0.0, higher)
    weights, decay = tl.exp2(scores * scale - base[:, None]), tl.exp2(peak - base)
    return weights, decay, higher, total * decay + tl.sum(weights, 1)


@triton.jit
def normalized(values: Block, total: Block) -> Block:
    return values * tl.where(total == 0, 0.0, 1 / total)[:, None]


@triton.jit
def attend(
    q: Block,
    state: Extents,
    source: Extents,
    start: Block,
    end: Block,
    sight: Extents,
    scale: Real,
    D: Const,
    BLOCK_SIZE: Const,
    BLOCK_N: Const,
    PRECISION: Const,
    mask: Pointer = None,
) -> tuple[Block, Block, Block]:
    """Adds the keys from `start` to `end` to the state: each row's weighted values, peak score and total weight.

    `sight` is `newest` and `window` for `hide`, or None. Without a table, `blocks` is the batch index of dense keys.
    `mask` points at each row's.
    """
    values, peak, total = state
    k, v, k_strides, v_strides, head, table, blocks = source
    d = tl.arange(0, q.shape[1])[None, :]
    clear_from, clear_to, newest, window = start, end, None, None
    if sight is not None:
        newest, window = sight
        clear_from, clear_to = tl.max(newest) - window + 1, tl.minimum(tl.min(newest) + 1, end)
    if table is not None:
        faults = tl.zeros((256,), tl.int32)
        for first in range(start // BLOCK_SIZE, tl.where(start < end, tl.cdiv(end, BLOCK_SIZE), 0), 256):
            entry = (first + tl.arange(0, 256)) * BLOCK_SIZE
            faults |= (~place(table, entry, entry < end, blocks, BLOCK_SIZE)[2]).to(tl.int32)
        total = tl.where(tl.max(faults) > 0, float("nan"), total)

    # From a computed start, Triton 3.7 and later would lose the pointers' alignment, and load one element at a time.
    for passed in range(0, end - start, BLOCK_N):
        first = start + passed
        position = first + tl.arange(0, BLOCK_N)
        block, offset, live = blocks, position[:, None], position[:, None] < end
        if table is not None:
            block, offset, exists = place(table, offset, live, blocks, BLOCK_SIZE)
            live &= exists
        else:
            offset = offset.to(tl.int64)
        keys = load_heads(cache_entry(k, k_strides, block, offset, head, 0), k_strides[3], live, d, D, q.dtype)
        scores = tl.dot(q, keys.T, input_precision=PRECISION)
        if mask is not None:
            scores = scores * scale + mask_in_bits(mask + position[None, :], position[None, :] < end)
        if (first < clear_from) | (first + BLOCK_N > clear_to):
            scores = hide(scores, position, end, newest, window)
        weights, decay, peak, total = fold(scores, peak, total, scale if mask is None else 1.0)
        more = load_heads(cache_entry(v, v_strides, block, offset, head, 0), v_strides[3], live, d, D, q.dtype)
        values = tl.dot(weights.to(q.dtype), more, values * decay[:, None], input_precision=PRECISION)
    return values, peak, total


@triton.jit
def store_rows(
    out: Pointer, state: Extents, row: Block, live: Block, d: Block, split: Block, splits: Count, D: Const, SPLIT: Const
) -> None:
    """Writes finished rows of the output, or one split's rows with their peaks and totals behind them."""
    values, peak, total = state
    if SPLIT:
        out += (row * splits + split) * (D + 4)
        tl.store(out + D, peak, live)
        tl.store(out + D + 1, total, live)
    else:
        out += row * D
    tl.store(out[:, None] + d, normalized(values, total), live[:, None] & (d < D))


@triton.jit
def _merge(out: Pointer, partial: Pointer, splits: Count, D: Const, SPLITS: Const, BLOCK_D: Const, PDL: Const) -> None:
    begin(PDL)
    pieces: Const = (D + BLOCK_D - 1) // BLOCK_D
    row, d = program() // pieces, program() % pieces * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    split = tl.arange(0, SPLITS)[:, None]
    partial += (row * splits + split) * (D + 4)
    values = tl.load(partial + d, (split < splits) & (d < D), 0.0)
    peaks, totals = tl.load(partial + D, split < splits, -INF), tl.load(partial + D + 1, split < splits, 0.0)
    peak = tl.max(peaks, 0, keep_dims=True)
    weight = totals * tl.exp2(peaks - tl.where(peak == -INF, 0.0, peak))
    total = tl.sum(weight, 0, keep_dims=True)
    tl.store(
        out + row * D + d, tl.sum(values * weight, 0, keep_dims=True) * tl.where(total == 0, 0.0, 1 / total), d < D
    )


MAX_SPLITS = 64


def split_keys(out: Spec, splits: int, plan: Callable[[Spec], Launch]) -> Launch:
    """Runs `plan`'s kernel on the output, or on a workspace of `splits` parts per row that are then merged."""
    if splits == 1:
        return plan(out)
    rows, size = out.matrix().shape
    partial = Spec.dense((rows, splits, size + 4), torch.float32, out.device)
    cut, attention = {"SPLITS": bucket(splits), "BLOCK_D": 16, "num_warps": 1}, plan(partial)
    merge = Kernel(_merge, rows * triton.cdiv(size, 16), out, partial, splits=splits, D=size, **cut)

    def run(out: Tensor, *tensors: Tensor | None) -> None:
        attention(workspace := partial.empty(), *tensors)
        merge(out, workspace)

    return run
