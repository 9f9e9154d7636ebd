"""gemm for many rows of 16-bit floats on Hopper, in Gluon: one warp copies with TMA, and two warpgroups multiply.

Programs are persistent. A tile is 128 rows by any multiple of 32 columns, so that some width fills the last wave of
any product. In a cluster, two tiles lie side by side and share their copies of x.

Tiles at the right edge move back over their neighbours, as `edges.py` has those at the bottom do.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from torch_ferrum.launch import Launch, Spec, bucket
from torch_ferrum.triton.common import pieces
from torch_ferrum.triton.common.hopper import (
    accumulator,
    advance,
    await_turn,
    barriers,
    give_turn,
    previous,
    tma_load,
    tma_store,
)
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extent,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
    start_loads,
)
from torch_ferrum.triton.common.warps import as_pairs
from torch_ferrum.triton.gemm.edges import first_row, row_in_block
from torch_ferrum.triton.gemm.epilogue import finish, pieces_of
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.gemm.tiled import Job, locate
from torch_ferrum.triton.runtime import multicast
from torch_ferrum.triton.runtime.device import hardware
from torch_ferrum.triton.runtime.eviction import MAX_READ_ONCE_ROWS, begin_read_once, end_read_once
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor
from torch_ferrum.triton.runtime.narrowing import use_columns

BLOCK_M, BLOCK_K = gl.constexpr(128), gl.constexpr(64)
_ROWS = gl.constexpr(64)
"""Of one warpgroup."""
_MOST_STAGES, _MOST_BUFFERS = 8, 4
_BARRIER_BYTES = 2048
_LEAD, _MIN_STAGGERED_WIDTH = gl.constexpr(3), gl.constexpr(128)
"""The first warpgroup ends a tile this many steps before the second, so each multiplies while the other stores."""
_CONSUMER_REGISTERS, _COPIER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


class Cooperative(NamedTuple):
    block_n: int
    cluster: int = 1
    serial_splits: int = 1
    """For the bits of split-K: a program sums this many equal parts of K on their own, and adds them in order."""

    def works(self, rows: int, n: int) -> int:
        """The tiles of each cluster, summed."""
        return cdiv(rows, BLOCK_M.value) * cdiv(n, self.block_n * self.cluster)

    def plan(self, problem: Problem) -> Launch:
        out, x, weight, bias, residual, *_ = problem
        gpu, works = hardware(out.device), self.works(problem.rows, problem.n)
        stored = min(pieces.heights(self.block_n)[-1] // (2 if problem.gated else 1), 64)
        stage_bytes = 2 * (BLOCK_M.value + bucket(self.block_n)) * BLOCK_K.value
        buffer_bytes = 2 * BLOCK_M.value * stored
        stages = gpu.stages(stage_bytes, _MOST_STAGES, reserved=2 * buffer_bytes + _BARRIER_BYTES)
        described = pieces.describe(weight, self.block_n, problem.gated)
        programs = cdiv(works, cdiv(works, gpu.sm_count // self.cluster)) * self.cluster
        tiles = Spec.dense((programs, BLOCK_M.value, self.block_n), torch.float32, out.device)
        parked = tiles if self.serial_splits > 1 else None
        kernel = Kernel(
            _cooperative_gemm,
            programs,
            *(TmaDescriptor(out, [_ROWS.value, stored]), TmaDescriptor(x, [_ROWS.value, BLOCK_K.value])),
            *(*described, bias, residual, parked),
            works=works,
            steps=cdiv(problem.k, BLOCK_K.value),
            CONSTANT=problem.constant_weight,
            ONCE=problem.rows <= MAX_READ_ONCE_ROWS,
            CLUSTER=self.cluster,
            SHAPE=_Shape(self.block_n, bucket(self.block_n), self.cluster, problem.gated),
            SPLITS=self.serial_splits,
            STAGES=stages,
            BUFFERS=gpu.stages(buffer_bytes, _MOST_BUFFERS, reserved=stages * stage_bytes + _BARRIER_BYTES),
            **problem.epilogue,
        )

        def run(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
            weights = (None if piece is None else weight for piece in described)
            kernel(out, x, *weights, bias, residual, parked and parked.empty())

        return run


class _Stages(NamedTuple):
    x: Pointer
    weights: Pointer
    """Piece after piece. The first half of each is the gate's, if there is one."""
    full: Pointer
    releases: Block


class _Shape(NamedTuple):
    block_n: int
    buffer_rows: int
    cluster: int
    gated: bool


@gluon.jit
def _corner(work: Block, job: Job, SHAPE: Const) -> tuple[Block, Block]:
    """Of this program's tile in the output."""
    COLUMNS: Const = SHAPE.block_n // 2 if SHAPE.gated else SHAPE.block_n
    down, across, _ = locate(work, job.rows, job.N_out, BLOCK_M, SHAPE.block_n * SHAPE.cluster, SHAPE.gated)
    column = (across * SHAPE.cluster + gl.program_id(0) % SHAPE.cluster) * COLUMNS
    return first_row(down, job.rows, BLOCK_M), gl.minimum(column, job.N_out.to(gl.int32) - COLUMNS)


@gluon.jit
def _copy_weights(
    weight: Extents, stages: _Stages, stage: Block, column: Block, step: Block, job: Job, SHAPE: Const, ONCE: Const
) -> None:
    full, gap = stages.full.index(stage), job.N_out.to(gl.int32) if SHAPE.gated else None
    mbarrier.expect(full, 2 * (BLOCK_M + SHAPE.block_n) * BLOCK_K)
    begin_read_once(ONCE)
    pieces.copy_pieces(weight, (column, step * BLOCK_K), gap, stages.weights, stage, full, 1)
    end_read_once(ONCE)


@gluon.jit
def _fill(
    x: Pointer, weight: Extents, stages: _Stages, job: Job, SHAPE: Const, CONSTANT: Const, ONCE: Const, PDL: Const
) -> None:
    """A constant weight fills the stages while the kernels before still run."""
    STAGES: Const = stages.full.shape[0]
    multicast.meet_cluster(SHAPE.cluster)
    first, early = gl.program_id(0) // SHAPE.cluster, gl.minimum(job.steps, STAGES if CONSTANT else 0)
    for ahead in range(early):
        _copy_weights(weight, stages, ahead, _corner(first, job, SHAPE)[1], ahead, job, SHAPE, ONCE)
    await_earlier_kernels(PDL)
    stage, phase = 0, 1
    for work in range(first, job.works, gl.num_programs(0) // SHAPE.cluster):
        row, column = _corner(work, job, SHAPE)
        for step in range(job.steps):
            if early > 0:
                early -= 1
            else:
                multicast.await_release(stages.releases, stage, phase)
                _copy_weights(weight, stages, stage, column, step, job, SHAPE, ONCE)
            for own in gl.static_range(2 // SHAPE.cluster):
                half = own + gl.program_id(0) % SHAPE.cluster
                corner = [row + row_in_block(half * _ROWS, job.rows, 2, _ROWS), step * BLOCK_K]
                multicast.multicast_next_copy(SHAPE.cluster)
                tma_load(x, corner, stages.full.index(stage), stages.x.index(2 * stage + half))
            stage, phase = advance(stage, phase, STAGES)
    multicast.await_all_releases(stages.releases, stage, phase, STAGES, SHAPE.cluster)


@gluon.constexpr_function
def _gate_and_value(run: int, width: int, block_n: int) -> tuple[int, int]:
    """Which runs of `width` columns of a gated product make this run of the output."""
    runs, done = block_n // width, 0
    while run >= done + (half := 1 << (runs - 2 * done).bit_length() - 2):
        done += half
    return done + run, done + run + half


@gluon.jit
def _product(stages: _Stages, stage: Block, phase: Block, steps: Count, OWN: Const, SHAPE: Const) -> Extents:
    """A warpgroup's rows of one tile, and the stage and phase after it."""
    COLUMNS: Const = stages.weights.shape[1]
    STAGES: Const = stages.full.shape[0]
    IS_STAGGERED: Const = SHAPE.block_n >= _MIN_STAGGERED_WIDTH and STAGES > _LEAD
    product = hopper.warpgroup_mma_init(gl.zeros((_ROWS, COLUMNS), gl.float32, accumulator(COLUMNS)))
    gl.assume(steps > 0)
    for step in range(steps):
        if IS_STAGGERED and OWN == 1:
            await_turn(1, (steps > STAGES) & (step == steps - _LEAD))
        mbarrier.wait(stages.full.index(stage), phase)
        x, weights = stages.x.index(2 * stage + OWN), stages.weights.index(stage)
        product = hopper.warpgroup_mma(x, weights.permute((1, 0)), product, is_async=True)
        product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(product,)))
        multicast.release(stages.releases, previous(stage, STAGES), step > 0, SHAPE.cluster)
        stage, phase = advance(stage, phase, STAGES)
    if IS_STAGGERED and OWN == 0:
        give_turn(1, steps > STAGES)  # with fewer, it could give two turns before the first is taken
    product = hopper.warpgroup_mma_wait(0, deps=(product,))
    multicast.release(stages.releases, previous(stage, STAGES), True, SHAPE.cluster)
    return product, stage, phase


@gluon.jit
def _load_pairs(rows: Pointer, COLUMNS: Const, WIDTH: Const) -> tuple[Block, ...]:
    """Runs of WIDTH columns, two to a register, which nothing awaits until they are unpacked."""
    LAYOUT: Const = accumulator(WIDTH)
    places = rows + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    firsts = as_pairs(places.reshape(_ROWS, WIDTH // 2, 2).split()[0])
    runs = ()
    for at in gl.static_range(COLUMNS // WIDTH):
        runs += (gl.load(firsts + at * WIDTH // 2),)
    return runs


@gluon.jit
def _parked_run(parked: Pointer, at: Const, WIDTH: Const, BLOCK_N: Const, OWN: Const) -> Pointer:
    """Registers have no room for a second sum. A thread reads back only what it has written."""
    LAYOUT: Const = accumulator(WIDTH)
    row = gl.program_id(0) * BLOCK_M + OWN * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return parked + (row * BLOCK_N + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]) + at * WIDTH


@gluon.jit
def _plus_parked(product: Block, parked: Pointer, wanted: Block, WIDTH: Const, BLOCK_N: Const, OWN: Const) -> Extents:
    """The runs of WIDTH columns, plus the splits before. A plain sum would be put off, and spill its operands."""
    runs, sums = pieces_of(product, WIDTH), ()
    for at in gl.static_range(BLOCK_N // WIDTH):
        earlier = gl.load(_parked_run(parked, at, WIDTH, BLOCK_N, OWN), wanted, 0.0)
        terms = [earlier, gl.convert_layout(runs[at], accumulator(WIDTH), True)]
        sums += (gl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=r,r,r", terms, gl.float32, False, 1),)
    return sums


@gluon.jit
def _multiply(
    out: Pointer,
    bias: Pointer,
    residual: Pointer,
    parked: Pointer,
    residual_stride: Extent,
    stages: _Stages,
    job: Job,
    OWN: Const,
    SHAPE: Const,
    SPLITS: Const,
    BUFFERS: Const,
    ACTIVATION: Const,
    PDL: Const,
) -> None:
    WIDTH: Const = out.block_shape[1]
    COLUMNS: Const = SHAPE.block_n // 2 if SHAPE.gated else SHAPE.block_n
    LAYOUT: Const = accumulator(WIDTH)
    leaving = gl.allocate_shared_memory(out.dtype, [BUFFERS, _ROWS, WIDTH], out.layout)
    multicast.meet_cluster(SHAPE.cluster)
    await_earlier_kernels(PDL)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for work in range(gl.program_id(0) // SHAPE.cluster, job.works, gl.num_programs(0) // SHAPE.cluster):
        row, column = _corner(work, job, SHAPE)
        row += row_in_block(OWN * _ROWS, job.rows, 2, _ROWS)
        if SPLITS > 1:
            for split in range(SPLITS - 1):
                part, stage, phase = _product(stages, stage, phase, job.steps // SPLITS, OWN, SHAPE)
                sums = _plus_parked(part, parked, split > 0, WIDTH, SHAPE.block_n, OWN)
                for run in gl.static_range(len(sums)):
                    gl.store(_parked_run(parked, run, WIDTH, SHAPE.block_n, OWN), sums[run])
            last, stage, phase = _product(stages, stage, phase, job.steps // SPLITS, OWN, SHAPE)
            runs = _plus_parked(last, parked, True, WIDTH, SHAPE.block_n, OWN)
            start_loads(job.steps)  # and keeps the residual's loads behind those sums
        if residual is not None:  # ahead of the product, unless the parked sums need those registers
            rows = (row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None]).to(gl.int64)
            added = _load_pairs(residual + rows * residual_stride + column, COLUMNS, WIDTH)
        if SPLITS == 1:
            product, stage, phase = _product(stages, stage, phase, job.steps, OWN, SHAPE)
            runs = pieces_of(product, WIDTH)
        for at in gl.static_range(COLUMNS // WIDTH):
            value, up, more = runs[at], None, None
            if SHAPE.gated:
                value = runs[_gate_and_value(at, WIDTH, SHAPE.block_n)[0]]
                up = gl.convert_layout(runs[_gate_and_value(at, WIDTH, SHAPE.block_n)[1]], LAYOUT, True)
            if residual is not None:
                more = gl.join(added[at].to(gl.int16), (added[at] >> 16).to(gl.int16)).reshape(_ROWS, WIDTH)
                more = gl.convert_layout(more.to(out.dtype, bitcast=True), LAYOUT, True)
            columns = column + at * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
            value = finish(gl.convert_layout(value, LAYOUT, True), up, bias, more, columns, job.N_out, ACTIVATION)
            tma_store(out, [row, column + at * WIDTH], value, leaving.index(at % BUFFERS), (BUFFERS - 1) * (at > 0))
    tma.store_wait(0)


@gluon.jit
def _cooperative_gemm(
    out: Pointer,
    x: Pointer,
    first: Pointer,
    second: Pointer,
    third: Pointer,
    bias: Pointer,
    residual: Pointer,
    parked: Pointer,
    rows: Count,
    N_out: Extent,
    works: Count,
    steps: Count,
    residual_stride: Extent,
    ACTIVATION: Const,
    CONSTANT: Const,
    ONCE: Const,
    CLUSTER: Const,
    SHAPE: Const,
    SPLITS: Const,
    STAGES: Const,
    BUFFERS: Const,
    PDL: Const,
) -> None:
    """`first`, `second` and `third` are the pieces of the weight."""
    let_next_kernel_start(PDL)
    use_columns(SHAPE.block_n)
    stages = _Stages(
        gl.allocate_shared_memory(x.dtype, [2 * STAGES, _ROWS, BLOCK_K], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES, SHAPE.buffer_rows, BLOCK_K], pieces.SWIZZLED),
        barriers(STAGES, 1),
        multicast.allocate_releases(STAGES, 8, CLUSTER),
    )
    hopper.fence_async_shared()
    job = Job(rows, N_out, works, steps)
    gl.warp_specialize(
        [
            (
                _multiply,
                (out, bias, residual, parked, residual_stride, stages, job, 0, SHAPE, SPLITS, BUFFERS, ACTIVATION, PDL),
            ),
            (
                _multiply,
                (out, bias, residual, parked, residual_stride, stages, job, 1, SHAPE, SPLITS, BUFFERS, ACTIVATION, PDL),
            ),
            (_fill, (x, pieces.present(first, second, third), stages, job, SHAPE, CONSTANT, ONCE, PDL)),
            (multicast.meet_cluster, (CLUSTER,)),
            (multicast.meet_cluster, (CLUSTER,)),
        ],
        [4, 1, 1, 2],
        [_CONSUMER_REGISTERS, _COPIER_REGISTERS, _COPIER_REGISTERS, _COPIER_REGISTERS],
    )
