"""quantized_gemm for up to 16 rows of 16-bit floats, in Gluon.

A program takes a few tiles, and its warps share out K, so that no second kernel has to sum splits. Weights go
from memory straight into registers. A thread decodes whole blocks of four rows, so it prepares each scale only once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    begin,
    let_next_kernel_start,
)
from torch_ferrum.triton.common.warps import along, product_layout
from torch_ferrum.triton.gemm.across_warps import finish_parts, output_place
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.decode import BLOCK, SHRINKAGE, TILE, load_terms, load_words, tile_of, weights
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.launcher import Kernel, saved_as

RUN = gl.constexpr(4)
"""The blocks that a warp takes in a step: one for each thread of a row."""
_SPAN = gl.constexpr(RUN.value * BLOCK.value)
_LOOKUP_REGISTERS = 128
"""With a codebook, ptxas would take a few more than leave room for 16 warps."""


@saved_as("narrow")
class PackedNarrow(NamedTuple):
    tiles: int
    warps: int
    stages: int
    """Steps for which registers hold weights before their use."""
    arranges: bool = False
    """Whether a launch before copies x into the order in which the threads load it."""

    def plan(self, weight: Packed, problem: Problem) -> Launch:
        if not self.arranges:
            return self._product(weight, problem, problem.x)
        x, block_m = problem.x, max(bucket(problem.rows), 8)
        arranged = Spec.dense((triton.cdiv(problem.k, _SPAN.value), block_m, _SPAN.value), x.dtype, x.device)
        sizes = {"rows": problem.rows, "K": problem.k, "x_stride": x.strides[0]}
        arrange = Kernel(_arrange, arranged.shape[0], arranged, x, BLOCK_M=block_m, **sizes)
        product = self._product(weight, problem, arranged)

        def run(out: Tensor, x: Tensor, records: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            arrange(workspace := arranged.empty(), x)
            product(out, workspace, records, bias, residual)

        return run

    def _product(self, weight: Packed, problem: Problem, x: Spec) -> Launch:
        return Kernel(
            _quantized_gemm,
            triton.cdiv(weight.records.shape[0], self.tiles),
            *(problem.out, x, weight.words, problem.bias, problem.residual),
            x_stride=x.strides[0],
            CONSTANT=problem.constant_weight,
            BLOCK_M=max(bucket(problem.rows), 8),
            TILES=self.tiles,
            STAGES=self.stages,
            ARRANGED=self.arranges,
            SHRUNK=weight.shrinks(x.dtype),
            BLOCKS=weight.blocks,
            num_warps=self.warps,
            max_registers=_LOOKUP_REGISTERS if weight.layout.codebook and self.tiles == 2 else None,
            **weight.arguments,
            **problem.epilogue,
        )


@triton.jit
def _column(j: Block) -> Block:
    """Within a span. Each thread loads every fourth run of eight columns, and those stand for its block."""
    return j // 8 % RUN * BLOCK + j // BLOCK * 8 + j % 8


@triton.jit
def _arranged(m: Block, j: Block) -> Block:
    """Within a span. What a warp loads at once, 32 columns of 8 rows, is contiguous."""
    return m // 8 * (8 * _SPAN) + j // 32 * 256 + m % 8 * 32 + j % 32


@triton.jit
def _arrange(out: Pointer, x: Pointer, rows: Count, K: Extent, x_stride: Extent, BLOCK_M: Const, PDL: Const) -> None:
    begin(PDL)
    m, j = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, _SPAN)[None, :]
    k = tl.program_id(0) * _SPAN + _column(j)
    values = tl.load(x + m * x_stride + k, (m < rows) & (k < K), 0.0)
    tl.store(out + tl.program_id(0) * (BLOCK_M * _SPAN) + _arranged(m, j), values)


@gluon.constexpr_function
def _words_layout(warps: int, rows: int) -> gl.DistributedLinearLayout:
    """Of `[warps * rows, block, t]`. A thread has four neighbouring rows of each 32, whose words come in one load."""
    registers = [[1, 0, 0], [2, 0, 0], [0, 0, 1], [0, 0, 2]] + [[32, 0, 0]] * (rows > 32)
    lanes = [[0, 1, 0], [0, 2, 0], [4, 0, 0], [8, 0, 0], [16, 0, 0]]
    across = [[rows << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [warps * rows, 4, 4])


@gluon.jit
def _load_step(source: Extents, STEP: Const, BLOCKS: Const, LAYOUT: Const) -> tuple[Extents, Extents]:
    tile, lane, block, t = source
    FIRST: Const = STEP * gl.num_warps() * RUN
    mask = block < BLOCKS - FIRST if FIRST + gl.num_warps() * RUN > BLOCKS else block >= 0
    tile += FIRST * BLOCK // LAYOUT.group * (LAYOUT.record_bytes // 4)
    return load_words(tile, lane, block, t, mask, LAYOUT, ONCE=True), load_terms(tile, lane, block, mask, LAYOUT)


@gluon.jit
def weight_source(
    weight: Pointer, across: Block, tiles: Count, LAYOUT: Const, GATED: Const, TILES: Const, BLOCKS: Const
) -> Extents:
    """Where each thread finds its first words of the `across`-th block of TILES tiles."""
    BLOCK_N: Const = TILES * TILE
    TILE_WORDS: Const = BLOCKS * BLOCK // LAYOUT.group * (LAYOUT.record_bytes // 4)
    WORDS: Const = _words_layout(gl.num_warps(), BLOCK_N)
    n, t = along(gl.num_warps() * BLOCK_N, 0, WORDS), along(4, 2, WORDS)
    tile = tile_of(across, n // TILE % TILES, tiles, TILES, GATED)
    return weight + tile * TILE_WORDS, n % TILE, n // BLOCK_N * RUN + along(RUN, 1, WORDS), t


@gluon.jit
def first_loads(source: Extents, LAYOUT: Const, STAGES: Const, BLOCKS: Const) -> Extents:
    queue = ()
    for step in gl.static_range(min(STAGES, (BLOCKS - 1) // (gl.num_warps() * RUN) + 1)):
        queue += (_load_step(source, step, BLOCKS, LAYOUT),)
    return queue


@gluon.constexpr_function
def _x_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, product_layout(warps), 8)


@gluon.jit
def x_places(BLOCK_M: Const) -> tuple[Block, Block, Block]:
    """Of the values that a thread loads in the first step: the row, the place in its warp's span, and the column."""
    RIGHT: Const = _x_layout(gl.num_warps())
    m, j = along(BLOCK_M, 2, RIGHT), along(_SPAN, 1, RIGHT)
    return m, j, along(gl.num_warps(), 0, RIGHT) * _SPAN + _column(j)


@gluon.jit
def warp_products(
    x: Pointer, k: Block, source: Extents, queue: Extents, LAYOUT: Const, SHRUNK: Const, BLOCKS: Const, STRIDE: Const
) -> Block:
    """Each warp's share of the product, `[warps, columns, rows]`. `x` moves on by STRIDE for each column of a step."""
    WARPS: Const = gl.num_warps()
    BLOCK_M: Const = x.shape[2]
    BLOCK_N: Const = source[0].shape[0] // WARPS
    STEP: Const = WARPS * _SPAN
    STEPS: Const = (BLOCKS * BLOCK + STEP - 1) // STEP
    STAGES: Const = len(queue)
    PRODUCT: Const = product_layout(WARPS)
    LEFT: Const = gl.DotOperandLayout(0, PRODUCT, 2)
    product = gl.zeros((WARPS, BLOCK_N, BLOCK_M), gl.float32, PRODUCT)
    for step in gl.static_range(STEPS):
        inside = k < BLOCKS * BLOCK - step * STEP if (step + 1) * STEP > BLOCKS * BLOCK else k >= 0
        values = gl.load(x + step * STEP * STRIDE, inside, 0.0)
        if step + STAGES < STEPS:
            queue += (_load_step(source, step + STAGES, BLOCKS, LAYOUT),)
        words, stored = queue[step]
        decoded = weights(words, stored, source[3], LAYOUT, values.dtype, SHRUNK)
        if LAYOUT.has_codebook:  # by words, not by halves, or each lookup would wait in a register for its second use
            decoded = decoded.reshape(WARPS * BLOCK_N * RUN, 2, 2, 2, 4).permute(0, 3, 2, 1, 4)
            values = values.reshape(WARPS, 2, 2, RUN, 2, 4, BLOCK_M).permute(0, 4, 2, 3, 1, 5, 6).reshape(values.shape)
        # These only rename registers: a tensor core wants a thread's rows 8 apart, and its pairs of columns too.
        decoded = decoded.reshape(WARPS, BLOCK_N // 32, 8, 4, RUN, 16, 2).permute(0, 1, 3, 2, 5, 4, 6)
        decoded = gl.convert_layout(decoded.reshape(WARPS, BLOCK_N, _SPAN), LEFT, assert_trivial=True)
        values = values.reshape(WARPS, 4, RUN, 4, 2, BLOCK_M).permute(0, 1, 3, 2, 4, 5).reshape(values.shape)
        values = gl.convert_layout(values, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
        product = mma_v2(decoded, values, product)
    return product.reshape(WARPS, BLOCK_N // 32, 4, 8, BLOCK_M).permute(0, 1, 3, 2, 4).reshape(product.shape)


@gluon.jit
def _quantized_gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    tiles: Count,
    x_stride: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    CONSTANT: Const,
    BLOCK_M: Const,
    TILES: Const,
    STAGES: Const,
    ARRANGED: Const,
    SHRUNK: Const,
    BLOCKS: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    WARPS: Const = gl.num_warps()
    BLOCK_N: Const = TILES * TILE
    source = weight_source(weight, gl.program_id(0), tiles, LAYOUT, GATED, TILES, BLOCKS)
    await_earlier_kernels(PDL and not CONSTANT)
    queue = first_loads(source, LAYOUT, STAGES, BLOCKS)
    await_earlier_kernels(PDL and CONSTANT)

    m, j, k = x_places(BLOCK_M)
    if ARRANGED:
        x += along(WARPS, 0, _x_layout(WARPS)) * (BLOCK_M * _SPAN) + _arranged(m, j)
    else:
        x += gl.minimum(m, rows - 1) * x_stride + k
    product = warp_products(x, k, source, queue, LAYOUT, SHRUNK, BLOCKS, BLOCK_M if ARRANGED else 1)
    row, column = output_place(BLOCK_M, BLOCK_N // 2 if GATED else BLOCK_N)
    wanted = (row < rows) & (column < N_out)
    added = gl.load(residual + row * residual_stride + column, wanted) if residual is not None else None
    FACTOR: Const = SHRINKAGE if SHRUNK else 1.0
    value = finish_parts(product, None, None, None, bias, added, column, N_out, ACTIVATION, GATED, FACTOR)
    gl.store(out + row * out_stride + column, value, wanted)
