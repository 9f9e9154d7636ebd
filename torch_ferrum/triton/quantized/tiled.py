"""quantized_gemm in tiles, for any card and dtype. The weights are the left operand, which comes from registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.launch import Launch
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Extents, Pointer, begin, opaque, settled
from torch_ferrum.triton.gemm.epilogue import halves, store_finished, weight_rows, with_split_k
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import locate
from torch_ferrum.triton.quantized.decode import BLOCK, TILE, load_terms, load_words, weights
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, at_matmul_precision, saved_as


@saved_as("tiled")
class PackedTiled(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1

    def plan(self, weight: Packed, problem: Problem) -> Launch:
        def product(part: Problem) -> Launch:
            return at_matmul_precision(part.x.dtype, lambda precision: self._kernel(weight, part, precision))

        return with_split_k(problem, self.split_k, product)

    def _kernel(self, weight: Packed, problem: Problem, precision: str) -> Launch:
        tiles = triton.cdiv(problem.rows, self.block_m) * triton.cdiv(problem.n, self.block_n)
        return Kernel(
            _quantized_gemm,
            tiles * self.split_k,
            *(problem.out, problem.x, weight.words, problem.bias, problem.residual),
            steps=triton.cdiv(problem.k, self.block_k * self.split_k),
            x_stride=problem.x.strides[0],
            PRECISION=precision,
            TCGEN05=hardware(problem.x.device).has_tcgen05,
            BLOCK_M=self.block_m,
            BLOCK_N=self.block_n,
            BLOCK_K=self.block_k,
            num_warps=self.warps,
            num_stages=self.stages,
            **weight.arguments,
            **problem.epilogue,
        )


@triton.jit
def packed_product(
    rows: Pointer,
    has_row: Block,
    weight: Pointer,
    across: Block,
    sizes: Extents,
    first: Block,
    end: Block,
    LAYOUT: Const,
    GATED: Const,
    PRECISION: Const,
    TCGEN05: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
) -> Block:
    """A block of the weight's rows times the transposed `rows`, over the steps from `first` to `end`."""
    N_out, tiles, blocks, tile_words = sizes
    n, _ = weight_rows(across.to(tl.int64), N_out // TILE * TILE, BLOCK_N, GATED)
    n = n[:, None, None]
    tile, lane = weight + tl.minimum(n // TILE, tiles - 1) * tile_words, tl.arange(0, BLOCK_N)[:, None, None] % TILE
    t = tl.arange(0, 4)[None, None, :]
    product = tl.zeros((BLOCK_N, rows.shape[0]), tl.float32)
    for step in range(first, end):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        block = step * (BLOCK_K // BLOCK) + tl.arange(0, BLOCK_K // BLOCK)[None, :, None]
        words = load_words(tile, lane, block, t, block < blocks, LAYOUT)
        stored = load_terms(tile, lane, block, block < blocks, LAYOUT)
        values = tl.load(rows[None, :] + k, has_row[None, :] & (k < blocks * BLOCK), 0.0)
        decoded = weights(words, stored, t, LAYOUT, values.dtype)
        if TCGEN05:  # Triton would move the decoder's reshapes into shared memory, in a layout that it then refuses
            decoded = opaque(decoded)
        product = settled(tl.dot(decoded, values, product, input_precision=PRECISION))
    return product


@triton.jit
def _quantized_gemm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    steps: Count,
    tiles: Count,
    blocks: Count,
    tile_words: Extent,
    x_stride: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    PRECISION: Const,
    TCGEN05: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    down, across, split = locate(tl.program_id(0), rows, N_out, BLOCK_M, BLOCK_N, GATED)
    row = down.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    starts, sizes, first = x + row * x_stride, (N_out, tiles, blocks, tile_words), split * steps
    product = packed_product(
        starts,
        row < rows,
        weight,
        across,
        sizes,
        first,
        first + steps,
        LAYOUT,
        GATED,
        PRECISION,
        TCGEN05,
        BLOCK_N,
        BLOCK_K,
    )
    value, up, row = product.trans(), None, row[:, None]
    if GATED:
        value, up = halves(value)
    column = across.to(tl.int64) * value.shape[1] + tl.arange(0, value.shape[1])[None, :]
    store_finished(
        out, bias, residual, value, up, (split, row, column), (rows, N_out, out_stride, residual_stride), ACTIVATION
    )
