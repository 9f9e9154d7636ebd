"""Copies a block of any multiple of 32 rows with TMA, in pieces whose heights are powers of two, as Gluon's must be.

A piece may have two halves: one for each program of a cluster to copy, or one from each part of a gated weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.launch import Spec
from torch_ferrum.triton.common.hopper import tma_load
from torch_ferrum.triton.common.language import Block, Const, Extents, Pointer
from torch_ferrum.triton.runtime.internals import reinterpreted
from torch_ferrum.triton.runtime.launcher import TmaDescriptor
from torch_ferrum.triton.runtime.multicast import multicast_next_copy

PANEL = gl.constexpr(64)
"""The 16-bit columns of one copy."""
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(2 * PANEL.value, 16))
_MOST_PIECES = 3


def heights(rows: int) -> list[int]:
    return [1 << bit for bit in reversed(range(rows.bit_length())) if rows >> bit & 1]


def describe(matrix: Spec, rows: int, in_halves: bool) -> list[TmaDescriptor | None]:
    """A kernel's three arguments for the pieces of a block of `rows`."""
    described = [TmaDescriptor(matrix, [height // (1 + in_halves), PANEL.value]) for height in heights(rows)]
    return [*described, *[None] * (_MOST_PIECES - len(described))]


@gluon.jit
def present(first: Pointer, second: Pointer, third: Pointer) -> tuple[Pointer, ...]:
    return (first,) if second is None else (first, second) if third is None else (first, second, third)


@gluon.jit
def rows_of(buffers: Pointer, panel: Block, first: Block, ROWS: Const) -> Pointer:
    """`panel` counts through all the buffers, and `first` is a multiple of ROWS."""
    HEIGHT: Const = buffers.numel // buffers.shape[0] // buffers.shape[len(buffers.shape) - 1]
    runs = reinterpreted(buffers, buffers.dtype, [buffers.numel // (ROWS * PANEL), ROWS, PANEL], SWIZZLED)
    return runs.index(panel * (HEIGHT // ROWS) + first // ROWS)


@gluon.jit
def copy_pieces(
    pieces: Extents, corner: Extents, gap: Block, buffers: Pointer, stage: Block, full: Pointer, CLUSTER: Const
) -> None:
    """Second halves start `gap` rows after the first ones. If that is None, the block's rows stay in order."""
    HALVES: Const = 1 if gap is None and CLUSTER == 1 else 2
    PANELS: Const = buffers.shape[2] // PANEL
    done = 0
    for at in gl.static_range(len(pieces)):
        for own in gl.static_range(HALVES // CLUSTER):
            half = own + gl.program_id(0) % CLUSTER
            place = done + half * pieces[at].block_shape[0]
            row = corner[0] + (place if gap is None else done // 2 + half * gap)
            for panel in gl.static_range(PANELS):
                buffer = rows_of(buffers, stage * PANELS + panel, place, pieces[at].block_shape[0])
                multicast_next_copy(CLUSTER)
                tma_load(pieces[at], [row, corner[1] + panel * PANEL], full, buffer)
        done += HALVES * pieces[at].block_shape[0]
