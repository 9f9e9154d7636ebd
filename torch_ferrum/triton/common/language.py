"""The vocabulary that all kernels share.

Annotations tell `Kernel` how to pass an argument, and so decide when a kernel is compiled anew.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Const: TypeAlias = tl.constexpr
Real: TypeAlias = tl.float32
Count: TypeAlias = tl.int32
"""An integer whose value never causes a compilation."""
Extent: TypeAlias = tl.int64
"""A width or a stride. Kernels are specialized on whether it is 1 or a multiple of 8, which allows vector loads."""
Extents: TypeAlias = tl.tuple

INF = tl.constexpr(float("inf"))
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def let_next_kernel_start(PDL: Const) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_earlier_kernels(PDL: Const) -> None:
    """Under programmatic dependent launch, nothing may be written before this, and only constants read."""
    if PDL:
        gdc_wait()


@triton.jit
def begin(PDL: Const) -> None:
    """Opens a kernel that has nothing to do early."""
    let_next_kernel_start(PDL)
    await_earlier_kernels(PDL)


@triton.jit
def join_last_kernel(PDL: Const) -> None:
    """Opens a kernel that needs nothing from the one before, which must let it start only after its own wait.

    The last program still waits, so that this kernel's end stands for both. The fence drops what L1 holds from before.
    """
    let_next_kernel_start(PDL)
    if PDL:
        tl.inline_asm_elementwise("fence.acquire.gpu;", "=r", [], tl.int32, False, 1)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()


@triton.jit
def prefetch(starts: Pointer, wanted: Block, length: Block) -> None:
    """Asks for runs of `length` elements in L2. Every write passes through L2, so this is safe before the wait.

    Runs must be 16-byte aligned. Give one per thread: a smaller block is replicated, and so are its requests.
    """
    size = tl.where(wanted, length * (starts.dtype.element_ty.primitive_bitwidth // 8), 0).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(starts: Pointer, wanted: Block) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts, wanted.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_vector(start: Pointer, length: Count, lane: Block) -> None:
    """Asks for a short run that the kernel needs right after its wait, such as a norm's weight. It may be None."""
    if start is not None:
        at = lane * (512 // start.dtype.element_ty.primitive_bitwidth)
        prefetch_lines(start + at, at < length)


@triton.jit
def opaque(block: Block, PURE: Const = True) -> Block:
    """The same values, which Triton must have in registers. If they are not PURE, it cannot see their source at all."""
    if COMPILED:
        PER_REGISTER: Const = 32 // block.dtype.primitive_bitwidth
        block = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [block], block.dtype, PURE, PER_REGISTER)
    return block


@triton.jit
def settled(product: Block) -> Block:
    """For a loop's product whose left operand is in registers: makes each step wait for it.

    On Hopper, Triton would let it run on into the next step, and the ptxas of Triton 3.6 then reuses those registers.
    """
    return opaque(product)


@triton.jit
def start_loads(size: Count) -> None:
    """Has the loads above start now. To save registers, ptxas would delay each until the one before has been used.

    It moves loads across barriers, but not across a loop. This one never runs, as `size` must not be negative.
    """
    if COMPILED:
        code: Const = "{ .reg .pred p; setp.lt.s32 p, $1, 0; never: @p nanosleep.u32 0; @p bra.uni never; }"
        tl.inline_asm_elementwise(code, "=r,r", [size], tl.int32, False, 1)


@triton.jit
def widened(block: Block) -> Block:
    """In float32. Triton would take three instructions for a pair of bfloat16, and await the pair's load at once."""
    if COMPILED and block.dtype == tl.bfloat16:
        code: Const = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(code, "=r,=r,r", [block], tl.float32, True, 2)
    else:
        return block.to(tl.float32)


@triton.jit
def load_float(pointers: Pointer, mask: Block) -> Block:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def sum_eights(block: Block) -> Block:
    """Neighbours share a thread, so summing them at once is free and saves registers."""
    return tl.sum(block.reshape(block.shape[0], block.shape[1] // 8, 8), 2)


@triton.jit
def program() -> Block:
    """This program's place on the grid's first axis; the others end at 65,535."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def tile(rows: Count, width: Extent, ROWS: Const, COLUMNS: Const) -> tuple[Block, Block, Block]:
    """This program's row indices, column indices and mask in a matrix cut by `kernel.tiling`."""
    across = tl.cast((width + COLUMNS - 1) // COLUMNS, tl.int32)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)
