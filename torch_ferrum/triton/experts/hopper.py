"""A grouped GEMM with packed weights on Hopper, around the stages of quantized/hopper.py.

TMA cannot gather rows, so asynchronous copies bring x too. A group that is far from full takes a shorter `wgmma`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Extents, Pointer, await_earlier_kernels
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.experts.groups import bias_start, find_group, packed_kernel
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm.epilogue import finish, halves, weight_row
from torch_ferrum.triton.quantized import staging
from torch_ferrum.triton.quantized.decode import BLOCK, SHRINKAGE, TILE, tile_of
from torch_ferrum.triton.quantized.hopper import add_stage, by_rows, empty_product
from torch_ferrum.triton.runtime.internals import cp_async, sync_warps

_MAX_REGISTERS = 128
"""Of a thread, so that two programs of eight warps share an SM."""


class ExpertHopper(NamedTuple):
    block_k: int
    warps: int
    stages: int
    heights: int
    """How many heights of `wgmma` a group chooses from, each half the one before."""

    def plan(self, product: ExpertGemm, table: Spec) -> Launch:
        values = {"HEIGHTS": self.heights, "BLOCK_K": self.block_k, "STAGES": self.stages, "num_warps": self.warps}
        return packed_kernel(_grouped_gemm, product, table, self.warps, max_registers=_MAX_REGISTERS, **values)


@gluon.constexpr_function
def _gather_layout(warps: int, rows: int, columns: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes at a time, from as few rows as it can."""
    across = min(max(32 * warps // rows, 8), columns // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _gather(stage: Pointer, rows: Extents, first: Block, K: Block) -> None:
    """Starts to copy columns from `first` on. They join the next group of copies."""
    starts, has_row = rows
    k = gl.arange(0, stage.shape[1], gl.SliceLayout(0, starts.type.layout))[None, :]
    cp_async(stage, starts + first + k, has_row & (k < K - first))


@gluon.jit
def _multiply(
    rows: Extents, source: Extents, LAYOUT: Const, SHRUNK: Const, BLOCK_K: Const, STAGES: Const, AWAITS: Const
) -> Block:
    """`rows` is where the group's rows of x start and which exist, and `source` is as in `staging.fetch`."""
    BLOCK_M: Const = rows[0].shape[0]
    BLOCKS: Const = BLOCK_K // BLOCK
    DTYPE: Const = rows[0].dtype.element_ty
    K = source[1] * BLOCK
    buffers = staging.allocate(source[0], STAGES, BLOCKS, LAYOUT)
    x_stages = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_M, BLOCK_K], gl.NVMMASharedLayout(128, 16))
    await_earlier_kernels(AWAITS)
    for stage in range(STAGES - 1):
        _gather(x_stages.index(stage), rows, stage * BLOCK_K, K)
        staging.fetch(buffers, stage, source, stage * BLOCKS, LAYOUT)

    product = empty_product(BLOCK_M)
    free, turn, steps = STAGES - 1, 0, gl.cdiv(K, BLOCK_K)
    gl.assume(steps > 0)  # a path around the loop would make ptxas wait for each product
    for step in range(steps):
        async_copy.wait_group(STAGES - 2)
        sync_warps()  # all have read the stage that is filled next
        hopper.fence_async_shared()
        _gather(x_stages.index(free), rows, (step + STAGES - 1) * BLOCK_K, K)
        staging.fetch(buffers, free, source, (step + STAGES - 1) * BLOCKS, LAYOUT)
        sync_warps()
        product = add_stage(product, buffers, turn, x_stages.index(turn), LAYOUT, SHRUNK)
        # Waiting here frees the stage a step sooner, so two programs fit on an SM. Each fills the other's gaps.
        product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0, deps=(product,)))
        free, turn = turn, gl.where(turn == STAGES - 1, 0, turn + 1)
    product = hopper.warpgroup_mma_wait(0, deps=(product,)) * (SHRINKAGE if SHRUNK else 1.0)
    async_copy.wait_group(0)
    sync_warps()
    return product


@gluon.jit
def _biased(product: Block, bias: Pointer, across: Block, N_out: Extent, GATED: Const) -> Block:
    """In the accumulator, whose rows `by_rows` has yet to put in order."""
    BLOCK_N: Const = product.shape[0]
    n = gl.arange(0, BLOCK_N, gl.SliceLayout(1, product.type.layout))
    row, exists = weight_row(across, n // TILE * TILE + n % 8 * 2 + n // 8 % 2, N_out, BLOCK_N, GATED)
    return product + gl.load(bias + row, exists, 0.0).to(gl.float32)[:, None]


@gluon.jit
def _store(
    out: Pointer, product: Block, pairs: Pointer, across: Block, N_out: Extent, ACTIVATION: Const, GATED: Const
) -> None:
    OUTPUT: Const = gl.BlockedLayout([1, 4 if GATED else 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    pair = pairs.load(gl.SliceLayout(1, OUTPUT))[:, None]
    if GATED:
        gate, up = halves(by_rows(product, OUTPUT))
        value = gl.convert_layout(finish(gate, up, None, None, None, N_out, ACTIVATION), OUTPUT)
    else:
        value = by_rows(product.to(out.dtype.element_ty), OUTPUT)
    column = across * value.shape[1] + gl.arange(0, value.shape[1], gl.SliceLayout(0, OUTPUT))[None, :]
    gl.store(out + pair * N_out + column, value, (pair >= 0) & (column < N_out))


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
    blocks: Count,
    tile_words: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    GATED: Const,
    FIRST: Const,
    ROWS: Const,
    HEIGHTS: Const,
    BLOCK_K: Const,
    STAGES: Const,
    SHRUNK: Const,
    PDL: Const,
) -> None:
    WARPS: Const = gl.num_warps()
    expert, pairs, across = find_group(table, tiles, ROWS, WARPS, FIRST, PDL)
    listed = gl.load(pairs + threads(ROWS), volatile=True)
    pairs = gl.allocate_shared_memory(gl.int32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]), listed)
    count = gl.sum((listed >= 0).to(gl.int32)) if HEIGHTS > 1 else ROWS
    tile = stack + expert * expert_stride + tile_of(across, staging.warps(), tiles, WARPS, GATED) * tile_words
    for at in gl.static_range(HEIGHTS):
        if (expert >= 0) & (count <= ROWS >> at) & ((count > ROWS >> at + 1) | (at == HEIGHTS - 1)):
            own = pairs.slice(0, ROWS >> at)
            pair = own.load(gl.SliceLayout(1, _gather_layout(WARPS, ROWS >> at, BLOCK_K)))[:, None]
            rows = (x + pair // pairs_per_row * x_stride, pair >= 0)
            product = _multiply(rows, (tile, blocks), LAYOUT, SHRUNK, BLOCK_K, STAGES, PDL and not FIRST)
            if bias is not None:
                product = _biased(product, bias + bias_start(expert, N_out, GATED), across, N_out, GATED)
            _store(out, product, own, across, N_out, ACTIVATION, GATED)
    await_earlier_kernels(PDL)  # a kernel must not end before those ahead of it
