"""A grouped GEMM on Hopper's 8-bit tensor cores, around the loops of quantized/eight_bit, in Gluon.

Rows are rounded, and in the order of sorted_rows.py. A group copies and multiplies only the pieces that hold its rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.hopper import advance, tma_load
from torch_ferrum.triton.common.language import Block, Const, Count, Extent, Pointer, begin
from torch_ferrum.triton.experts.counting import most_groups
from torch_ferrum.triton.experts.groups import bias_start
from torch_ferrum.triton.experts.pipeline import Job, group_at, group_count
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm.output import ROWS, Output, fetch_scales, store
from torch_ferrum.triton.quantized.eight_bit.activations import Rounded, round_rows
from torch_ferrum.triton.quantized.eight_bit.operands import LINE_BYTES, descriptors
from torch_ferrum.triton.quantized.eight_bit.pipeline import Sources, Stages, allocate, copy_weights, expect
from torch_ferrum.triton.quantized.eight_bit.product import COPIER_REGISTERS, open_turns, sum_steps
from torch_ferrum.triton.runtime import multicast
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor

WARPGROUPS = gl.constexpr(2)
BLOCK_K = LINE_BYTES
_SM_REGISTERS, _REGISTERS = 65536, gl.constexpr(240)


class ExpertEightBit(NamedTuple):
    activations: str
    piece: int
    """The rows of one `wgmma`."""
    stages: int

    def plan(self, product: ExpertGemm, routes: Spec, rows: int) -> Launch:
        """Unless it is the down projection, the rounding also brings x into the order of the experts."""
        weight, x, pairs = product.packed, product.x, product.ids.numel
        assert weight
        rounded = Rounded.of(Spec.dense((pairs, x.shape[1]), x.dtype, x.device), self.activations, self.piece)
        round_x = round_rows(rounded, x, product.norm_weight, product.eps, None if product.is_down else routes)
        groups, blocks = most_groups(product, rows), cdiv(product.for_one_expert.n, ROWS.value * WARPGROUPS.value)
        kernel = Kernel(
            _grouped_gemm,
            min(groups * blocks, hardware(x.device).sm_count),
            *(product.out, TmaDescriptor(rounded.codes, [self.piece, BLOCK_K.value]), rounded.scales),
            *(*descriptors(weight, BLOCK_K.value, product.gate is not None, product.experts), product.bias, routes),
            pairs=pairs,
            groups=groups,
            STEPS=x.shape[1] // BLOCK_K.value,
            BLOCKS=blocks,
            STAGES=self.stages,
            PIECES=rows // self.piece,
            LAYOUT=weight.arguments["LAYOUT"],
            IS_DOWN=product.is_down,
            max_registers=_SM_REGISTERS // (128 * (WARPGROUPS.value + 1)) // 8 * 8,
            **product.for_one_expert.epilogue,
        )

        def run(out: Tensor, x: Tensor, stack: Tensor, bias: Tensor, norm_weight: Tensor, routes: Tensor) -> None:
            workspaces = rounded.codes.empty(), rounded.scales.empty()
            round_x(*workspaces, x, norm_weight, None if product.is_down else routes)
            kernel(out, *workspaces, stack.view(torch.int32), stack.view(weight.layout.scale_dtype), bias, routes)

        return run


class _Bounds(NamedTuple):
    """Where a group's part of the output ends."""

    rows: Block
    N_out: Extent


@gluon.jit
def _multiply(
    output: Output,
    stages: Stages,
    job: Job,
    OWN: Const,
    STEPS: Const,
    BLOCKS: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    IS_DOWN: Const,
) -> None:
    PIECE: Const = stages.x.shape[1]
    PIECES: Const = stages.x.shape[0] // stages.full.shape[0]
    GATED: Const = stages.codes.shape[1] == 2
    x_scales = open_turns(stages, OWN)
    N_out, places = output.out_stride, job.routes + job.pairs if IS_DOWN else None
    stage, phase, following = 0, 0, group_at(job, gl.program_id(0) // BLOCKS)
    for work in range(gl.program_id(0), group_count(job) * BLOCKS, gl.num_programs(0)):
        expert, row, count = following
        following = group_at(job, (work + gl.num_programs(0)) // BLOCKS)
        bias = output.bias + bias_start(expert, N_out, GATED) if output.bias is not None else None
        own, bounds = Output(output.out, output.x_scales, bias, None, N_out, N_out), _Bounds(row + count, N_out)
        fetch_scales(own, bounds, x_scales, row)
        for pieces in gl.static_range(1, PIECES + 1):
            if gl.cdiv(count, PIECE) == pieces:
                totals, stage, phase = sum_steps(stages, stage, phase, STEPS, job.pairs < 0, OWN, pieces, LAYOUT, 1)
                place = (row, work % BLOCKS * WARPGROUPS + OWN, 0)
                store(own, bounds, x_scales, totals, place, GATED, ACTIVATION, places)


@gluon.jit
def _fill(sources: Sources, stages: Stages, job: Job, STEPS: Const, BLOCKS: Const, LAYOUT: Const) -> None:
    PIECE: Const = stages.x.shape[1]
    PIECES: Const = stages.x.shape[0] // stages.full.shape[0]
    stage, phase, following = 0, 1, group_at(job, gl.program_id(0) // BLOCKS)
    for work in range(gl.program_id(0), group_count(job) * BLOCKS, gl.num_programs(0)):
        expert, row, count = following
        following = group_at(job, (work + gl.num_programs(0)) // BLOCKS)
        for step in range(STEPS):
            multicast.await_release(stages.releases, stage, phase)
            for pieces in gl.static_range(1, PIECES + 1):
                expect(sources, stages, stage, pieces, gl.cdiv(count, PIECE) == pieces)
            copy_weights(sources, stages, stage, expert, work % BLOCKS * WARPGROUPS, step, LAYOUT, True)
            for at in gl.static_range(PIECES):
                corner, buffer = [row + at * PIECE, step * BLOCK_K], stages.x.index(stage * PIECES + at)
                tma_load(sources.x, corner, stages.full.index(stage), buffer, pred=at * PIECE < count)
            stage, phase = advance(stage, phase, stages.full.shape[0])


@gluon.jit
def _grouped_gemm(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    codes: Pointer,
    scales: Pointer,
    bias: Pointer,
    routes: Pointer,
    pairs: Count,
    groups: Count,
    N_out: Extent,
    STEPS: Const,
    BLOCKS: Const,
    STAGES: Const,
    PIECES: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    IS_DOWN: Const,
    PDL: Const,
) -> None:
    sources, job = Sources(x, codes, scales), Job(routes, pairs, groups)
    stages = allocate(sources, STAGES, PIECES, BLOCK_K, WARPGROUPS, 1)
    begin(PDL)  # the sort may still run
    _share_out(
        Output(out, x_scales, bias, None, N_out, N_out),
        sources,
        stages,
        job,
        STEPS,
        BLOCKS,
        LAYOUT,
        ACTIVATION,
        IS_DOWN,
    )


@gluon.jit
def _share_out(
    output: Output,
    sources: Sources,
    stages: Stages,
    job: Job,
    STEPS: Const,
    BLOCKS: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    IS_DOWN: Const,
) -> None:
    gl.warp_specialize(
        [
            (_multiply, (output, stages, job, 0, STEPS, BLOCKS, LAYOUT, ACTIVATION, IS_DOWN)),
            (_multiply, (output, stages, job, 1, STEPS, BLOCKS, LAYOUT, ACTIVATION, IS_DOWN)),
            (_fill, (sources, stages, job, STEPS, BLOCKS, LAYOUT)),
        ],
        [4, 1],
        [_REGISTERS, COPIER_REGISTERS],
    )
