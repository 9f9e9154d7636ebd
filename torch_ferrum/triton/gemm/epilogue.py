"""What follows the product: bias, activation, gate (SwiGLU, GeGLU) and residual. Also the split-K reduction."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.activation import activate, gated
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Extents, Pointer, begin, load_float, tile
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.runtime.launcher import Kernel, tiling


@triton.jit
def halves(block: Block) -> tuple[Block, Block]:
    """The left and the right half of a matrix."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def pieces_of(block: Block, WIDTH: Const) -> tuple[Block, ...]:
    """Cuts a matrix into runs of columns, within each thread's registers."""
    if block.shape[1] == WIDTH:
        return (block,)
    else:
        left, right = halves(block)
        return pieces_of(left, WIDTH) + pieces_of(right, WIDTH)


@triton.jit
def weight_row(block: Block, index: Block, N_out: Extent, BLOCK_N: Const, GATED: Const) -> tuple[Block, Block]:
    """The `index`-th weight row of a block of columns, and whether it exists. A gate's rows are the first half."""
    columns: Const = BLOCK_N // 2 if GATED else BLOCK_N
    column = block * columns + index % columns
    return column + index // columns * N_out, column < N_out


@triton.jit
def weight_rows(block: Block, N_out: Extent, BLOCK_N: Const, GATED: Const) -> tuple[Block, Block]:
    return weight_row(block, tl.arange(0, BLOCK_N), N_out, BLOCK_N, GATED)


@triton.jit
def finish(
    value: Block, up: Block, bias: Pointer, added: Block, column: Block, N_out: Extent, ACTIVATION: Const
) -> Block:
    if bias is not None:
        value += load_float(bias + column, column < N_out)
    if up is None:
        value = activate(value, ACTIVATION)
    else:
        if bias is not None:
            up += load_float(bias + N_out + column, column < N_out)
        value = gated(value, up, ACTIVATION)
    if added is not None:
        value += added.to(tl.float32)
    return value


@triton.jit
def store_finished(
    out: Pointer,
    bias: Pointer,
    residual: Pointer,
    value: Block,
    up: Block,
    place: Extents,
    sizes: Extents,
    ACTIVATION: Const,
) -> None:
    split, row, column = place
    rows, N_out, out_stride, residual_stride = sizes
    inside = (row < rows) & (column < N_out)
    added = tl.load(residual + row * residual_stride + column, inside) if residual is not None else None
    value = finish(value, up, bias, added, column, N_out, ACTIVATION)
    tl.store(out + (split * rows + row) * out_stride + column, value, inside)


@triton.jit
def _sum_splits(
    out: Pointer,
    partial: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    out_stride: Extent,
    residual_stride: Extent,
    ACTIVATION: Const,
    GATED: Const,
    SPLITS: Const,
    ROWS: Const,
    COLUMNS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    row, column, inside = tile(rows, N_out, ROWS, COLUMNS)
    added = tl.load(residual + row * residual_stride + column, inside) if residual is not None else None
    value, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in tl.static_range(SPLITS):
        source = partial + (split * rows + row) * N_out * (2 if GATED else 1) + column
        value += tl.load(source, inside)
        if GATED:
            up += tl.load(source + N_out, inside)
    value = finish(value, up if GATED else None, bias, added, column, N_out, ACTIVATION)
    tl.store(out + row * out_stride + column, value, inside)


def with_split_k(problem: Problem, splits: int, plan: Callable[[Problem], Launch]) -> Launch:
    """Runs `plan`'s kernel, which writes each split's bare product `rows` further down, then sums in a fixed order."""
    if splits == 1:
        return plan(problem)
    partial = Spec.dense((splits, problem.rows, problem.n), torch.float32, problem.out.device)
    return finish_later(problem, partial, plan)


def finish_later(problem: Problem, partial: Spec, plan: Callable[[Problem], Launch]) -> Launch:
    """Has `plan`'s kernel write bare products to `partial [splits, rows, N]`, and a second kernel finish them."""
    first = Spec.dense(partial.shape[1:], partial.dtype, partial.device)
    product = plan(problem._replace(out=first, bias=None, residual=None, activation="none", gated=False))
    programs, cut = tiling(problem.rows, problem.n_out, elements=512)
    pointers = (problem.out, partial, problem.bias, problem.residual)
    total = Kernel(_sum_splits, programs, *pointers, SPLITS=partial.shape[0], **(problem.epilogue | cut))

    def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
        product(workspace := partial.empty(), x, weight, None, None)
        total(out, workspace, bias, residual)

    return run
