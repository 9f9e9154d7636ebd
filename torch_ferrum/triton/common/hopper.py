"""The vocabulary that the Gluon kernels for Hopper share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from torch_ferrum.triton.common.language import Block, Const, Extents, Pointer
from torch_ferrum.triton.runtime.internals import sync_warps, tma_async_store
from torch_ferrum.triton.runtime.internals import tma_load as tma_load


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    """The layout of one warpgroup's product of 16-bit floats."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def barriers(COUNT: Const, ARRIVALS: Const) -> Pointer:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(made.index(at), count=ARRIVALS)
    return made


@gluon.jit
def buffers_for(descriptor: Pointer, COUNT: Const) -> Pointer:
    """Shared memory for COUNT of a TMA descriptor's blocks."""
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_shape, descriptor.layout)


@gluon.jit
def advance(stage: Block, phase: Block, STAGES: Const) -> tuple[Block, Block]:
    return gl.where(stage == STAGES - 1, 0, stage + 1), phase ^ (stage == STAGES - 1)


@gluon.jit
def previous(stage: Block, STAGES: Const) -> Block:
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.constexpr_function
def _on_turn(action: str, warpgroup: int) -> str:
    """Triton numbers its own barriers from 0 up."""
    return f"{{ .reg .pred p; setp.ne.u32 p, $1, 0; @p bar.{action} {14 + warpgroup}, 256; }}"


@gluon.jit
def await_turn(WARPGROUP: Const, wanted: Block) -> None:
    """One of two warpgroups waits here until the other gives it the turn."""
    gl.inline_asm_elementwise(_on_turn("sync", WARPGROUP), "=r,r", [gl.where(wanted, 1, 0)], gl.int32, False, 1)


@gluon.jit
def give_turn(WARPGROUP: Const, wanted: Block) -> None:
    gl.inline_asm_elementwise(_on_turn("arrive", WARPGROUP), "=r,r", [gl.where(wanted, 1, 0)], gl.int32, False, 1)


@gluon.jit
def tma_store(out: Pointer, corner: Extents, value: Block, buffer: Pointer, PENDING: Const) -> None:
    """Sends a block out through `buffer`, whose last user was the store before the `PENDING` latest ones."""
    tma.store_wait(PENDING)
    sync_warps()
    buffer.reshape(value.shape).store(value.to(out.dtype))
    fence_async_shared()
    sync_warps()
    tma_async_store(out, corner, buffer)
