"""Turns packed weights into the left operand of Hopper's 8-bit tensor cores, in Gluon.

TMA brings a warpgroup's four tiles as lines of 32 words, and threads read the words that they feed to `wgmma`. A word
is four columns of one row, so 8-bit codes need no work. Thread t of a row takes quads (t // 2, t % 2) and
(t // 2, t % 2 + 2) of each block, which TMA's swizzle has put in different banks; `activations.py` orders x to match.

When gated, two of the tiles are the gate's, and a thread's two rows are the gate and the value of one output.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.launch import Spec
from torch_ferrum.triton.common.language import Block, Const, Pointer
from torch_ferrum.triton.common.warps import along
from torch_ferrum.triton.gemm.output import ROWS, paired
from torch_ferrum.triton.quantized.decode import TILE
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.launcher import TmaDescriptor

LINE_BYTES = gl.constexpr(128)


def descriptors(weight: Packed, block_k: int, gated: bool, matrices: int = 1) -> tuple[TmaDescriptor, TmaDescriptor]:
    """Of the codes, `[part, tile, group, line, word]`, and of the scales, `[part, tile, group, place in a record]`.

    With several `matrices` like `weight` in one stack, their parts follow each other.
    """
    (tiles, groups, record_bytes), layout, parts = weight.records.shape, weight.layout, 2 if gated else 1

    def described(dtype: torch.dtype, record: tuple[int, ...], block: list[int]) -> TmaDescriptor:
        inner = Spec.dense(record, dtype, weight.records.device)
        shape = (matrices * parts, tiles // parts, groups, record_bytes // dtype.itemsize)
        outer = Spec.dense(shape, dtype, inner.device)
        spec = outer._replace(shape=(*outer.shape[:3], *record), strides=(*outer.strides[:3], *inner.strides))
        return TmaDescriptor(spec, [parts, ROWS.value // TILE.value // parts, 1, *block])

    lines, words = layout.scales_start // LINE_BYTES.value, LINE_BYTES.value // 4
    codes = described(torch.int32, (lines, words), [lines * block_k // layout.group, words])
    return codes, described(layout.scale_dtype, (record_bytes * 8 // layout.scale_bits,), [TILE.value])


@gluon.constexpr_function
def _words_layout(lines: int, bits: int, gated: bool) -> gl.DistributedLinearLayout:
    """Of `[tile and line, word]`. Two threads share each word of 4-bit codes."""
    blocks = [[1 << bit, 0] for bit in range(bits // 4, lines.bit_length() - 1)]
    second_row, *warps = ([2 * lines, 0], [0, 8], [lines, 0]) if gated else ([0, 8], [lines, 0], [2 * lines, 0])
    lanes = [[0, 16], [2 if bits == 8 else 0, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout([second_row, [1, 0], *blocks], lanes, warps, [], [4 * lines, 32])


@gluon.constexpr_function
def _operand_layout(quads: int) -> gl.DistributedLinearLayout:
    """Of `[row, a thread's quad, t // 2, t % 2, byte]`."""

    def bases(dimension: int, *distances: int) -> list[list[int]]:
        return [[distance * (at == dimension) for at in range(5)] for distance in distances]

    registers = bases(4, 1, 2) + bases(0, 8) + bases(1, *(1 << bit for bit in range(quads.bit_length() - 1)))
    lanes = bases(3, 1) + bases(2, 1) + bases(0, 1, 2, 4)
    return gl.DistributedLinearLayout(registers, lanes, bases(0, 16, 32), [], [64, quads, 2, 2, 4])


@gluon.constexpr_function
def _scales_layout(gated: bool) -> gl.DistributedLinearLayout:
    lanes, half, tile = [[0, 0, 0, distance] for distance in (0, 0, 1, 2, 4)], [0, 0, 0, 8], [0, 1, 0, 0]
    if gated:
        return gl.DistributedLinearLayout([[1, 0, 0, 0]], lanes, [half, tile], [], [2, 2, 1, 16])
    return gl.DistributedLinearLayout([half], lanes, [tile, [0, 2, 0, 0]], [], [1, 4, 1, 16])


@gluon.jit
def _distances(a: Block, b: Block) -> Block:
    """Byte by byte."""
    return gl.inline_asm_elementwise("vabsdiff4.u32.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, 0], gl.int32, True, 1)


@gluon.jit
def read_levels(stage: Pointer, LAYOUT: Const, DTYPE: Const, PRODUCT: Const) -> Block:
    """`[ROWS, columns]` in DTYPE, exactly. 4-bit codes are off by a power of two, which `read_scales` undoes."""
    GATED: Const = stage.shape[0] == 2
    LINES: Const = stage.shape[3]
    QUADS: Const = LINES * 4 // LAYOUT.bits
    OPERAND: Const = _operand_layout(QUADS)
    WORDS: Const = gl.SliceLayout(4, OPERAND)
    words = stage.reshape([4 * LINES, 32]).load(_words_layout(LINES, LAYOUT.bits, GATED))
    words = words.reshape(4, QUADS // 2, LAYOUT.bits // 4, 2, 2, TILE).permute(0, 5, 1, 3, 2, 4)
    if LAYOUT.bits == 8:
        words = gl.convert_layout(paired(words.reshape(ROWS, QUADS, 2, 2), GATED), WORDS, assert_trivial=True)
        if LAYOUT.kind == "int":
            words ^= -0x7F7F7F80
    else:
        words = paired(words.reshape(ROWS, QUADS, 2), GATED)
        words = gl.convert_layout(words, gl.SliceLayout(2, WORDS), assert_trivial=True)[:, :, None, :]
        high = words << 4 - 4 * along(2, 2, gl.SliceLayout(3, WORDS))[:, :, :, None]
        if DTYPE.is_int():
            words = high & -0x0F0F0F10 ^ -0x7F7F7F80
        else:  # the first 16 values of E4M3 are evenly spaced
            words = _distances(high >> 4 & 0x0F0F0F0F, 0x08080808) | ~high & -0x7F7F7F80
    repeated = words[:, :, :, :, None].broadcast_to(ROWS, QUADS, 2, 2, 4)
    levels = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [repeated], DTYPE.value, True, 4)
    return gl.convert_layout(levels.reshape(ROWS, 16 * QUADS), gl.DotOperandLayout(0, PRODUCT, 4), assert_trivial=True)


@gluon.jit
def read_scales(stage: Pointer, LAYOUT: Const, DTYPE: Const, PRODUCT: Const) -> Block:
    """`[ROWS, 1]`, for a product in that layout."""
    GATED: Const = stage.shape[0] == 2
    UNIT: Const = 1.0 if LAYOUT.bits == 8 else 2.0**-4 if DTYPE.is_int() else 2.0**9
    scales = paired(stage.load(_scales_layout(GATED)).reshape(ROWS), GATED).to(gl.float32) * UNIT
    return gl.convert_layout(scales, gl.SliceLayout(1, PRODUCT), assert_trivial=True)[:, None]
