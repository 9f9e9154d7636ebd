"""Split-KV: several programs share a query's keys, and a second kernel merges their partial results.

The number of splits is either the same for every token, or is each sequence's own in a `schedule`.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec, bucket, skip
from torch_ferrum.same_batch import once_per_batch
from torch_ferrum.torch_internals import current_raw_stream
from torch_ferrum.triton.attention import schedule as scheduling
from torch_ferrum.triton.attention.choices import Work
from torch_ferrum.triton.attention.rows import PARTIAL_EXTRA, Output, Rows, TileShape, partial_rows, store_result
from torch_ferrum.triton.attention.schedule import MERGE_COUNT, Merge, load_merge
from torch_ferrum.triton.attention.softmax import State, empty_state, finite, merged
from torch_ferrum.triton.common.language import (
    INF,
    Block,
    Const,
    Count,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.runtime.launcher import Kernel

_ORDERED_SEQUENCES = (128, 512, 2048)
"""The sizes that the schedule is compiled for. Ordering takes time in the square, and more fill a card as they come."""
_FEW_TOKENS = 16

Attention = Callable[[Spec | None, Spec | None, int], Launch]
"""Plans the pass over the keys, given the partial results' workspace, the schedule, and the most items in that.

Its launch takes `out`, `lse`, the workspace, the schedule, and then the op's tensors, of which `sinks` is the last.
"""


@triton.jit
def even_share(start: Block, end: Block, split: Block, splits: Count, UNIT: Const) -> tuple[Block, Block]:
    """One split's part of a range of keys."""
    each = tl.cdiv(tl.maximum(end - start, 0), splits * UNIT) * UNIT
    return start + split * each, tl.minimum(start + (split + 1) * each, end)


@triton.jit
def _summed(starts: Pointer, wanted: Block, d: Block, DV: Const) -> State:
    """The rows' state, from the partial ones at `starts [rows, splits]`."""
    values = tl.load(starts[:, :, None] + d[None, :, :], wanted[:, :, None] & (d < DV)[None, :, :], 0.0)
    maxes, sums = tl.load(starts + DV, wanted, -INF), tl.load(starts + DV + 1, wanted, 0.0)
    row_max = tl.max(maxes, 1)
    weights = tl.exp2(maxes - finite(row_max)[:, None])
    return State(tl.sum(values * weights[:, :, None], 1), row_max, tl.sum(sums * weights, 1))


@triton.jit
def _merge_splits(
    out: Pointer,
    lse: Pointer,
    partial: Pointer,
    schedule: Pointer,
    sinks: Pointer,
    tokens: Count,
    splits: Count,
    most_items: Count,
    HEADS: Const,
    DV: Const,
    SPLITS: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    """A program takes ROWS heads of one token at a time, and COLUMNS of those."""
    let_next_kernel_start(PDL)
    ACROSS: Const = (DV + COLUMNS - 1) // COLUMNS
    DOWN: Const = (HEADS + ROWS - 1) // ROWS
    if schedule is not None:
        # The kernel before lets this one start only once the schedule is written. Most programs have nothing to do.
        tokens = tl.load(schedule + MERGE_COUNT, volatile=True)
        if tl.program_id(0) == 0:
            await_earlier_kernels(PDL)
    for passed in range(0, tokens * DOWN * ACROSS - tl.program_id(0), tl.num_programs(0)):
        piece = tl.program_id(0) + passed
        index, head = piece // (DOWN * ACROSS), piece // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)
        merge = Merge(index, splits, index * splits) if schedule is None else load_merge(schedule, most_items, index)
        await_earlier_kernels(PDL)
        rows, d = Rows(head * 0, head, head < HEADS), piece % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        state = empty_state(head, d)
        for first in range(0, SPLITS if schedule is None else merge.splits, SPLITS):
            split = first + tl.arange(0, SPLITS)[None, :]
            starts = partial_rows(partial, merge.slot + split, head[:, None], HEADS, DV)
            state = merged(state, _summed(starts, (split < merge.splits) & rows.live[:, None], d, DV))
        store_result(Output(out, lse, sinks), state, merge.token, rows, d, HEADS, DV)


def _workspace(work: Work, slots: int) -> Spec:
    return Spec.dense((slots, work.heads, work.dv + PARTIAL_EXTRA.value), torch.float32, work.out.device)


def _merge(
    work: Work, partial: Spec, schedule: Spec | None, tokens: int, block: tuple[int, int, int], **values: int
) -> Launch:
    """`block` is splits, rows and columns, with a warp for each row."""
    splits, rows, columns = block
    programs = tokens * triton.cdiv(work.heads, rows) * triton.cdiv(work.dv, columns)
    if schedule:
        programs = min(programs, 2 * work.card.sm_count)  # starting each takes time, even if it has nothing to do
    sizes = {"tokens": tokens, "HEADS": work.heads, "DV": work.dv, "SPLITS": splits, "ROWS": rows, "COLUMNS": columns}
    pointers = work.out, work.lse, partial, schedule, work.sinks
    return Kernel(_merge_splits, programs, *pointers, num_warps=rows, **sizes, **values)


def evenly(work: Work, splits: int, plan: Attention) -> Launch:
    """With the same number of splits for every token."""
    if splits == 1:
        whole = plan(None, None, 0)
        return lambda out, lse, *tensors: whole(out, lse, None, None, *tensors)
    partial = _workspace(work, work.tokens * splits)
    merge = _merge(work, partial, None, work.tokens, (bucket(splits), 1, 16), splits=splits, most_items=0)
    attention, allocate = plan(partial, None, 0), partial.allocator()

    def run(out: Tensor, lse: Tensor | None, *tensors: Tensor | None) -> None:
        attention(out, lse, workspace := allocate(), None, *tensors)
        merge(out, lse, workspace, None, tensors[-1])

    return run


class Pass(NamedTuple):
    """A kernel that takes its work from a schedule. An SM runs `per_sm` of its programs at once."""

    plan: Attention
    tile: TileShape
    tile_tokens: int
    per_sm: int = 1
    listed: Const = scheduling.ALL
    merges: bool = False
    """Whether it merges its own splits."""
    prefetch: int = 0
    """Keys of each program's first item that the pass before should ask for."""


class _Scheduled(NamedTuple):
    write: Callable[..., Tensor]
    """Takes the batch's bounds, and gives the schedule."""
    new_workspace: Callable[[], Tensor]
    attention: Launch
    merge: Launch


def can_order(work: Work) -> bool:
    return work.sequences < _ORDERED_SEQUENCES[-1]


def _scheduled(work: Work, own: Pass) -> _Scheduled:
    plan, tile, tile_tokens, per_sm, listed, merges, _ = own
    tokens = work.sequences if listed is scheduling.DECODES else work.tokens
    tiles = tokens if tile_tokens == 1 else tokens // tile_tokens + work.sequences + 1
    workers = per_sm * work.card.sm_count / tile.head_tiles
    most_splits = min(triton.cdiv(work.reach, scheduling.SPLIT_UNIT.value), scheduling.MAX_SPLITS.value)
    if tile.invariant or (work.sequences == 1 and tiles > 2 * workers):  # one sequence's tiles then fill the card
        most_splits = 1
    split_items = math.floor(scheduling.MAX_WAVES.value * workers) + 1 if most_splits > 1 else 0
    slots = min(split_items * tile_tokens, tokens * most_splits)
    most_items, most_merges = tiles + split_items, min(tokens, slots // 2)
    schedule = Spec.dense((scheduling.words(most_items, most_merges),), torch.int32, work.out.device)
    partial = _workspace(work, max(slots, 1))  # even if unused, or the pass would be compiled once more

    lanes = next((count for count in _ORDERED_SEQUENCES if count > work.sequences), _ORDERED_SEQUENCES[0])
    write = Kernel(
        scheduling.write_schedule,
        tiles,
        *(schedule, *work.boundaries),
        **work.band,
        sequences=work.sequences,
        tokens=work.tokens,
        capacity=work.keys,
        most_items=most_items,
        most_splits=most_splits,
        workers=workers,
        TOKENS=tile_tokens,
        LANES=lanes,
        ORDERED=can_order(work),
        LISTED=listed.value,
        num_warps=max(lanes // 128, 4),
    )
    # Few tokens get many splits each. A merge is one chain of instructions, so it takes them all at once.
    splits, columns = (64, 32) if work.tokens <= _FEW_TOKENS else (16, 128)
    block = splits, min(bucket(work.heads), 8), min(bucket(work.dv), columns)
    merge: Launch = skip
    if most_merges and not merges:
        merge = _merge(work, partial, schedule, most_merges, block, splits=0, most_items=most_items)
    new_schedule = schedule.allocator()

    def written(*bounds: Tensor | None) -> Tensor:
        write(items := new_schedule(), *bounds)
        return items

    return _Scheduled(written, partial.allocator(), plan(partial, schedule, most_items), merge)


def as_scheduled(work: Work, *passes: Pass) -> Launch:
    """With the splits that each sequence needs. The passes list each sequence once between them.

    After the op's tensors, each gets the last one's schedule.
    """
    planned, boundaries = [_scheduled(work, each) for each in passes], operator.itemgetter(*work.boundaries_at)

    def run(out: Tensor, lse: Tensor | None, *tensors: Tensor | None) -> None:
        stream = None if (index := work.out.device.index) is None else current_raw_stream(index)
        bounds = boundaries((*tensors, None))
        ready = [(each, each.new_workspace(), once_per_batch(each.write, bounds, stream)) for each in planned]
        *_, last_items = ready[-1]
        for each, workspace, items in ready:
            each.attention(out, lse, workspace, items, *tensors, last_items)
        for each, workspace, items in ready:
            each.merge(out, lse, workspace, items, tensors[-1])

    return run
