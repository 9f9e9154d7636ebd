"""quantized_gemm for one row and integer weights, in Gluon. Instructions bind it, so it multiplies integers.

Four threads share a block of 32 columns. Each rounds eight values of x to 16 bits and passes them round, and each
multiplies the whole block by four rows of every tile.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.launch import Launch
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    Real,
    await_earlier_kernels,
    let_next_kernel_start,
    prefetch_vector,
    start_loads,
    widened,
)
from torch_ferrum.triton.common.warps import along, threads
from torch_ferrum.triton.gemm.across_warps import finish_parts, output_place
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.codes import looked_up, permute, quad
from torch_ferrum.triton.quantized.decode import BLOCK, TILE, load_terms, load_words, term, tile_of
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.launcher import Grid, Kernel, saved_as

_LARGEST = gl.constexpr(255.0 * 128)
"""The step of a block's largest value. What is exact in the CPU's 256 steps about zero is exact here too."""


@saved_as("vector")
class PackedVector(NamedTuple):
    tiles: int
    warps: int
    stages: int
    """Steps for which registers hold weights before their use."""
    x_stages: int

    def plan(self, weight: Packed, problem: Problem) -> Launch:
        programs, values = self.cut(weight, problem)
        return Kernel(quantized_gemv, programs, *problem._replace(weight=weight.words).tensors, **values)

    def cut(self, weight: Packed, problem: Problem) -> Grid:
        values = dict(
            eps=problem.eps,
            X_STAGES=self.x_stages,
            CONSTANT=problem.constant_weight,
            TILES=self.tiles,
            STAGES=self.stages,
            BLOCKS=weight.blocks,
            num_warps=self.warps,
            **weight.arguments,
            **problem.epilogue,
        )
        return Grid(triton.cdiv(weight.records.shape[0], self.tiles), values)


@gluon.jit
def _from_thread(value: Block, THREAD: Const) -> Block:
    """What one of the four threads of the block holds."""
    code: Const = f"shfl.sync.idx.b32 $0, $1, {THREAD}, 0x1c1f, -1;"
    return gl.inline_asm_elementwise(code, "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def _from_partner(value: Block, DISTANCE: Const) -> Block:
    code: Const = f"shfl.sync.bfly.b32 $0, $1, {DISTANCE}, 0x1f, -1;"
    return gl.inline_asm_elementwise(code, "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def _add_products(total: Block, first: Block, second: Block, codes: Block) -> Block:
    """Two pairs of 16-bit steps times four unsigned bytes."""
    code: Const = "{ .reg .b32 t; dp2a.lo.s32.u32 t, $2, $4, $1; dp2a.hi.s32.u32 $0, $3, $4, t; }"
    return gl.inline_asm_elementwise(code, "=r,r,r,r,r", [total, first, second, codes], gl.int32, True, 1)


@gluon.jit
def _round(values: Block, PER_THREAD: Const, HALVES: Const) -> tuple[Block, Block, tuple[Block, ...]]:
    """From `[block, thread, 8]`: the block's 16 pairs of steps, the size of a step, and the sum of each part."""
    top = gl.convert_layout(gl.max(gl.abs(values), 2), PER_THREAD, assert_trivial=True)
    total = gl.convert_layout(gl.sum(values, 2), PER_THREAD, assert_trivial=True)
    top = gl.maximum(top, _from_partner(top, 1))
    size = gl.maximum(gl.maximum(top, _from_partner(top, 2)) * (1 / _LARGEST), 2.0**-126)
    total += _from_partner(total, 1)
    if HALVES:
        sums = (_from_thread(total, 0)[:, :, None], _from_thread(total, 2)[:, :, None])
    else:
        sums = ((total + _from_partner(total, 2))[:, :, None],)

    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [size], gl.float32, True, 1)
    inverse = gl.convert_layout(inverse, gl.SliceLayout(2, values.type.layout), assert_trivial=True)
    # Adding 1.5 * 2 ** 23 rounds, and leaves the integer in the low bits.
    low, high = (values * inverse[:, :, None] + 12582912.0).reshape(values.shape[0], 4, 2, 2, 2).split()
    own = gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [low, high], gl.int32, True, 1).split()
    pairs = ()
    for thread in gl.static_range(4):
        for t in gl.static_range(4):
            pair = gl.convert_layout(own[t % 2].split()[t // 2], PER_THREAD, assert_trivial=True)
            pairs += (_from_thread(pair, thread)[:, :, None],)
    return pairs, size[:, :, None], sums


@gluon.jit
def _load_step(starts: Extents, lane: Block, block: Block, STEP: Const, BLOCKS: Const, LAYOUT: Const) -> tuple:
    """For each tile, the words by t and the terms."""
    SPAN: Const = block.shape[0]
    mask = block < BLOCKS - STEP * SPAN if (STEP + 1) * SPAN > BLOCKS else block >= 0
    loaded = ()
    for at in gl.static_range(len(starts)):
        tile, words = starts[at] + STEP * SPAN * BLOCK // LAYOUT.group * (LAYOUT.record_bytes // 4), ()
        for t in gl.static_range(4):
            words += (load_words(tile, lane, block, t, mask, LAYOUT, True),)
        loaded += ((words, load_terms(tile, lane, block, mask, LAYOUT)),)
    return loaded


@gluon.jit
def _load_span(vector: Pointer, k: Block, STEP: Const, BLOCKS: Const) -> Block:
    START: Const = STEP * k.shape[0] * BLOCK
    return gl.load(vector + START + k, k < BLOCKS * BLOCK - START, 0.0)


@gluon.jit
def _add_block(total: Block, loaded: Extents, rounded: Extents, LAYOUT: Const) -> Block:
    words, stored = loaded
    pairs, size, sums = rounded
    RUN: Const = 2 // len(sums)
    for part in gl.static_range(len(sums)):
        dot = gl.zeros_like(words[0][0])
        for at in gl.static_range(part * RUN, (part + 1) * RUN):
            for t in gl.static_range(4):
                if LAYOUT.has_codebook and RUN == 2:  # all rows share x, so it is cheaper to put that in their order
                    low, high = pairs[4 * at + t], pairs[8 + 4 * at + t]
                    first, second = permute(low, high, 0x5410), permute(low, high, 0x7632)
                    dot = _add_products(dot, first, second, looked_up(words[t], t, at, LAYOUT))
                else:
                    dot = _add_products(dot, pairs[8 * at + t], pairs[8 * at + 4 + t], quad(words[t], t, at, LAYOUT))
        value = dot.to(gl.float32) * size
        if LAYOUT.terms == 2:
            total += term(stored, 1, part, LAYOUT) * sums[part]
        else:
            value -= LAYOUT.zero_code * sums[part]
        total += term(stored, 0, part, LAYOUT) * value
    return total


@gluon.jit
def _stack(parts: Extents) -> Block:
    """Along new last axes of two, which count the parts in binary."""
    if len(parts) == 1:
        return parts[0]
    else:
        return gl.join(_stack(parts[0::2]), _stack(parts[1::2]))


@gluon.jit
def quantized_gemv(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    norm_weight: Pointer,
    N_out: Extent,
    tiles: Count,
    eps: Real,
    X_STAGES: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    TILES: Const,
    STAGES: Const,
    BLOCKS: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    WARPS: Const = gl.num_warps()
    SPAN: Const = 8 * WARPS
    STEPS: Const = (BLOCKS + SPAN - 1) // SPAN
    TILE_WORDS: Const = BLOCKS * BLOCK // LAYOUT.group * (LAYOUT.record_bytes // 4)
    WORDS: Const = gl.BlockedLayout([1, 1, 4], [8, 4, 1], [WARPS, 1, 1], [2, 1, 0])
    VALUES: Const = gl.BlockedLayout([1, 1, 8], [8, 4, 1], [WARPS, 1, 1], [2, 1, 0])
    PER_THREAD: Const = gl.SliceLayout(2, WORDS)

    starts = ()
    for at in gl.static_range(TILES):
        starts += (weight + tile_of(gl.program_id(0), at, tiles, TILES, GATED) * TILE_WORDS,)
    block = along(SPAN, 0, WORDS)
    lane = 4 * along(4, 1, WORDS) + along(4, 2, WORDS)
    k = BLOCK * along(SPAN, 0, VALUES) + 8 * along(4, 1, VALUES) + along(8, 2, VALUES)

    if not CONSTANT:
        await_earlier_kernels(PDL)
    loaded = ()
    for step in gl.static_range(min(STAGES, STEPS)):
        loaded += (_load_step(starts, lane, block, step, BLOCKS, LAYOUT),)
    if PDL and gl.program_id(0) == 0:
        prefetch_vector(norm_weight, BLOCKS * BLOCK, threads(32 * WARPS))
    if CONSTANT:
        await_earlier_kernels(PDL)

    _, column = output_place(1, TILES * TILE // (2 if GATED else 1))
    added = gl.load(residual + column, column < N_out) if residual is not None else None
    totals = (gl.zeros((SPAN, 4, 4), gl.float32, WORDS),) * TILES
    squares = gl.zeros((SPAN, 4), gl.float32, gl.SliceLayout(2, VALUES))
    inputs, gains = (), ()
    for step in gl.static_range(min(X_STAGES, STEPS)):
        inputs += (_load_span(x, k, step, BLOCKS),)
        if norm_weight is not None:
            gains += (_load_span(norm_weight, k, step, BLOCKS),)
    if LAYOUT.bits == 8:  # with narrower codes, the registers that this takes cost more than it gains
        start_loads(tiles)
    for step in gl.static_range(STEPS):
        if step + X_STAGES < STEPS:
            inputs += (_load_span(x, k, step + X_STAGES, BLOCKS),)
            if norm_weight is not None:
                gains += (_load_span(norm_weight, k, step + X_STAGES, BLOCKS),)
        values = widened(inputs[step])
        if norm_weight is not None:
            squares += gl.sum(values * values, 2)
            values *= widened(gains[step])
        if step + STAGES < STEPS:
            loaded += (_load_step(starts, lane, block, step + STAGES, BLOCKS, LAYOUT),)
        rounded, updated = _round(values, PER_THREAD, LAYOUT.subgroup == 16), ()
        for at in gl.static_range(TILES):
            updated += (_add_block(totals[at], loaded[step][at], rounded, LAYOUT),)
        totals = updated

    products = gl.sum(_stack(totals).reshape(WARPS, 8, TILE, TILES), 1).permute(0, 2, 1).reshape(WARPS, TILES * TILE, 1)
    squares = gl.sum(squares.reshape(WARPS, 32, 1), 1) if norm_weight is not None else None
    value = finish_parts(products, squares, 1 / (BLOCKS * BLOCK), eps, bias, added, column, N_out, ACTIVATION, GATED)
    gl.store(out + column, value, column < N_out)
