"""A tile's rows: which queries they are, and where their results go.

With GQA, the heads that share a KV head lie in neighbouring rows, so that one read of the keys serves them all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.triton.attention.softmax import State, finished
from torch_ferrum.triton.common.language import Block, Const, Extents, Pointer

PARTIAL_EXTRA = tl.constexpr(8)
"""Floats behind a partial row's values: its row max and row sum, and padding to whole sectors of memory."""
WARP_COLUMNS = 256
"""The most of a head that a warp of `warps.py` has registers for."""


@dataclass(frozen=True)
class TileShape:
    """The sizes that an attention kernel is compiled for."""

    kv_heads: int
    group: int
    """Query heads to a KV head."""
    d: int
    dv: int
    sign: int
    """Of the scale."""
    windowed: bool
    page: int
    """Tokens in a block of the cache, or 0 without a block table."""
    rows: int
    keys: int
    block_d: int
    """`d`, padded. In `tiles.py`, a tail of 64 more may follow."""
    block_dv: int
    precision: str
    q_in_registers: bool
    """In Hopper's `pipeline`, which otherwise reads them from shared memory for each block."""
    invariant: bool = False
    """Whether a row's bits may not depend on its tile. Blocks of keys then start at multiples of their size."""

    @property
    def alignment(self) -> int:
        """Of the first block of keys in the `pipeline`, whose runs of 16 may not straddle two pages."""
        return self.keys if self.invariant else 16

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def packed_heads(self) -> int:
        return min(self.group, self.rows)

    @property
    def tokens(self) -> int:
        return self.rows // self.packed_heads

    @property
    def team(self) -> int:
        """The warps that share a head in `warps.py`."""
        return -(-self.block_d // WARP_COLUMNS)

    @property
    def head_tiles(self) -> int:
        """How many tiles the heads of one token fill."""
        return self.kv_heads * -(-self.group // self.packed_heads)


class Rows(NamedTuple):
    step: Block
    """Each row's token, counted from the tile's first."""
    head: Block
    live: Block


class Output(NamedTuple):
    """`out` is `[tokens, H, dv]` and `lse` is `[tokens, H]`, both contiguous."""

    out: Pointer
    lse: Pointer | None
    sinks: Pointer | None


@triton.jit
def kv_head_of(head_tile: Block, TILE: Const) -> Block:
    return (head_tile // (TILE.head_tiles // TILE.kv_heads)).to(tl.int64)


@triton.jit
def rows_of(row: Block, head_tile: Block, tokens: Block, TILE: Const) -> Rows:
    step = row // TILE.packed_heads
    member = head_tile % (TILE.head_tiles // TILE.kv_heads) * TILE.packed_heads + row % TILE.packed_heads
    return Rows(step, kv_head_of(head_tile, TILE) * TILE.group + member, (step < tokens) & (member < TILE.group))


@triton.jit
def signed(q: Block, TILE: Const) -> Block:
    return q if TILE.sign == 1 else (q.to(tl.float32) * TILE.sign).to(q.dtype)


@triton.jit
def load_queries(starts: Pointer, live: Block, d: Block, TILE: Const) -> Extents:
    """The rows at `starts`, and their tails if they are longer than `d`."""
    parts = (signed(tl.load(starts[:, None] + d, live[:, None] & (d < TILE.d), 0.0), TILE),)
    if TILE.d > TILE.block_d:
        tail = TILE.block_d + tl.arange(0, 64)[None, :]
        parts += (signed(tl.load(starts[:, None] + tail, live[:, None] & (tail < TILE.d), 0.0), TILE),)
    return parts


@triton.jit
def store_values(out: Pointer, values: Block, token: Block, rows: Rows, d: Block, HEADS: Const, DV: Const) -> None:
    row = (token + rows.step).to(tl.int64) * HEADS + rows.head
    tl.store(out + row[:, None] * DV + d, values, rows.live[:, None] & (d < DV))


@triton.jit
def finish(output: Output, state: State, token: Block, rows: Rows, HEADS: Const) -> Block:
    """Stores the log-sum-exp if that is wanted, and returns the values. `token` is the tile's first."""
    values, lse = finished(state, output.sinks, rows.head, rows.live)
    if output.lse is not None:
        tl.store(output.lse + (token + rows.step).to(tl.int64) * HEADS + rows.head, lse, rows.live)
    return values.to(output.out.dtype.element_ty)


@triton.jit
def store_result(output: Output, state: State, token: Block, rows: Rows, d: Block, HEADS: Const, DV: Const) -> None:
    store_values(output.out, finish(output, state, token, rows, HEADS), token, rows, d, HEADS, DV)


@triton.jit
def partial_rows(partial: Pointer, slot: Block, head: Block, HEADS: Const, DV: Const) -> Pointer:
    """`partial` is `[slots, H, dv + PARTIAL_EXTRA]`. A token's splits have neighbouring slots."""
    return partial + (slot.to(tl.int64) * HEADS + head) * (DV + PARTIAL_EXTRA)


@triton.jit
def store_partial(
    partial: Pointer, state: State, slot: Block, splits: Block, rows: Rows, d: Block, TILE: Const
) -> None:
    """Leaves one split's state for `split_kv` to merge. `slot` is that of the tile's first token."""
    starts = partial_rows(partial, slot + rows.step * splits, rows.head, TILE.heads, TILE.dv)
    tl.store(starts + TILE.dv, state.row_max, rows.live)
    tl.store(starts + TILE.dv + 1, state.row_sum, rows.live)
    tl.store(starts[:, None] + d, state.acc, rows.live[:, None] & (d < TILE.dv))
