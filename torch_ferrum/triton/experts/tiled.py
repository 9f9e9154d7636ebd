"""A grouped GEMM in tiles, for any card, dtype and layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Pointer, await_earlier_kernels, begin
from torch_ferrum.triton.experts.groups import bias_start
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm.epilogue import finish, halves, weight_rows
from torch_ferrum.triton.gemm.tiled import locate
from torch_ferrum.triton.quantized.tiled import packed_product
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, at_matmul_precision, saved_as


@saved_as("tile")
class ExpertTile(NamedTuple):
    block_n: int
    block_k: int
    warps: int
    stages: int

    def plan(self, product: ExpertGemm, table: Spec) -> Launch:
        problem = product.for_one_expert
        floats = {"tiles": 0, "blocks": 0, "tile_words": product.matrix.strides[0], "LAYOUT": None}
        return at_matmul_precision(
            product.x.dtype,
            lambda precision: Kernel(
                _grouped_gemm,
                table.shape[0] * triton.cdiv(problem.n, self.block_n),
                *product.pointers(table),
                groups=table.shape[0],
                K=problem.k,
                PRECISION=precision,
                TCGEN05=hardware(product.x.device).has_tcgen05,
                BLOCK_M=table.shape[1] - 1,
                BLOCK_N=self.block_n,
                BLOCK_K=self.block_k,
                num_warps=self.warps,
                num_stages=self.stages,
                **(product.packed.arguments if product.packed else floats),
                **problem.epilogue,
                **product.arguments,
            ),
        )


@triton.jit
def _float_product(
    rows: Pointer, has_row: Block, weights: Pointer, has_weight: Block, K: Extent, PRECISION: Const, BLOCK_K: Const
) -> Block:
    k, length = tl.arange(0, BLOCK_K), tl.cast(K, tl.int32)
    rows, weights = rows[None, :] + k[:, None], weights[:, None] + k[None, :]
    product = tl.zeros((weights.shape[0], rows.shape[1]), tl.float32)
    for start in range(0, length, BLOCK_K):
        inside = k < length - start
        left = tl.load(weights + start, has_weight[:, None] & inside[None, :], 0.0)
        right = tl.load(rows + start, has_row[None, :] & inside[:, None], 0.0)
        product = tl.dot(left, right, product, input_precision=PRECISION)
    return product


@triton.jit
def _grouped_gemm(
    out: Pointer,
    x: Pointer,
    stack: Pointer,
    bias: Pointer,
    norm_weight: Pointer,
    table: Pointer,
    groups: Count,
    pairs_per_row: Count,
    x_stride: Extent,
    expert_stride: Extent,
    N_out: Extent,
    K: Extent,
    tiles: Count,
    blocks: Count,
    tile_words: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    FIRST: Const,
    PRECISION: Const,
    TCGEN05: Const,
    BLOCK_M: Const,
    BLOCK_N: Const,
    BLOCK_K: Const,
    PDL: Const,
) -> None:
    """A float matrix has no LAYOUT, and `tile_words` is its row stride."""
    await_earlier_kernels(PDL and FIRST)  # see groups.py
    begin(PDL)
    COLUMNS: Const = BLOCK_N // 2 if GATED else BLOCK_N
    index, across, _ = locate(tl.program_id(0), groups, N_out, 1, BLOCK_N, GATED)
    group, across = table + index * (1 + BLOCK_M), across.to(tl.int64)
    expert, pair = tl.load(group), tl.load(group + 1 + tl.arange(0, BLOCK_M))
    if expert >= 0:
        rows, matrix = x + pair // pairs_per_row * x_stride, stack + expert * expert_stride
        if LAYOUT is None:
            n, has_weight = weight_rows(across, N_out, BLOCK_N, GATED)
            product = _float_product(rows, pair >= 0, matrix + n * tile_words, has_weight, K, PRECISION, BLOCK_K)
        else:
            sizes, steps = (N_out, tiles, blocks, tile_words), tl.cdiv(tl.cast(K, tl.int32), BLOCK_K)
            product = packed_product(
                rows, pair >= 0, matrix, across, sizes, 0, steps, LAYOUT, GATED, PRECISION, TCGEN05, BLOCK_N, BLOCK_K
            )
        value, up, column = product.trans(), None, across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        if GATED:
            value, up = halves(value)
        own_bias = bias + bias_start(expert, N_out, GATED) if bias is not None else None
        value = finish(value, up, own_bias, None, column, N_out, ACTIVATION)
        tl.store(out + pair[:, None] * N_out + column, value, (pair[:, None] >= 0) & (column < N_out))
