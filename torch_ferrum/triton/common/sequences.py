"""Reads a paged batch's lengths, boundaries and block table, and trusts none of them.

`lane` counts a program's threads. Taking it as an argument lets Gluon kernels, whose blocks carry layouts, call these.
"""

import triton
import triton.language as tl

from torch_ferrum.triton.common.language import Block, Const, Count, Pointer


@triton.jit
def length_of(seq_lens: Pointer, sequence: Block, wanted: Block, capacity: Count, EARLY: Const) -> tuple[Block, Block]:
    """A sequence's length and whether it is possible. An impossible one counts as 0.

    `EARLY` reads past L1, which must not keep a value that an earlier kernel may still change.
    """
    length = tl.load(seq_lens + sequence, wanted, 0, volatile=EARLY)
    possible = (length >= 0) & (length <= capacity)
    return tl.where(possible, length, 0).to(tl.int32), possible


@triton.jit
def place(
    table: Pointer, position: Block, wanted: Block, blocks: Count, BLOCK_SIZE: Const, EARLY: Const = False
) -> tuple[Block, ...]:
    """The block and offset of cached positions, and whether the block exists."""
    block = tl.load(table + position // BLOCK_SIZE, wanted, 0, volatile=EARLY)
    return block, position % BLOCK_SIZE, (block >= 0) & (block < blocks)


@triton.jit
def first_tile(token: Block, sequence: Block, TOKENS: Const) -> Block:
    """A number for a sequence's first tile that needs no running sum: each sequence may end in a partial tile."""
    return token // TOKENS + sequence * (TOKENS > 1)


@triton.jit
def find_sequence(
    cu_seqlens: Pointer, lane: Block, tile: Block, sequences: Count, tokens: Count, TOKENS: Const
) -> tuple[Block, ...]:
    """The sequence that owns a tile, the tile's first token, the sequence's end, and whether `cu_seqlens` is sound.

    Padding counts as one more sequence. If `cu_seqlens` is unsound, tiles cover the tokens evenly.
    """
    before, faults = lane * 0, lane * 0
    for first in range(0, sequences + 1, lane.shape[0]):
        s = first + lane
        start, end = tl.load(cu_seqlens + s, s <= sequences, tokens), tl.load(cu_seqlens + s + 1, s < sequences, tokens)
        before += ((s <= sequences) & (first_tile(start, s, TOKENS) <= tile)).to(tl.int32)
        faults |= ((start > end) | ((s == 0) & (start != 0))).to(tl.int32)
    sound = tl.max(faults, 0) == 0
    sequence = tl.where(sound, tl.sum(before, 0) - 1, sequences)
    start = tl.load(cu_seqlens + sequence, sound, 0).to(tl.int32)
    end = tl.load(cu_seqlens + sequence + 1, sequence < sequences, tokens).to(tl.int32)
    return sequence, start + (tile - first_tile(start, sequence * sound, TOKENS)) * TOKENS, end, sound


@triton.jit
def find_token(
    cu_seqlens: Pointer, seq_lens: Pointer, lane: Block, token: Block, sequences: Count, tokens: Count, capacity: Count
) -> tuple[Block, Block, Block]:
    """The sequence that owns a token, its length up to that token, and whether the batch is sound."""
    # In plain decoding, token i belongs to sequence i. Guessing so saves a round trip to memory.
    sequence, guess = token, token < sequences
    length, sound = length_of(seq_lens, token, guess, capacity, False)
    if cu_seqlens is not None:
        first, end = tl.load(cu_seqlens + token, guess, -1), tl.load(cu_seqlens + token + 1, guess, -1)
        if (first != token) | (end != token + 1):
            sequence, _, last, orderly = find_sequence(cu_seqlens, lane, token, sequences, tokens, 1)
            length, sound = length_of(seq_lens, sequence, sequence < sequences, capacity, False)
            length, sound = tl.maximum(length - (last - 1 - token), 0), sound & orderly
    return sequence, length, sound
