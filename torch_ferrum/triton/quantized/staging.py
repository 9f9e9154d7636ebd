"""Passes packed weights through pipeline stages in shared memory, in Gluon. Each warp of the program has one tile.

There is a buffer for each of `word_pointers` and of `term_pointers`, `[stages, warps, a step's values]`. A thread reads
what a tensor core wants from it: one t of two neighbouring rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.common.language import Block, Const, Extents, Pointer
from torch_ferrum.triton.common.warps import along
from torch_ferrum.triton.quantized.decode import BLOCK, TILE, term_pointers, word_pointers
from torch_ferrum.triton.runtime.internals import cp_async

PIECE = gl.constexpr(2)
"""The blocks that are read together."""
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_BLOCK_WORDS = gl.constexpr(4 * TILE.value)


class Buffers(NamedTuple):
    words: Extents
    terms: Extents


class Piece(NamedTuple):
    """As `decode.weights` takes them."""

    words: Extents
    stored: Extents
    t: Block


def block_bytes(layout: Layout) -> int:
    """Of one tile, in all buffers together."""
    factors = layout.subgroup and BLOCK.value // layout.subgroup
    words = 2 if layout.bits == 8 else len(layout.planes)
    return 4 * words * _BLOCK_WORDS.value + TILE.value * layout.terms * (layout.scale_bits // 8 + factors)


@gluon.constexpr_function
def _copy_layout(warps: int, values: int, bits: int) -> gl.BlockedLayout:
    """A copy moves 4 to 16 bytes."""
    return gl.BlockedLayout([1, min(max(values // 32, 32 // bits), 128 // bits)], [1, 32], [warps, 1], [1, 0])


@gluon.constexpr_function
def _read_layout(warps: int, registers: tuple[int, ...], lanes: tuple[int, ...]) -> gl.DistributedLinearLayout:
    """From the distance that each bit of a register's and of a lane's number stands for."""
    across = [[1 << bit, 0] for bit in range(warps.bit_length() - 1)]
    bases = ([[0, distance] for distance in distances] for distances in (registers, lanes))
    return gl.DistributedLinearLayout(*bases, across, [], [warps, 2 * registers[-1]])


@gluon.constexpr_function
def _piece_layout(warps: int) -> gl.DistributedLinearLayout:
    """Of `[row, block, t]`."""
    lanes = [[0, 0, 1], [0, 0, 2], [2, 0, 0], [4, 0, 0], [8, 0, 0]]
    tiles = [[16 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([[1, 0, 0], [0, 1, 0]], lanes, tiles, [], [16 * warps, 2, 4])


@gluon.jit
def warps() -> Block:
    return gl.arange(0, gl.num_warps(), gl.SliceLayout(1, _copy_layout(gl.num_warps(), 32, 32)))


@gluon.jit
def _allocate_each(pointers: Extents, STAGES: Const, VALUES: Const) -> tuple[Pointer, ...]:
    buffers = ()
    for at in gl.static_range(len(pointers)):
        buffers += (gl.allocate_shared_memory(pointers[at].dtype.element_ty, [STAGES, gl.num_warps(), VALUES], _PLAIN),)
    return buffers


@gluon.jit
def allocate(weight: Pointer, STAGES: Const, BLOCKS: Const, LAYOUT: Const) -> Buffers:
    zero = gl.to_tensor(0)
    words = _allocate_each(word_pointers(weight, zero, zero, zero, LAYOUT), STAGES, BLOCKS * _BLOCK_WORDS)
    return Buffers(words, _allocate_each(term_pointers(weight, zero, zero, LAYOUT), STAGES, BLOCKS * TILE))


@gluon.jit
def _places(buffer: Pointer, tiles: Pointer) -> tuple[Pointer, Block]:
    COPY: Const = _copy_layout(buffer.shape[1], buffer.shape[2], buffer.dtype.primitive_bitwidth)
    tiles = gl.convert_layout(tiles, gl.SliceLayout(1, COPY), assert_trivial=True)
    return tiles[:, None], gl.arange(0, buffer.shape[2], gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def fetch(buffers: Buffers, stage: Block, source: Extents, first: Block, LAYOUT: Const) -> None:
    """Starts one group of copies, from block `first` on. `source` is each warp's tile, and where zeros begin."""
    tiles, end = source
    for at in gl.static_range(len(buffers.words)):
        tile, place = _places(buffers.words[at], tiles)
        # In this order, the words that half a warp reads lie in different banks.
        block, lane, t = place // _BLOCK_WORDS, place % 8 + place // 32 % 2 * 8, place // 8 % 4
        words = word_pointers(tile, lane, first + block, t, LAYOUT)[at]
        cp_async(buffers.words[at].index(stage), words, block < end - first)
    for at in gl.static_range(len(buffers.terms)):
        tile, place = _places(buffers.terms[at], tiles)
        terms = term_pointers(tile, place % TILE, first + place // TILE, LAYOUT)[at]
        cp_async(buffers.terms[at].index(stage), terms, place // TILE < end - first)
    async_copy.commit_group()


@gluon.jit
def read(buffers: Buffers, stage: Block, AT: Const) -> Piece:
    WARPS: Const = gl.num_warps()
    PIECES: Const = _piece_layout(WARPS)
    words, stored = (), ()
    for at in gl.static_range(len(buffers.words)):
        piece = buffers.words[at].index(stage).slice(AT * PIECE * _BLOCK_WORDS, PIECE * _BLOCK_WORDS, 1)
        values = piece.load(_read_layout(WARPS, (1, 64), (8, 16, 2, 4, 32)))
        values = values.reshape(WARPS, PIECE, 2, 4, 8).permute(0, 2, 4, 1, 3).reshape(WARPS * TILE, PIECE, 4)
        words += (gl.convert_layout(values, PIECES, assert_trivial=True),)
    for at in gl.static_range(len(buffers.terms)):
        piece = buffers.terms[at].index(stage).slice(AT * PIECE * TILE, PIECE * TILE, 1)
        values = piece.load(_read_layout(WARPS, (1, 16), (0, 0, 2, 4, 8)))
        values = values.reshape(WARPS, PIECE, TILE).permute(0, 2, 1).reshape(WARPS * TILE, PIECE)
        stored += (gl.convert_layout(values, gl.SliceLayout(2, PIECES), assert_trivial=True)[:, :, None],)
    return Piece(words, stored, along(4, 2, PIECES))
