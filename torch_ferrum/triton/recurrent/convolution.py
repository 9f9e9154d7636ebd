"""The causal convolution. Only a sequence's first tile reads its state, so that one writes it too."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.activation import activate
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
    load_float,
    prefetch_lines,
)
from torch_ferrum.triton.recurrent.batch import Counts, accepted_end, count_tiles, find_state, find_tile, likely_slot
from torch_ferrum.triton.runtime.launcher import Kernel

_TILE = 16, 512
"""Tokens and channels. A thread takes some channels down the tokens, so that it loads each input once."""


@triton.jit
def _inputs(sources: Extents, token: Block, start: Block, wanted: Block, has_past: Block, TAPS: Const) -> Block:
    """Tokens before the sequence's start come from its state."""
    x, x_stride, state, state_stride = sources
    earlier = tl.load(state + (token - start + TAPS - 1) * state_stride, wanted & has_past & (token < start), 0.0)
    return tl.load(x + token * x_stride, wanted & (token >= start), earlier)


@triton.jit
def _causal_conv1d(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    state: Pointer,
    slots: Pointer,
    seq_lens: Pointer,
    cu_seqlens: Pointer,
    accepted: Pointer,
    tokens: Count,
    sequences: Count,
    slot_count: Count,
    channels: Extent,
    x_stride: Extent,
    state_strides: Extents,
    ACTIVATION: Const,
    TAPS: Const,
    TOKENS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    across, counts = tl.cast(tl.cdiv(channels, COLUMNS), tl.int32), Counts(tokens, sequences, slot_count)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    if PDL and cu_seqlens is None:
        early = state + likely_slot(slots, tl.program_id(0) // across, slot_count) * state_strides[0] + column
        starts_line = (column % 8 == 0) & (column < channels) & (slot_count > 0)
        prefetch_lines(weight + column * TAPS, starts_line)
        for row in tl.static_range(TAPS - 1):
            prefetch_lines(early + row * state_strides[1], starts_line)
    await_earlier_kernels(PDL)
    sequence, first, start, end, sound = find_tile(cu_seqlens, tl.program_id(0) // across, counts, TOKENS)
    slot, runs, has_past, filler = find_state(slots, seq_lens, sequence, end - start, sound, counts)
    if first >= end:
        return
    inside, state = column < channels, state + slot * state_strides[0] + column
    sources, stop = (x + column, x_stride, state, state_strides[1]), accepted_end(accepted, sequence, start, end, runs)
    rows = ()
    for row in tl.static_range(TAPS - 1):
        rows += (_inputs(sources, first + (row + 1 - TAPS), start, inside & runs, has_past, TAPS),)
    for row in tl.static_range(TOKENS):
        rows += (tl.load(x + (first + row) * x_stride + column, inside & runs & (first + row < end), 0.0),)
    taps = ()
    for at in tl.static_range(TAPS):
        taps += (load_float(weight + column * TAPS + at, inside),)

    for row in tl.static_range(TOKENS):
        if first + row < end:  # most tiles of a mixed batch hold one token
            total = tl.zeros((COLUMNS,), tl.float32)
            for at in tl.static_range(TAPS):
                total += rows[row + at].to(tl.float32) * taps[at]
            result = tl.where(runs, activate(total, ACTIVATION), filler)
            tl.store(out + (first + row) * channels + column, result, inside)

    if runs & (first == start) & (stop > start):
        latest = ()
        for row in tl.static_range(TAPS - 1):
            latest += (_inputs(sources, stop + (row + 1 - TAPS), start, inside, has_past, TAPS),)
        tl.debug_barrier()
        for row in tl.static_range(TAPS - 1):
            tl.store(state + row * state_strides[1], latest[row], inside)


def causal_conv1d(
    out: Spec,
    x: Spec,
    weight: Spec,
    state: Spec,
    slots: Spec,
    seq_lens: Spec,
    cu_seqlens: Spec | None,
    activation: str,
    accepted: Spec | None,
) -> Launch:
    (tokens, channels), taps = x.shape, weight.shape[1]
    height, columns = _TILE if cu_seqlens else (1, 256)
    return Kernel(
        _causal_conv1d,
        (count_tiles(tokens, slots, height) if cu_seqlens else tokens) * triton.cdiv(channels, columns),
        *(out, x, weight, state, slots, seq_lens, cu_seqlens, accepted),
        tokens=tokens,
        sequences=slots.numel,
        slot_count=state.shape[0],
        channels=channels,
        x_stride=x.strides[0],
        state_strides=state.strides[:2],
        ACTIVATION=activation,
        TAPS=taps,
        TOKENS=height,
        COLUMNS=columns,
    )
