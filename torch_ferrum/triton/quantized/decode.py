"""Reads packed weights, as quant/layout.py describes them. Nothing here picks a register layout, so Gluon can use it.

`tile` points to the int32 words of a row's first record, and `lane` is the row within its tile.
"""

import triton
import triton.language as tl

from torch_ferrum.quant import layout
from torch_ferrum.triton.common.language import COMPILED, Block, Const, Count, Extents, Pointer
from torch_ferrum.triton.quantized.codes import looked_up, permute, quad, signed_octets

TILE, BLOCK = tl.constexpr(layout.TILE), tl.constexpr(layout.BLOCK)
_STREAM = tl.constexpr(
    "{ .reg .pred p; setp.ne.s32 p, $8, 0; @p ld.global.L1::no_allocate.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4]; }"
)


@triton.jit
def tile_of(block: Block, index: Block, tiles: Count, TILES: Const, GATED: Const) -> Block:
    """The `index`-th of a block's TILES tiles. A gate's are the first half. The last stands in for missing ones."""
    OWN: Const = TILES // 2 if GATED else TILES
    return tl.minimum(block * OWN + index % OWN + index // OWN * (tiles // 2), tiles - 1).to(tl.int64)


@triton.jit
def _locate(block: Block, LAYOUT: Const) -> tuple[Block, Block]:
    """A block's record, and its place in there. Unsigned, the division is one shift."""
    BLOCKS: Const = LAYOUT.group // BLOCK
    return (block.to(tl.uint32) // BLOCKS).to(tl.int32), block & BLOCKS - 1


@triton.jit
def word_pointers(tile: Pointer, lane: Block, block: Block, t: Block, LAYOUT: Const) -> tuple[Pointer, ...]:
    """To the words that hold quads (0, t) and (1, t) of a block."""
    record, index = _locate(block, LAYOUT)
    at, pointers = record * (LAYOUT.record_bytes // 4) + index * (LAYOUT.bits * TILE) + lane, ()
    if LAYOUT.bits == 8:
        for half in tl.static_range(2):
            pointers += (tile + (at + t * TILE) + half * 4 * TILE,)
    for plane in tl.static_range(2, -1, -1):
        if LAYOUT.bits >> plane & 1:
            word = (LAYOUT.bits >> plane + 1 << plane + 1) + t % (1 << plane)
            pointers += (tile + (at + word * TILE),)
    return pointers


@triton.jit
def term_pointers(tile: Pointer, lane: Block, block: Block, LAYOUT: Const) -> tuple[Pointer, ...]:
    """To a block's scales and then its factors."""
    record, index = _locate(block, LAYOUT)
    pointers = ()
    if LAYOUT.scales:
        SIZE: Const = LAYOUT.scale_bits // 8
        scales = tile.to(tl.pointer_type(tl.float16 if SIZE == 2 else tl.float32)) + LAYOUT.scales_start // SIZE
        scales += record * (LAYOUT.record_bytes // SIZE) + lane
        for term in tl.static_range(LAYOUT.scales):
            pointers += (scales + term * TILE,)
    if LAYOUT.subgroup:
        COUNT: Const = BLOCK // LAYOUT.subgroup * LAYOUT.terms
        factors = tile.to(tl.pointer_type(tl.int8 if LAYOUT.factors == "int8" else tl.uint8)) + LAYOUT.factors_start
        factors += record * LAYOUT.record_bytes + index * (COUNT * TILE) + lane
        for at in tl.static_range(COUNT):
            pointers += (factors + at * TILE,)
    return pointers


@triton.jit
def load_words(
    tile: Pointer,
    lane: Block,
    block: Block,
    t: Block,
    mask: Block,
    LAYOUT: Const,
    STREAM: Const = False,
    ONCE: Const = False,
) -> tuple[Block, ...]:
    """To STREAM, a thread must hold four neighbouring rows. Memory then serves whole lines, which blocks straddle.

    A pipelined loop must not ask for ONCE: Triton 3.9 would pass the hint on to an asynchronous copy. See eviction.py.
    """
    pointers, words = word_pointers(tile, lane, block, t, LAYOUT), ()
    for at in tl.static_range(len(pointers)):
        if STREAM:
            given = (pointers[at], mask.to(tl.int32))
            words += (tl.inline_asm_elementwise(_STREAM, "=r,=r,=r,=r,l,l,l,l,r,r,r,r", given, tl.int32, False, 4),)
        else:
            words += (tl.load(pointers[at], mask, eviction_policy="evict_first" if ONCE else ""),)
    return words


@triton.jit
def load_terms(tile: Pointer, lane: Block, block: Block, mask: Block, LAYOUT: Const) -> tuple[Block, ...]:
    """Masked ones make every weight zero, or as near to it as E8M0 comes."""
    pointers, stored = term_pointers(tile, lane, block, LAYOUT), ()
    for at in tl.static_range(len(pointers)):
        stored += (tl.load(pointers[at], mask, 0 if at < LAYOUT.terms else None),)
    return stored


@triton.jit
def term(stored: Extents, INDEX: Const, HALF: Const, LAYOUT: Const) -> Block:
    """The scale (0) or the offset (1) in a half of a block."""
    if not LAYOUT.subgroup:
        value = stored[INDEX].to(tl.float32)
    else:
        factor = stored[LAYOUT.scales + HALF * (LAYOUT.subgroup == 16) * LAYOUT.terms + INDEX].to(tl.int32)
        if LAYOUT.factors == "e8m0":
            value = tl.maximum(factor - 1 << 23, factor + 1 << 21).to(tl.float32, bitcast=True)
        elif LAYOUT.factors == "e4m3":
            value = stored[INDEX] * 256 * (factor << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        else:
            value = stored[INDEX].to(tl.float32) * factor.to(tl.float32)
    return value


@triton.jit
def _exact_pair(codes: Block, stored: Extents, HALF: Const, PLACES: Const, LAYOUT: Const) -> Block:
    code = tl.join(codes >> 8 * (PLACES & 3) & 255, codes >> 8 * (PLACES >> 8) & 255)
    if LAYOUT.kind == "fp":
        level = ((code & 128) << 8 | (code & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        level = (code - LAYOUT.zero_code).to(tl.float32)
    value = level * tl.expand_dims(term(stored, 0, HALF, LAYOUT), -1)
    if LAYOUT.terms == 2:
        value += tl.expand_dims(term(stored, 1, HALF, LAYOUT), -1)
    return value


@triton.constexpr_function
def _on_pairs(instruction: str, dtype: tl.dtype) -> str:
    return instruction.replace("T", "f16x2" if dtype == tl.float16 else "bf16x2")


@triton.jit
def _twice(value: Block, DTYPE: Const) -> Block:
    return tl.inline_asm_elementwise(_on_pairs("cvt.rn.T.f32 $0, $1, $1;", DTYPE), "=r,r", [value], tl.int32, True, 1)


@triton.jit
def _fma(a: Block, b: Block, c: Block, DTYPE: Const) -> Block:
    code: Const = _on_pairs("fma.rn.T $0, $1, $2, $3;", DTYPE)
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _apart(pair: Block, DTYPE: Const) -> Block:
    first, second = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1)
    return tl.join(first, second).to(DTYPE, bitcast=True)


@triton.jit
def _quick_pair(codes: Block, stored: Extents, HALF: Const, PLACES: Const, LAYOUT: Const, DTYPE: Const) -> Block:
    """Two weights to an instruction. A byte put under a fixed exponent is a float: 1024 or 128 plus the byte."""
    IS_HALF: Const = tl.float16 == DTYPE
    EXPONENT: Const = 0x64 if IS_HALF else 0x43
    MINUS_ONE: Const = -0x43FF4400 if IS_HALF else -0x407F4080
    ORDER: Const = 0x0404 + PLACES
    MIDDLE: Const = LAYOUT.zero_code if LAYOUT.has_codebook else LAYOUT.middle
    scale = term(stored, 0, HALF, LAYOUT)
    if LAYOUT.kind == "fp":
        extended = permute(codes, 0, 0x8080 + 0x11 * PLACES)  # a nibble from 8 on spreads its byte's sign
        small = extended << 7 & -0x407F4080 if IS_HALF else extended << 4 & -0x780F7810
        level = _fma(small, 0x5C005C00 if IS_HALF else 0x7B807B80, 0, DTYPE)  # 2 ** 8 or 2 ** 120 restores the bias
    elif IS_HALF or MIDDLE < 128:
        level = _fma(0x00010001 * (EXPONENT << 8 | MIDDLE), MINUS_ONE, permute(EXPONENT, codes, ORDER), DTYPE)
    else:  # bfloat16 has room for seven bits, so the eighth chooses between taking away 128 and 256
        base = permute(EXPONENT, ~codes & -0x7F7F7F80, ORDER)
        level = _fma(base, MINUS_ONE, permute(EXPONENT, codes & 0x7F7F7F7F, ORDER), DTYPE)
    # Centred levels keep the offset small, and with it the error of rounding it.
    offset = _twice(term(stored, 1, HALF, LAYOUT) + MIDDLE * scale, DTYPE) if LAYOUT.terms == 2 else 0
    pair = _fma(level, _twice(scale, DTYPE), offset, DTYPE)
    return _apart(pair, DTYPE)


SHRINKAGE = tl.constexpr(2.0**32)


@triton.constexpr_function
def _shrunk_terms(factors: str) -> str:
    """From two rows' scales to each twice in a word, and the same for their products with $4.

    They are the floats $6 and $7, the two bytes of $8, or the products of both. `k` raises them.
    """
    widened = "cvt.u32.u16 s, $8; prmt.b32 s, s, 0, 0x4140; shl.b32 s, s, 7;"  # as halves or as bfloat16
    scales = {
        "int8": "cvt.rn.bf16x2.f32 s, $7, $6; mov.b32 k, 0x72007200;",
        "e8m0": widened + "mov.b32 k, 0x71807180;",
        "e4m3": widened
        + """mov.b32 {a, b}, s; cvt.f32.f16 x, a; cvt.f32.f16 y, b; mul.f32 x, x, $6; mul.f32 y, y, $7;
        cvt.rn.bf16x2.f32 s, y, x; mov.b32 k, 0x76007600;""",
    }[factors]
    return f"""{{ .reg .b32 s, o, k, z, x, y; .reg .b16 a, b, c, d; {scales} mov.b32 z, 0;
        fma.rn.bf16x2 s, s, k, z; fma.rn.bf16x2 o, s, $4, z;
        mov.b32 {{a, b}}, s; mov.b32 $0, {{a, a}}; mov.b32 $1, {{b, b}};
        mov.b32 {{c, d}}, o; mov.b32 $2, {{c, c}}; mov.b32 $3, {{d, d}}; }}"""


@triton.jit
def _shrunk_pair(octets: Block, stored: Extents, HALF: Const, ZERO_CODE: Const, LAYOUT: Const) -> Block:
    """The same in one step, for bfloat16 and no offsets, but SHRINKAGE times too small.

    A byte on its own is the subnormal `byte * 2 ** -133`, so the scale is raised by 2 ** 101. The zero code is a power
    of two, which makes its product with the scale exact.
    """
    given = (-0x7FFF8000 + 0x00010001 * ZERO_CODE,)
    if LAYOUT.factors == "int8":
        given += (term(stored, 0, HALF, LAYOUT),)
    else:
        given += (stored[0] if LAYOUT.scales else 0, stored[LAYOUT.scales + HALF * (LAYOUT.subgroup == 16)])
    REGISTERS: Const = "=r,=r,=r,=r,r,r,r,r" if LAYOUT.factors == "int8" else "=r,=r,=r,=r,r,r,r,r,h"
    scale, offset = tl.inline_asm_elementwise(
        _shrunk_terms(LAYOUT.factors), REGISTERS, given, (tl.int32, tl.int32), True, 2
    )
    return _apart(_fma(octets, scale, offset if ZERO_CODE else 0, tl.bfloat16), tl.bfloat16)


@triton.jit
def _pair(
    words: Extents, stored: Extents, t: Block, HALF: Const, PAIR: Const, LAYOUT: Const, DTYPE: Const, SHRUNK: Const
) -> Block:
    """The two bytes of PLACES say which bytes of `codes` hold the pair."""
    codes = looked_up(words, t, PAIR, LAYOUT) if LAYOUT.has_codebook else quad(words, t, HALF, LAYOUT)
    PLACES: Const = 0x0200 + 0x0101 * HALF if LAYOUT.has_codebook else 0x0100 + 0x0202 * PAIR
    if SHRUNK and LAYOUT.has_signs:
        return _shrunk_pair(signed_octets(words[0], HALF, PAIR, LAYOUT), stored, HALF, 0, LAYOUT)
    elif SHRUNK:
        return _shrunk_pair(permute(codes, 0, 0x4040 + PLACES), stored, HALF, LAYOUT.zero_code, LAYOUT)
    elif COMPILED and tl.float32 != DTYPE:
        return _quick_pair(codes, stored, HALF, PLACES, LAYOUT, DTYPE)
    else:
        return _exact_pair(codes, stored, HALF, PLACES, LAYOUT).to(DTYPE)


@triton.jit
def weights(words: Extents, stored: Extents, t: Block, LAYOUT: Const, DTYPE: Const, SHRUNK: Const = False) -> Block:
    """`[rows, columns]` from words `[rows, blocks, t]`. In float32 they are exact; else the scales are rounded too.

    SHRUNK is what `Packed.shrinks` allows.
    """
    halves = ()
    for half in tl.static_range(2):
        first = _pair(words, stored, t, half, 0, LAYOUT, DTYPE, SHRUNK)
        halves += (tl.join(first, _pair(words, stored, t, half, 1, LAYOUT, DTYPE, SHRUNK)),)
    values = tl.join(halves[0], halves[1]).permute(0, 1, 5, 4, 2, 3)
    return values.reshape(values.shape[0], values.shape[1] * BLOCK)
