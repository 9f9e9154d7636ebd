"""The product of packed weights and a rounded x, in Gluon.

Programs are persistent. One warp copies, and each warpgroup multiplies 64 rows of the weight by all the rows of a
block of x. FP8 tensor cores keep only 14 bits of a sum, so each step's product starts from zero, and is then added to a
float32 total. That is also where the weight's scale comes in, so it may change with each step.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from torch_ferrum.launch import Launch, bucket
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.common.hopper import advance, await_turn, give_turn
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.gemm.epilogue import with_split_k
from torch_ferrum.triton.gemm.output import ROWS, Output, fetch_scales, prefetch_residual, store
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Job
from torch_ferrum.triton.quantized.eight_bit.activations import Rounded, round_rows
from torch_ferrum.triton.quantized.eight_bit.operands import LINE_BYTES, descriptors, read_levels, read_scales
from torch_ferrum.triton.quantized.eight_bit.pipeline import Sources, Stages, allocate, fill, place_of
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime import multicast
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor

PIECE_ROWS = 64
"""The most rows of x in one `wgmma`. The next runs while one's product is added."""
COPIER_REGISTERS = gl.constexpr(24)
_OTHER_REGISTERS, _MAX_REGISTERS, _BARRIER_BYTES = 48, 240, 1536


class EightBit(NamedTuple):
    block_m: int
    block_k: int
    """At most the layout's group."""
    warpgroups: int
    stages: int
    split_k: int = 1
    cluster: int = 1

    def stage_bytes(self, layout: Layout) -> int:
        weights = ROWS.value * (self.block_k * layout.bits + layout.scale_bits) // 8
        return self.block_m * self.block_k + self.warpgroups * weights

    @property
    def epilogue_bytes(self) -> int:
        """The shared memory beside the stages. Splits leave in float32."""
        stored = min(self.block_m, PIECE_ROWS) * ROWS.value * (4 if self.split_k > 1 else 2)
        return self.warpgroups * (stored + 4 * next_power_of_2(self.block_m)) + _BARRIER_BYTES

    def plan(self, weight: Packed, problem: Problem, activations: str) -> Launch:
        rounded = Rounded.of(problem.x, activations, self.block_m)
        round_x = round_rows(rounded, problem.x, problem.norm_weight, problem.eps)
        product = with_split_k(problem, self.split_k, lambda part: self._product(weight, rounded, part))

        def run(out: Tensor, x: Tensor, records: Tensor, bias: Tensor, residual: Tensor, norm_weight: Tensor) -> None:
            workspaces = rounded.codes.empty(), rounded.scales.empty()
            round_x(*workspaces, x, norm_weight, None)
            product(out, workspaces, records, bias, residual)

        return run

    def _registers(self) -> int:
        """Of a thread that multiplies. With any to spare, the kernel joins the one before it on an SM."""
        totals, products = self.block_m // 2, min(self.block_m, 2 * PIECE_ROWS) // 2
        return min(totals + products + self.block_k // 8 + _OTHER_REGISTERS, _MAX_REGISTERS)

    def _product(self, weight: Packed, rounded: Rounded, problem: Problem) -> Launch:
        across = cdiv(problem.n, ROWS.value * self.warpgroups * self.cluster)
        works, share = (
            cdiv(problem.rows, self.block_m) * across * self.split_k,
            min(self.block_m, PIECE_ROWS) // self.cluster,
        )
        all_registers = self.warpgroups * self._registers() + COPIER_REGISTERS.value
        kernel = Kernel(
            _eight_bit_gemm,
            cdiv(works, cdiv(works, hardware(problem.out.device).sm_count // self.cluster)) * self.cluster,
            *(problem.out, TmaDescriptor(rounded.codes, [share, LINE_BYTES.value]), rounded.scales),
            *(*descriptors(weight, self.block_k, problem.gated), problem.bias, problem.residual),
            works=works,
            steps=cdiv(problem.k, self.block_k * self.split_k),
            LAYOUT=weight.arguments["LAYOUT"],
            CONSTANT=problem.constant_weight,
            ONCE=self.block_m >= bucket(problem.rows),
            CLUSTER=self.cluster,
            BLOCK_K=self.block_k,
            WARPGROUPS=self.warpgroups,
            STAGES=self.stages,
            PIECES=cdiv(self.block_m, PIECE_ROWS),
            REGISTERS=self._registers(),
            max_registers=8 * cdiv(all_registers, 8 * (self.warpgroups + 1)),
            **problem.epilogue,
        )

        def run(out: Tensor, x: tuple[Tensor, Tensor], records: Tensor, bias: Tensor, residual: Tensor) -> None:
            kernel(out, *x, records.view(torch.int32), records.view(weight.layout.scale_dtype), bias, residual)

        return run


@gluon.jit
def _add(totals: Extents, AT: Const, product: Block, scale: Block) -> tuple[Block, ...]:
    """LLVM would move plain sums to the step's end, and so keep all its products in registers."""
    terms = [product.to(gl.float32), scale, totals[AT]]
    total = gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, False, 1)
    return totals[:AT] + (total,) + totals[AT + 1 :]


@gluon.jit
def _start(levels: Block, x: Pointer, spent: Block, never: Block) -> Block:
    """Into a `spent` product's registers. If ptxas knew that it is never added, it would take others, and spill."""
    return hopper.warpgroup_mma(levels, x.permute((1, 0)), spent, use_acc=never, is_async=True)


@gluon.constexpr_function
def _takes_turns(warpgroups: int, pieces: int) -> bool:
    """In turns, one warpgroup reads its next weights while the other has the tensor cores. Short steps lose by that."""
    return warpgroups == 2 and pieces > 2


@gluon.jit
def open_turns(stages: Stages, OWN: Const) -> Pointer:
    """Each warpgroup calls this once. Returns its room for the scales of x."""
    PIECES: Const = stages.x.shape[0] // stages.full.shape[0]
    give_turn(0, _takes_turns(stages.codes.shape[0] // stages.full.shape[0], PIECES) and OWN == 1)
    ROOM: Const = next_power_of_2(PIECES * stages.x.shape[1])
    return gl.allocate_shared_memory(gl.float32, [ROOM], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def sum_steps(
    stages: Stages,
    stage: Block,
    phase: Block,
    steps: Block,
    never: Block,
    OWN: Const,
    PIECES: Const,
    LAYOUT: Const,
    CLUSTER: Const,
) -> tuple:
    """The totals for the first PIECES of each stage's pieces of x, and the next stage and phase."""
    WARPGROUPS: Const = stages.codes.shape[0] // stages.full.shape[0]
    PIECE: Const = stages.x.shape[1]
    STRIDE: Const = stages.x.shape[0] // stages.full.shape[0]
    PRODUCT: Const = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECE, 32])
    IN_TURNS: Const = _takes_turns(WARPGROUPS, PIECES)
    product = gl.zeros((ROWS, PIECE), gl.int32 if stages.x.dtype.is_int() else gl.float32, PRODUCT)
    totals, spare = (product.to(gl.float32),) * PIECES, product
    for _ in range(steps):
        mbarrier.wait(stages.full.index(stage), phase)
        buffer = stage * WARPGROUPS + OWN
        levels = read_levels(stages.codes.index(buffer), LAYOUT, stages.x.dtype, PRODUCT)
        scale = read_scales(stages.scales.index(buffer), LAYOUT, stages.x.dtype, PRODUCT)
        await_turn(OWN, IN_TURNS)
        if PIECES % 2:  # so that each product keeps its registers from step to step
            product, spare = spare, product
        running = _start(levels, stages.x.index(stage * STRIDE), spare, never)
        for at in gl.static_range(1, PIECES):
            following = _start(levels, stages.x.index(stage * STRIDE + at), product, never)
            give_turn(1 - OWN, IN_TURNS and at == PIECES - 1)
            product, running = hopper.warpgroup_mma_wait(1, deps=(running,)), following
            totals, spare = _add(totals, at - 1, product, scale), product
        product = hopper.warpgroup_mma_wait(0, deps=(running,))
        multicast.release(stages.releases, stage, True, CLUSTER)
        totals = _add(totals, PIECES - 1, product, scale)
        stage, phase = advance(stage, phase, stages.full.shape[0])
    return totals, stage, phase


@gluon.jit
def _multiply(
    output: Output, stages: Stages, job: Job, OWN: Const, LAYOUT: Const, ACTIVATION: Const, CLUSTER: Const, PDL: Const
) -> None:
    PIECES: Const = stages.x.shape[0] // stages.full.shape[0]
    GATED: Const = stages.codes.shape[1] == 2
    multicast.meet_cluster(CLUSTER)
    x_scales = open_turns(stages, OWN)
    await_earlier_kernels(PDL)
    stage, phase, never = 0, 0, job.rows < 0
    gl.assume(job.steps > 0)
    for work in range(gl.program_id(0) // CLUSTER, job.works, gl.num_programs(0) // CLUSTER):
        row, block, split = place_of(work, job, stages, CLUSTER)
        fetch_scales(output, job, x_scales, row)
        prefetch_residual(output, job, row, block + OWN, x_scales.shape[0], GATED)
        totals, stage, phase = sum_steps(stages, stage, phase, job.steps, never, OWN, PIECES, LAYOUT, CLUSTER)
        store(output, job, x_scales, totals, (row, block + OWN, split), GATED, ACTIVATION)


@gluon.jit
def _share_out(
    output: Output,
    sources: Sources,
    stages: Stages,
    job: Job,
    LAYOUT: Const,
    ACTIVATION: Const,
    CONSTANT: Const,
    ONCE: Const,
    CLUSTER: Const,
    REGISTERS: Const,
    PDL: Const,
) -> None:
    """Gives each warpgroup its role."""
    if stages.codes.shape[0] == stages.full.shape[0]:
        gl.warp_specialize(
            [
                (_multiply, (output, stages, job, 0, LAYOUT, ACTIVATION, CLUSTER, PDL)),
                (fill, (sources, stages, job, LAYOUT, CONSTANT, ONCE, PDL)),
            ],
            [1],
            [COPIER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (output, stages, job, 0, LAYOUT, ACTIVATION, CLUSTER, PDL)),
                (_multiply, (output, stages, job, 1, LAYOUT, ACTIVATION, CLUSTER, PDL)),
                (fill, (sources, stages, job, LAYOUT, CONSTANT, ONCE, PDL)),
                (multicast.meet_cluster, (CLUSTER,)),
                (multicast.meet_cluster, (CLUSTER,)),
            ],
            [4, 1, 1, 2],
            [REGISTERS, COPIER_REGISTERS, COPIER_REGISTERS, COPIER_REGISTERS],
        )


@gluon.jit
def _eight_bit_gemm(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    codes: Pointer,
    scales: Pointer,
    bias: Pointer,
    residual: Pointer,
    rows: Count,
    N_out: Extent,
    works: Count,
    steps: Count,
    out_stride: Extent,
    residual_stride: Extent,
    LAYOUT: Const,
    ACTIVATION: Const,
    CONSTANT: Const,
    ONCE: Const,
    CLUSTER: Const,
    BLOCK_K: Const,
    WARPGROUPS: Const,
    STAGES: Const,
    PIECES: Const,
    REGISTERS: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    sources = Sources(x, codes, scales)
    _share_out(
        Output(out, x_scales, bias, residual, out_stride, residual_stride),
        sources,
        allocate(sources, STAGES, PIECES, BLOCK_K, WARPGROUPS, CLUSTER),
        Job(rows, N_out, works, steps),
        LAYOUT,
        ACTIVATION,
        CONSTANT,
        ONCE,
        CLUSTER,
        REGISTERS,
        PDL,
    )
