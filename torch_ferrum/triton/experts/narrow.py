"""A grouped GEMM with packed weights for groups of up to 16 rows, around the loop of quantized/narrow.py."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import Const, Extent, Pointer, await_earlier_kernels, program
from torch_ferrum.triton.experts.groups import bias_start, find_group, packed_kernel
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm.across_warps import finish_parts, output_place
from torch_ferrum.triton.quantized.decode import SHRINKAGE, TILE
from torch_ferrum.triton.quantized.narrow import first_loads, warp_products, weight_source, x_places


class ExpertNarrow(NamedTuple):
    tiles: int
    warps: int
    stages: int

    def plan(self, product: ExpertGemm, table: Spec) -> Launch:
        return packed_kernel(_grouped_gemm, product, table, self.tiles, STAGES=self.stages, num_warps=self.warps)


@gluon.jit
def _grouped_gemm(
    out: Pointer,
    x: Pointer,
    stack: Pointer,
    bias: Pointer,
    norm_weight: Pointer,
    table: Pointer,
    pairs_per_row: Const,
    x_stride: Extent,
    expert_stride: Extent,
    N_out: Extent,
    tiles: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    FIRST: Const,
    ROWS: Const,
    TILES: Const,
    STAGES: Const,
    SHRUNK: Const,
    BLOCKS: Const,
    PDL: Const,
) -> None:
    COLUMNS: Const = TILES * TILE // (2 if GATED else 1)
    expert, pairs, across = find_group(table, tiles, ROWS, TILES, FIRST, PDL)
    m, _, k = x_places(ROWS)
    row, column = output_place(ROWS, COLUMNS)
    read, written = gl.load(pairs + m, cache_modifier=".cg"), gl.load(pairs + row, cache_modifier=".cg")
    if expert >= 0:
        source = weight_source(stack + expert * expert_stride, across, tiles, LAYOUT, GATED, TILES, BLOCKS)
        queue = first_loads(source, LAYOUT, STAGES, BLOCKS)
        await_earlier_kernels(PDL and not FIRST)
        rows = x + gl.maximum(read, 0) // pairs_per_row * x_stride
        parts = warp_products(rows + k, k, source, queue, LAYOUT, SHRUNK, BLOCKS, 1)
        column += (across - program()) * COLUMNS
        FACTOR: Const = SHRINKAGE if SHRUNK else 1.0
        own_bias = bias + bias_start(expert, N_out, GATED) if bias is not None else None
        value = finish_parts(parts, None, None, None, own_bias, None, column, N_out, ACTIVATION, GATED, FACTOR)
        gl.store(out + written * N_out + column, value, (written >= 0) & (column < N_out))
    else:
        await_earlier_kernels(PDL)  # a kernel must not end before those ahead of it
