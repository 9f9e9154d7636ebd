"""A grouped GEMM with packed weights on Hopper, for rows in the order of sorted_rows.py, in Gluon.

Programs are persistent. One warp copies with TMA, and runs ahead into the next piece of work while the others finish
theirs. A group that is far from full takes a shorter product, and fewer rows of x.
"""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.common.hopper import advance
from torch_ferrum.triton.common.language import (
    Block,
    Const,
    Count,
    Extents,
    Pointer,
    await_earlier_kernels,
    let_next_kernel_start,
)
from torch_ferrum.triton.experts import operands, pipeline
from torch_ferrum.triton.experts.counting import most_groups
from torch_ferrum.triton.experts.groups import bias_start
from torch_ferrum.triton.experts.operands import SPAN, arranged, cut
from torch_ferrum.triton.experts.pipeline import Job, Sources, Stages, fill
from torch_ferrum.triton.experts.problem import ExpertGemm
from torch_ferrum.triton.gemm.epilogue import finish
from torch_ferrum.triton.quantized.decode import SHRINKAGE, TILE
from torch_ferrum.triton.runtime.device import Hardware, hardware
from torch_ferrum.triton.runtime.launcher import Kernel, TmaDescriptor
from torch_ferrum.triton.runtime.narrowing import use_columns

_HEIGHTS, _LEAST_HEIGHT = 3, 8
_MOST_ROWS_IN_WARPS = gl.constexpr(16)
"""Up to which `mma.sync` multiplies. Decoding takes most of the time then, and its warps need not wait for others."""
_STORED_PER_WARP = gl.constexpr(512)
"""The most elements that pass through shared memory at once on their way out."""
_COPIER_REGISTERS = gl.constexpr(24)
_SM_REGISTERS, _BARRIER_BYTES, _PROGRAM_BYTES = 65536, 1024, 1024


class ExpertPersistent(NamedTuple):
    block_k: int
    """A power of two, of whole spans and records, and at most K."""
    warps: int
    stages: int
    programs_per_sm: int

    def most_stages(self, gpu: Hardware, layout: Layout, rows: int) -> int:
        room = (gpu.shared_bytes + _PROGRAM_BYTES) // self.programs_per_sm - _PROGRAM_BYTES - _BARRIER_BYTES
        leaving = 2 * self.warps * min(rows * TILE.value, _STORED_PER_WARP.value)
        weights = self.warps * self.block_k // layout.group * layout.record_bytes
        return (room - leaving) // (2 * rows * self.block_k + weights)

    def plan(self, product: ExpertGemm, routes: Spec, rows: int) -> Launch:
        weight, x, gpu = product.packed, product.x, hardware(product.x.device)
        assert weight
        heights = [rows >> at for at in range(_HEIGHTS) if rows >> at >= _LEAST_HEIGHT]
        inputs = [TmaDescriptor(x, [height, self.block_k]) for height in heights]
        sections, records = operands.sections(weight.layout), self.block_k // weight.layout.group
        weights = [each and operands.descriptor(product, each, self.warps, records) for each in sections]
        groups, blocks = most_groups(product, rows), cdiv(weight.records.shape[0], self.warps)
        absent, threads = [None] * (_HEIGHTS - len(heights)), 32 * (self.warps + 4)  # the copier counts as four warps
        kernel = Kernel(
            _grouped_gemm,
            min(groups * blocks, self.programs_per_sm * gpu.sm_count),
            *(product.out, *inputs, *absent, *weights, product.bias, routes),
            pairs=product.ids.numel,
            groups=groups,
            K=x.shape[1],
            BLOCKS=blocks,
            STAGES=self.stages,
            LAYOUT=weight.arguments["LAYOUT"],
            SHRUNK=weight.shrinks(x.dtype),
            IS_DOWN=product.is_down,
            num_warps=self.warps,
            max_registers=_SM_REGISTERS // (self.programs_per_sm * threads) // 8 * 8,
            **product.for_one_expert.epilogue,
        )

        def run(out: Tensor, x: Tensor, stack: Tensor, bias: Tensor | None, _: None, routes: Tensor) -> None:
            views = (each and stack.view(each.dtype) for each in sections)
            kernel(out, *[x] * len(heights), *absent, *views, bias, routes)

        return run


@gluon.constexpr_function
def _product_layout(warps: int, rows: int, height: int) -> gl.NVMMADistributedLayout:
    if rows <= _MOST_ROWS_IN_WARPS.value:
        return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, height, 16])


@gluon.jit
def _add_stage(
    product: Block,
    stages: Stages,
    turn: Extents,
    before: Block,
    COLUMNS: Const,
    HEIGHT: Const,
    USED: Const,
    LAYOUT: Const,
    SHRUNK: Const,
) -> Block:
    """The last `wgmma` is left running. Once that of the stage `before` has ended, the copier gets that stage back."""
    GATED: Const = stages.weights[0].shape[1] == 2
    IN_WARPS: Const = stages.x.shape[1] <= _MOST_ROWS_IN_WARPS
    PRODUCT: Const = _product_layout(gl.num_warps(), stages.x.shape[1], HEIGHT)
    stage, phase = turn
    mbarrier.wait(stages.full.index(stage), phase)
    x = pipeline.x_stage(stages, stage, HEIGHT)
    spans = operands.read(stages.weights, stage, COLUMNS // SPAN, LAYOUT, GATED)  # later, this would cost a barrier
    for at in gl.static_range(len(spans)):
        values = x.slice(at * SPAN, SPAN, 1).permute((1, 0))
        if IN_WARPS:
            values = values.load(gl.DotOperandLayout(1, PRODUCT, 2))
        decoded = operands.decode_span(spans[at], LAYOUT, x.dtype, SHRUNK, GATED)
        decoded = gl.convert_layout(decoded, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
        if IN_WARPS:
            product = mma_v2(decoded, values, product)
        else:
            use_columns(USED)
            product = hopper.warpgroup_mma(decoded, values, product, is_async=True)
            product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(product,)))
            if at == 0 and before is not None:
                pipeline.release(stages, before)
    if IN_WARPS:
        pipeline.release(stages, stage)
    return product


@gluon.jit
def _product(
    stages: Stages, turn: Extents, K: Const, HEIGHT: Const, USED: Const, LAYOUT: Const, SHRUNK: Const
) -> tuple:
    """`[HEIGHT, rows of the weight]`, of which only the first USED count, and the next stage and phase."""
    STAGES: Const = stages.full.shape[0]
    BLOCK_K: Const = stages.x.shape[2]
    IN_WARPS: Const = stages.x.shape[1] <= _MOST_ROWS_IN_WARPS
    zeros = gl.zeros(
        (gl.num_warps() * TILE, HEIGHT), gl.float32, _product_layout(gl.num_warps(), stages.x.shape[1], HEIGHT)
    )
    product = zeros if IN_WARPS else hopper.warpgroup_mma_init(zeros)
    product = _add_stage(product, stages, turn, None, pipeline.first_columns(K, BLOCK_K), HEIGHT, USED, LAYOUT, SHRUNK)
    stage, phase = turn
    for _ in range((K - 1) // BLOCK_K):
        before = stage
        stage, phase = advance(stage, phase, STAGES)
        product = _add_stage(product, stages, (stage, phase), before, BLOCK_K, HEIGHT, USED, LAYOUT, SHRUNK)
    total = product if IN_WARPS else hopper.warpgroup_mma_wait(0, deps=(product,))
    if not IN_WARPS:
        use_columns(USED)  # again, so that LLVM cannot merge the ends of products of different sizes
        pipeline.release(stages, stage)
    return total.permute(1, 0) * (SHRINKAGE if SHRUNK else 1.0), advance(stage, phase, STAGES)


@gluon.constexpr_function
def _sizes(rows: int, heights: int) -> tuple[int, ...]:
    """The rows that a product may use, from the most down to 0: each height, and halfway between two for `wgmma`."""
    whole = [rows >> at for at in range(heights)]
    between = [3 * height // 4 for height in whole[:-1] if height > _MOST_ROWS_IN_WARPS.value]
    return (*sorted(whole + between, reverse=True), 0)


@gluon.constexpr_function
def _lines_layout(warps: int, columns: int, run: int) -> gl.BlockedLayout:
    across = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _work(
    out: Pointer,
    bias: Pointer,
    stages: Stages,
    job: Job,
    work: Extents,
    turn: Extents,
    N_out: Const,
    K: Const,
    USED: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    SHRUNK: Const,
    IS_DOWN: Const,
) -> Extents:
    """Multiplies and stores one piece of work. Returns the next stage and phase."""
    WARPS: Const = gl.num_warps()
    HEIGHT: Const = next_power_of_2(USED)
    GATED: Const = stages.weights[0].shape[1] == 2
    COLUMNS: Const = WARPS * TILE // (2 if GATED else 1)
    PIECE: Const = min(HEIGHT, WARPS * _STORED_PER_WARP // COLUMNS)
    LINES: Const = _lines_layout(WARPS, COLUMNS, 8 if IS_DOWN else 4)
    DTYPE: Const = out.dtype.element_ty
    SHARED: Const = gl.NVMMASharedLayout.get_default_for([PIECE, COLUMNS], DTYPE)
    expert, first_row, count, block = work
    line, rows = gl.arange(0, PIECE, gl.SliceLayout(1, LINES)), ()
    for at in gl.static_range(HEIGHT // PIECE):
        row = first_row + at * PIECE + line
        if IS_DOWN:
            row = gl.load(job.routes + job.pairs + row, line < count - at * PIECE, 0, volatile=True)
        rows += (row,)

    value, turn = _product(stages, turn, K, HEIGHT, USED, LAYOUT, SHRUNK)
    up = None
    own_bias = bias + bias_start(expert, N_out, GATED) if bias is not None else None
    if GATED:
        value, up = value.reshape(HEIGHT, WARPS, 2, 8).permute(0, 1, 3, 2).reshape(HEIGHT, COLUMNS, 2).split()
    own = block * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, value.type.layout))[None, :]
    finished = finish(value, up, own_bias, None, own, N_out, ACTIVATION).to(DTYPE)

    buffer, pieces = (
        gl.allocate_shared_memory(DTYPE, [PIECE, COLUMNS], SHARED),
        cut(finished.permute(1, 0), len(rows), PIECE),
    )
    column = block * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LINES))
    place = column if IS_DOWN else gl.max_contiguous(gl.multiple_of(arranged(column), 4), 4)
    for at in gl.static_range(len(pieces)):
        buffer.store(pieces[at].permute(1, 0))
        inside = (line < count - at * PIECE)[:, None] & (column < N_out)[None, :]
        gl.store(out + rows[at].to(gl.int64)[:, None] * N_out + place[None, :], buffer.load(LINES), inside)
    return turn


@gluon.jit
def _multiply(
    out: Pointer,
    bias: Pointer,
    stages: Stages,
    job: Job,
    N_out: Const,
    K: Const,
    BLOCKS: Const,
    HEIGHTS: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    SHRUNK: Const,
    IS_DOWN: Const,
    PDL: Const,
) -> None:
    SIZES: Const = _sizes(stages.x.shape[1], HEIGHTS)
    works, following = pipeline.group_count(job) * BLOCKS, pipeline.group_at(job, gl.program_id(0) // BLOCKS)
    await_earlier_kernels(PDL)
    stage, phase = 0, 0
    for index in range(gl.program_id(0), works, gl.num_programs(0)):
        expert, first_row, count = following
        work = (expert, first_row, count, index % BLOCKS)
        following = pipeline.group_at(job, (index + gl.num_programs(0)) // BLOCKS)
        for at in gl.static_range(len(SIZES) - 1):
            if (count <= SIZES[at]) & (count > SIZES[at + 1]):
                turn = (stage, phase)
                stage, phase = _work(
                    out, bias, stages, job, work, turn, N_out, K, SIZES[at], LAYOUT, ACTIVATION, SHRUNK, IS_DOWN
                )


@gluon.jit
def _present(first: Pointer, second: Pointer, third: Pointer) -> Extents:
    given = (first,)
    if second is not None:
        given += (second,)
    if third is not None:
        given += (third,)
    return given


@gluon.jit
def _grouped_gemm(
    out: Pointer,
    x: Pointer,
    half_x: Pointer,
    quarter_x: Pointer,
    codes: Pointer,
    scales: Pointer,
    factors: Pointer,
    bias: Pointer,
    routes: Pointer,
    pairs: Count,
    groups: Count,
    N_out: Const,
    K: Const,
    BLOCKS: Const,
    STAGES: Const,
    LAYOUT: Const,
    ACTIVATION: Const,
    SHRUNK: Const,
    IS_DOWN: Const,
    PDL: Const,
) -> None:
    let_next_kernel_start(PDL)
    sources, job = Sources(_present(x, half_x, quarter_x), _present(codes, scales, factors)), Job(routes, pairs, groups)
    stages = pipeline.allocate(sources, STAGES)
    HEIGHTS: Const = len(sources.x)
    gl.warp_specialize(
        [
            (_multiply, (out, bias, stages, job, N_out, K, BLOCKS, HEIGHTS, LAYOUT, ACTIVATION, SHRUNK, IS_DOWN, PDL)),
            (fill, (sources, stages, job, K, BLOCKS, LAYOUT, PDL)),
        ],
        [1],
        [_COPIER_REGISTERS],
    )
