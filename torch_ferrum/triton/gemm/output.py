"""Finishes a warpgroup's transposed product, and stores it in whole lines."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from torch_ferrum.triton.common.hopper import accumulator, sync_warps
from torch_ferrum.triton.common.language import Block, Const, Extent, Extents, Pointer, prefetch_lines
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.gemm.edges import first_row
from torch_ferrum.triton.gemm.epilogue import finish
from torch_ferrum.triton.gemm.tiled import Job, locate
from torch_ferrum.triton.runtime.internals import cp_async

ROWS = gl.constexpr(64)
"""Of the weight, in one warpgroup's operand."""


class Output(NamedTuple):
    out: Pointer
    x_scales: Pointer
    """None, unless x was rounded."""
    bias: Pointer
    residual: Pointer
    out_stride: Extent
    residual_stride: Extent


@gluon.jit
def swapped_place(work: Block, job: Job, BLOCK_M: Const, GATED: Const, CLUSTER: Const) -> tuple[Block, Block, Block]:
    """In a program of two warpgroups: the first row of x, the first one's block of the weight, and the split."""
    down, across, split = locate(work, job.rows, job.N_out, BLOCK_M, 2 * ROWS * CLUSTER, GATED)
    return first_row(down, job.rows, BLOCK_M), 2 * (across * CLUSTER + gl.program_id(0) % CLUSTER), split


@gluon.jit
def paired(by_row: Block, GATED: Const) -> Block:
    """When gated, puts each eight rows of the value after those of their gate."""
    if GATED:
        by_row = by_row.reshape(2, 4, 8, by_row.numel // ROWS).permute(1, 0, 2, 3).reshape(by_row.shape)
    return by_row


@gluon.jit
def prefetch_residual(output: Output, job: Extents, first: Block, block: Block, BLOCK_M: Const, GATED: Const) -> None:
    """`job` has `rows` and `N_out`."""
    if output.residual is not None:
        row, column = first + threads(BLOCK_M), block * (ROWS // 2 if GATED else ROWS)
        lines = output.residual + row.to(gl.int64) * output.residual_stride + column
        prefetch_lines(lines, (row < job.rows) & (column < job.N_out))


@gluon.jit
def fetch_scales(output: Output, job: Extents, x_scales: Pointer, first: Block) -> None:
    """Into shared memory, so that they hold no registers until `store` needs them."""
    row = first + threads(x_scales.shape[0])
    cp_async(x_scales, output.x_scales + row, row < job.rows)
    async_copy.commit_group()


@gluon.jit
def _through(buffer: Pointer, block: Block, LAYOUT: Const) -> Block:
    """Changes the layout in one pass, where `convert_layout` would take several."""
    buffer.store(block)
    return buffer.load(LAYOUT)


@gluon.jit
def store(
    output: Output,
    job: Extents,
    x_scales: Pointer,
    pieces: Extents,
    place: Extents,
    GATED: Const,
    ACTIVATION: Const,
    targets: Pointer = None,
) -> None:
    """Each piece is `[ROWS, a run of the output's rows]`, and `paired` when gated. `targets` renumbers the rows."""
    first, block, split = place
    PIECE: Const = pieces[0].shape[1]
    COLUMNS: Const = ROWS // 2 if GATED else ROWS
    DTYPE: Const = output.out.dtype.element_ty
    LINES: Const = gl.BlockedLayout([1, 8], [256 // COLUMNS, COLUMNS // 8], [4, 1], [1, 0])
    SHARED: Const = gl.NVMMASharedLayout.get_default_for([PIECE, COLUMNS], DTYPE)
    buffer = gl.allocate_shared_memory(DTYPE, [PIECE, COLUMNS], SHARED)
    row = first + gl.arange(0, PIECE, gl.SliceLayout(1, LINES))[:, None]
    column = block * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LINES))[None, :]
    rows_left = gl.where(column < job.N_out, job.rows - row, 0)
    out = output.out + (split * job.rows + row.to(gl.int64)) * output.out_stride + column
    if output.residual is not None:
        residual = output.residual + row.to(gl.int64) * output.residual_stride + column
        added = (gl.load(residual, rows_left > 0),)
    if targets is not None:
        moved = ()
        for at in gl.static_range(len(pieces)):
            moved += (gl.load(targets + row + at * PIECE, row + at * PIECE < job.rows, 0),)
    if x_scales is not None:
        async_copy.wait_group(0)
        sync_warps()
    for at in gl.static_range(len(pieces)):
        if output.residual is not None and at + 1 < len(pieces):
            added += (gl.load(residual + (at + 1) * PIECE * output.residual_stride, rows_left > (at + 1) * PIECE),)
        value, up = pieces[at], None
        if x_scales is not None:
            value *= x_scales.slice(at * PIECE, PIECE).load(gl.SliceLayout(0, value.type.layout))[None, :]
        if GATED:
            value = gl.convert_layout(value, accumulator(PIECE))  # in which a thread has a gate and its value
            value, up = value.reshape(4, 2, 8, PIECE).permute(3, 0, 2, 1).reshape(PIECE, COLUMNS, 2).split()
        else:
            value = value.permute(1, 0)
        own = block * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, value.type.layout))[None, :]
        more = _through(buffer, added[at], gl.constexpr(value.type.layout)) if output.residual is not None else None
        value = finish(value, up, output.bias, more, own, job.N_out, ACTIVATION).to(DTYPE)
        if targets is None:
            lines = out + at * PIECE * output.out_stride
        else:
            lines = output.out + moved[at].to(gl.int64) * output.out_stride + column
        gl.store(lines, _through(buffer, value, LINES), rows_left > at * PIECE)
