"""From the words of a packed weight to its codes or their levels, a byte each."""

import triton
import triton.language as tl

from torch_ferrum.triton.common.language import COMPILED, Block, Const, Extents


@triton.jit
def permute(low: Block, high: Block, order: Block) -> Block:
    """Each of the four low nibbles of `order` picks one of the eight bytes. From 8 on, it spreads that byte's sign."""
    if COMPILED:
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, order], tl.int32, True, 1)
    else:
        zero, place = (low ^ high ^ order) & 0, tl.arange(0, 4)
        pick = tl.expand_dims(order + zero, -1) >> 4 * place
        word = tl.where(pick & 4 == 0, tl.expand_dims(low + zero, -1), tl.expand_dims(high + zero, -1))
        byte = word << 24 - 8 * (pick & 3) >> tl.where(pick & 8 == 0, 24, 31) & 255
        return tl.sum(byte << 8 * place, -1).to(tl.int32)


@triton.jit
def _pick(TABLE: Const, FIRST: Const, codes: Block) -> Block:
    """From two words of a table. One must be in a register, where ptxas would put a constant anew for each use."""
    word = TABLE[FIRST]
    if COMPILED:
        code: Const = "{ .reg .b32 one; mov.b32 one, %lanemask_eq; popc.b32 one, one; mul.lo.s32 $0, one, $1; }"
        word = tl.inline_asm_elementwise(code, "=r,r", [word], tl.int32, True, 1)
    return permute(word, TABLE[FIRST + 1], codes)


@triton.jit
def looked_up(words: Extents, t: Block, PAIR: Const, LAYOUT: Const) -> Block:
    """A codebook's levels plus the zero code, for a pair of columns in both halves. The halves take turns."""
    TABLE: Const = LAYOUT.table
    codes = words[0] if LAYOUT.bits == 4 else words[0] >> t // 2 * 2 & 0x33333333
    if LAYOUT.bits == 3:
        codes |= words[1] >> t << 2 & 0x44444444
    codes >>= 16 * PAIR
    if LAYOUT.bits < 4:
        levels = _pick(TABLE, 0, codes)
    elif LAYOUT.zero_code < 128:  # no byte has a sign to spread, so the wrong half of the table gives zero
        levels = _pick(TABLE, 0, codes) + _pick(TABLE, 2, codes ^ 0x8888)
    else:
        low, high = _pick(TABLE, 0, codes & 0x7777), _pick(TABLE, 2, codes & 0x7777)
        levels = permute(low, high, codes >> 1 & 0x4444 | 0x3210)
    return levels


@triton.constexpr_function
def _byte_mask(width: int, low: int) -> int:
    return 0x01010101 * ((1 << width) - 1) << low


@triton.jit
def _field(word: Block, t: Block, HALF: Const, WIDTH: Const, LOW: Const) -> Block:
    """A plane's share of a quad, from bit LOW of each byte on."""
    if WIDTH < 4:
        word >>= t // WIDTH * WIDTH
    moved = word >> 4 * HALF - LOW if 4 * HALF >= LOW else word << LOW
    return moved & _byte_mask(WIDTH, LOW)


@triton.jit
def quad(words: Extents, t: Block, HALF: Const, LAYOUT: Const) -> Block:
    """Four unsigned bytes: codes, or a codebook's levels plus the zero code."""
    if LAYOUT.has_codebook:
        codes = permute(looked_up(words, t, 0, LAYOUT), looked_up(words, t, 1, LAYOUT), 0x6420 + 0x1111 * HALF)
    elif LAYOUT.bits == 8:
        codes = words[HALF]
    else:
        WIDTH: Const = 4 if LAYOUT.bits >= 4 else 2
        codes = _field(words[0], t, HALF, WIDTH, 0)
        if LAYOUT.bits > WIDTH:
            codes |= _field(words[1], t, HALF, LAYOUT.bits - WIDTH, WIDTH)
    return codes


@triton.jit
def signed_octets(word: Block, HALF: Const, PAIR: Const, LAYOUT: Const) -> Block:
    """Two magnitudes, each under its sign. That takes half the lookups of `looked_up`."""
    magnitudes = _pick(LAYOUT.magnitudes, 0, (word & 0x77777777) >> 16 * PAIR)
    return permute(magnitudes, word << 4 - 4 * HALF & -0x7F7F7F80, 0x5240 + 0x0101 * HALF + 0x2020 * PAIR)
