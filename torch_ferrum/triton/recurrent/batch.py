"""Finds a sequence's tokens and its state, and trusts no index."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.launch import Spec
from torch_ferrum.triton.common.language import Block, Const, Count, Pointer
from torch_ferrum.triton.common.sequences import find_sequence

_NAN_BITS = tl.constexpr(0x7FC00000)


class Counts(NamedTuple):
    tokens: Count
    sequences: Count
    slots: Count


def count_tiles(tokens: int, slots: Spec, height: int) -> int:
    """Of a batch with boundaries, as `find_sequence` numbers them."""
    return tokens // height + slots.numel + 1


@triton.jit
def find_tile(cu_seqlens: Pointer, tile: Block, counts: Counts, TOKENS: Const) -> tuple[Block, ...]:
    """A tile's sequence and first token, the sequence's start and end, and whether the boundaries are sound."""
    if cu_seqlens is None:
        sequence, first, start, end, sound = tile, tile, tile, tile + 1, tile >= 0
    else:
        sequence, first, end, sound = find_sequence(
            cu_seqlens, tl.arange(0, 128), tile, counts.sequences, counts.tokens, TOKENS
        )
        start = tl.load(cu_seqlens + sequence, sound, 0)
    return sequence, first.to(tl.int64), start.to(tl.int64), end.to(tl.int64), sound


@triton.jit
def likely_slot(slots: Pointer, sequence: Block, slot_count: Count) -> Block:
    """Read before the wait for earlier kernels, and so only good for a prefetch."""
    return tl.maximum(tl.minimum(tl.load(slots + sequence, volatile=True).to(tl.int64), slot_count - 1), 0)


@triton.jit
def find_state(
    slots: Pointer, seq_lens: Pointer, sequence: Block, count: Block, sound: Block, counts: Counts
) -> tuple[Block, ...]:
    """A sequence's slot, whether it runs, whether its state is to be read, and the result if it does not run."""
    is_real = sound & (sequence < counts.sequences)
    slot, length = tl.load(slots + sequence, is_real, 0).to(tl.int64), tl.load(seq_lens + sequence, is_real, 0)
    runs = (length > 0) & (count > 0) & (slot >= 0) & (slot < counts.slots)
    filler = tl.where(sound & (length <= 0), 0, _NAN_BITS).to(tl.float32, bitcast=True)
    return slot, runs, runs & (length > count), filler


@triton.jit
def accepted_end(accepted: Pointer, sequence: Block, start: Block, end: Block, runs: Block) -> Block:
    """Where the tokens end that a sequence's state takes in."""
    if accepted is not None:
        end = start + tl.maximum(tl.minimum(tl.load(accepted + sequence, runs, 0).to(tl.int64), end - start), 0)
    return end


@triton.jit
def list_prompts(prompts: Pointer, cu_seqlens: Pointer, sequences: Count, sound: Block) -> None:
    """Writes how many sequences have several tokens, and then which. Unsound boundaries give a count of -1."""
    count = 0
    for first in range(0, sequences, 128):
        sequence = first + tl.arange(0, 128)
        bounds, exists = cu_seqlens + sequence, sequence < sequences
        is_prompt = tl.load(bounds + 1, exists, 0) - tl.load(bounds, exists, 0) > 1
        tl.store(prompts + count + tl.cumsum(is_prompt.to(tl.int32)), sequence, is_prompt)
        count += tl.sum(is_prompt.to(tl.int32))
    tl.store(prompts, tl.where(sound, count, -1))


@triton.jit
def find_prompt(
    prompts: Pointer, index: Block, slots: Pointer, seq_lens: Pointer, cu_seqlens: Pointer, counts: Counts
) -> tuple[Block, ...]:
    """A listed sequence's start, end and slot, whether it runs, and whether its state is to be read."""
    sequence = tl.load(prompts + 1 + index)
    start, end = tl.load(cu_seqlens + sequence).to(tl.int64), tl.load(cu_seqlens + sequence + 1).to(tl.int64)
    slot, runs, has_past, _ = find_state(slots, seq_lens, sequence, end - start, sequence >= 0, counts)
    return start, end, slot, runs, has_past
