"""Finishes a warpgroup's transposed product, and stores it in whole lines."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from torch_ferrum.triton.common.hopper import sync_warps
from torch_ferrum.triton.common.language import Block, Const, Extent, Extents, Pointer, prefetch_lines
from torch_ferrum.triton.common.warps import threads
from torch_ferrum.triton.gemm.epilogue import finish
from torch_ferrum.triton.quantized.eight_bit.operands import ROWS
from torch_ferrum.triton.quantized.eight_bit.pipeline import Job
from torch_ferrum.triton.runtime.internals import cp_async


class Output(NamedTuple):
    out: Pointer
    x_scales: Pointer
    bias: Pointer
    residual: Pointer
    out_stride: Extent
    residual_stride: Extent


@gluon.jit
def prepare(output: Output, job: Job, x_scales: Pointer, first: Block, block: Block, GATED: Const) -> None:
    """Asks for what `store` will need, without holding registers meanwhile. `x_scales` is in shared memory."""
    row, column = first + threads(x_scales.shape[0]), block * (ROWS // 2 if GATED else ROWS)
    cp_async(x_scales, output.x_scales + row, row < job.rows)
    async_copy.commit_group()
    if output.residual is not None:
        lines = output.residual + row.to(gl.int64) * output.residual_stride + column
        prefetch_lines(lines, (row < job.rows) & (column < job.N_out))


@gluon.jit
def _through(buffer: Pointer, block: Block, LAYOUT: Const) -> Block:
    """Changes the layout in one pass, where `convert_layout` would take several."""
    buffer.store(block)
    return buffer.load(LAYOUT)


@gluon.jit
def store(
    output: Output, job: Job, x_scales: Pointer, pieces: Extents, place: Extents, GATED: Const, ACTIVATION: Const
) -> None:
    """Each piece is `[ROWS, a run of the output's rows]`."""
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
    async_copy.wait_group(0)
    sync_warps()
    for at in gl.static_range(len(pieces)):
        if output.residual is not None and at + 1 < len(pieces):
            added += (gl.load(residual + (at + 1) * PIECE * output.residual_stride, rows_left > (at + 1) * PIECE),)
        scale = x_scales.slice(at * PIECE, PIECE).load(gl.SliceLayout(0, pieces[at].type.layout))
        value, up = pieces[at] * scale[None, :], None
        if GATED:
            value, up = value.reshape(4, 2, 8, PIECE).permute(3, 0, 2, 1).reshape(PIECE, COLUMNS, 2).split()
        else:
            value = value.permute(1, 0)
        own = block * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, value.type.layout))[None, :]
        more = _through(buffer, added[at], gl.constexpr(value.type.layout)) if output.residual is not None else None
        value = finish(value, up, output.bias, more, own, job.N_out, ACTIVATION).to(DTYPE)
        gl.store(out + at * PIECE * output.out_stride, _through(buffer, value, LINES), rows_left > at * PIECE)
