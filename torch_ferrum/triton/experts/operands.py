"""Brings a stack's packed weights to shared memory with TMA, and decodes them into `wgmma`'s left operand, in Gluon.

A warp multiplies 16 rows of the weight, and a thread two of them. When gated, those are the gate and the up row of one
output. K goes in spans of two blocks. Two threads share each block, so that they prepare half as many scales and meet
no bank conflict. That swaps two bits of a column's number, and x must be stored to match; see `arranged`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.launch import Spec
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.common.language import Block, Const, Extents, Pointer
from torch_ferrum.triton.common.warps import along
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.quantized.decode import BLOCK, TILE, weights
from torch_ferrum.triton.runtime.internals import reinterpreted
from torch_ferrum.triton.runtime.launcher import TmaDescriptor

SPAN = gl.constexpr(2 * BLOCK.value)
_LINE_WORDS = gl.constexpr(32)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 32))


class Section(NamedTuple):
    """The codes, the scales or the factors of every record."""

    dtype: torch.dtype
    start: int
    end: int


def sections(layout: Layout) -> list[Section | None]:
    factors = torch.int8 if layout.factors == "int8" else torch.uint8
    bounds = (0, layout.scales_start, layout.factors_start, layout.record_bytes)
    every = map(Section, (torch.int32, layout.scale_dtype, factors), bounds, bounds[1:])
    return [each if each.end > each.start else None for each in every]


def descriptor(product: ExpertGemm, section: Section, tiles: int, records: int) -> TmaDescriptor:
    """Of `[expert and part, tile, record, place in it]`, with places as `[line, word]` for the codes."""
    (experts, all_tiles, all_records, record_bytes), parts = product.stack.shape, 2 if product.gate else 1
    shape = (experts * parts, all_tiles // parts, all_records, record_bytes // section.dtype.itemsize)
    spec, block = Spec.dense(shape, section.dtype, product.x.device), [parts, tiles // parts, records]
    size = (section.end - section.start) // section.dtype.itemsize
    if section.start:
        return TmaDescriptor(spec, [*block, size], swizzled=False)
    lines = (size // _LINE_WORDS.value, _LINE_WORDS.value)
    spec = spec._replace(shape=(*shape[:3], *lines), strides=(*spec.strides[:3], _LINE_WORDS.value, 1))
    return TmaDescriptor(spec, [*block, *lines])


@triton.jit
def arranged(column: Block) -> Block:
    """Where a column of x is stored, and the reverse. Runs of four stay together."""
    run = column // 4
    return (run & ~9 | run >> 3 & 1 | run << 3 & 8) * 4 + column % 4


@gluon.constexpr_function
def _powers(first: int, end: int) -> list[int]:
    return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]


@gluon.constexpr_function
def _rows_layout(warps: int, gated: bool, size: int, places: tuple[int, ...], lanes: tuple[int, int]) -> gl.constexpr:
    """Of `[row, place]`, for the rows in the order of their tiles. The distances are those along the second axis."""
    second_row, across = (8 * warps, _powers(8, 8 * warps)) if gated else (8, _powers(16, 16 * warps))
    registers = [[second_row, 0], *([0, distance] for distance in places)]
    threads = [*([0, distance] for distance in lanes), [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, threads, [[row, 0] for row in across], [], [16 * warps, size])


@gluon.constexpr_function
def _words_layout(warps: int, gated: bool, spans: int, bits: int) -> gl.constexpr:
    """Of `[row, a row's word]`."""
    return _rows_layout(
        warps, gated, 2 * spans * bits, (*_powers(2, bits), *_powers(2 * bits, 2 * spans * bits)), (1, bits)
    )


@gluon.constexpr_function
def _terms_layout(warps: int, gated: bool, blocks: int, count: int) -> gl.constexpr:
    """Of `[row, value]`, for `count` values in each of one or two blocks."""
    return _rows_layout(warps, gated, blocks * count, tuple(_powers(1, count)), (0, count * (blocks - 1)))


@gluon.constexpr_function
def _span_layout(warps: int, gated: bool) -> gl.constexpr:
    """Of `[row, block, t]`."""
    return _recast(_words_layout(warps, gated, 1, 4), lambda row, word: [row, word // 4, word % 4])


@gluon.constexpr_function
def _as_stored(layout: gl.DistributedLinearLayout, line: int) -> gl.constexpr:
    """From `[row, value]` to `[tile, value, row in it]`, in lines of that many elements."""
    values = layout.shape[1]
    return _recast(layout, lambda row, value: list(divmod((row // 16 * values + value) * 16 + row % 16, line)))


@gluon.constexpr_function
def _recast(layout: gl.DistributedLinearLayout, place: Callable[[int, int], list[int]]) -> gl.constexpr:
    bases = ([place(*base) for base in each] for each in (layout.reg_bases, layout.lane_bases, layout.warp_bases))
    return gl.DistributedLinearLayout(*bases, [], [last + 1 for last in place(*(size - 1 for size in layout.shape))])


@gluon.jit
def _by_row(stored: Block) -> Block:
    WARPS: Const = gl.num_warps()
    VALUES: Const = stored.numel // (WARPS * TILE)
    return stored.reshape(WARPS, VALUES, TILE).permute(0, 2, 1).reshape(WARPS * TILE, VALUES)


@gluon.jit
def cut(block: Block, COUNT: Const, RUN: Const) -> tuple[Block, ...]:
    """Deals out runs of RUN columns to COUNT matrices. Each thread must hold its share of all of them."""
    if COUNT == 1:
        return (block,)
    else:
        ROWS: Const = block.shape[0]
        COLUMNS: Const = block.shape[1] // 2
        HALF: Const = COUNT // 2 * RUN
        low, high = block.reshape(ROWS, COLUMNS // HALF, 2, HALF).permute(0, 1, 3, 2).reshape(ROWS, COLUMNS, 2).split()
        return cut(low, COUNT // 2, RUN) + cut(high, COUNT // 2, RUN)


@gluon.jit
def _read_words(codes: Pointer, LAYOUT: Const, GATED: Const) -> tuple[Block, ...]:
    """For each span of a stage, `[row, a row's word]`."""
    LINES: Const = codes.numel // _LINE_WORDS
    SPANS: Const = codes.shape[2] * LAYOUT.group // SPAN
    WORDS: Const = _as_stored(_words_layout(gl.num_warps(), GATED, SPANS, LAYOUT.bits), _LINE_WORDS)
    words = reinterpreted(codes, gl.int32, [LINES, _LINE_WORDS], _SWIZZLED).load(WORDS)
    return cut(_by_row(words), SPANS, 2 * LAYOUT.bits)


@gluon.jit
def _read_section(stage: Pointer, FIRST: Const, BLOCKS: Const, COUNT: Const, GATED: Const) -> tuple[Block, ...]:
    """COUNT values as `[row, BLOCKS, 1]`, from a row's FIRST set of them on."""
    WARPS: Const = gl.num_warps()
    SIZE: Const = BLOCKS * COUNT * TILE
    tiles = reinterpreted(stage, stage.dtype, [WARPS, stage.numel // WARPS], _PLAIN)
    values = tiles.slice(FIRST * COUNT * TILE, SIZE, 1).load(
        _as_stored(_terms_layout(WARPS, GATED, BLOCKS, COUNT), SIZE)
    )
    each, terms = cut(_by_row(values), COUNT, 1), ()
    for at in gl.static_range(COUNT):
        own = gl.convert_layout(each[at], gl.SliceLayout(2, _span_layout(WARPS, GATED)), assert_trivial=True)
        terms += (own[:, :, None],)
    return terms


@gluon.jit
def _read_terms(stages: Extents, AT: Const, LAYOUT: Const, GATED: Const) -> tuple[Block, ...]:
    """Those of the AT-th span, as `decode.weights` takes them, from the stages of the scales and the factors."""
    stored = ()
    if LAYOUT.scales:
        stored += _read_section(
            stages[0], AT * SPAN // LAYOUT.group, max(SPAN // LAYOUT.group, 1), LAYOUT.scales, GATED
        )
    if LAYOUT.subgroup:
        stored += _read_section(stages[len(stages) - 1], 2 * AT, 2, BLOCK // LAYOUT.subgroup * LAYOUT.terms, GATED)
    return stored


@gluon.jit
def read(stages: Extents, buffer: Block, SPANS: Const, LAYOUT: Const, GATED: Const) -> Extents:
    """The words and the terms of each of a buffer's first SPANS spans. There are stages for each section."""
    words, terms, spans = _read_words(stages[0].index(buffer), LAYOUT, GATED), (), ()
    for at in gl.static_range(1, len(stages)):
        terms += (stages[at].index(buffer),)
    for at in gl.static_range(SPANS):
        spans += ((words[at], _read_terms(terms, at, LAYOUT, GATED)),)
    return spans


@gluon.jit
def decode_span(span: Extents, LAYOUT: Const, DTYPE: Const, SHRUNK: Const, GATED: Const) -> Block:
    WARPS: Const = gl.num_warps()
    ROWS: Const = WARPS * TILE
    WORDS: Const = _span_layout(WARPS, GATED)
    words, stored = span
    halves, quads = cut(words, LAYOUT.bits // 4, 4), ()
    for at in gl.static_range(len(halves)):
        quads += (gl.convert_layout(halves[at].reshape(ROWS, 2, 4), WORDS, assert_trivial=True),)
    decoded = weights(quads, stored, along(4, 2, WORDS), LAYOUT, DTYPE, SHRUNK)
    # These only rename registers.
    decoded = decoded.reshape(ROWS, 2, 4, 2, 4).permute(0, 3, 2, 1, 4).reshape(ROWS, SPAN)
    if GATED:
        decoded = decoded.reshape(2, WARPS, 8, SPAN).permute(1, 0, 2, 3).reshape(ROWS, SPAN)
    return decoded
