"""Lets the two programs of a cluster share an operand: each copies half of it, with TMA multicast, to both.

Triton's own multicast is for programs that span a cluster, so kernels mark their copies and the compiler edits the PTX.
A stage may be filled again only once both programs have released it, which barriers in inline PTX count.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.common.language import Block, Const

_MARK = gl.constexpr("// to the whole cluster")
_MARKED_COPY = re.compile(
    rf"({_MARK.value}\b.*?cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\.global\S*) ([^;]*);", re.DOTALL
)
_RELEASE = gl.constexpr(
    """{ .reg .b32 rank, there; .reg .pred p; mov.u32 rank, %laneid; setp.lt.u32 p, rank, $2;
    @p mapa.shared::cluster.u32 there, $1, rank; @p mbarrier.arrive.shared::cluster.b64 _, [there]; }"""
)
_AWAIT = gl.constexpr("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra again; }")


@gluon.constexpr_function
def _opening(stages: int, arrivals: int) -> str:
    """Triton's shared memory follows, and must stay aligned."""
    return f"""{{
        .shared .align 1024 .b8 releases[1024]; .reg .b32 stage, at; .reg .pred p;
        mov.u32 $0, releases; mov.u32 stage, %tid.x; setp.lt.u32 p, stage, {stages}; mad.lo.u32 at, stage, 8, $0;
        @p mbarrier.init.shared.b64 [at], {arrivals}; fence.mbarrier_init.release.cluster; }}"""


@gluon.jit
def allocate_releases(STAGES: Const, WARPS: Const, CLUSTER: Const) -> Block:
    """The address of a barrier for each stage, on which WARPS warps of each program arrive."""
    return gl.inline_asm_elementwise(_opening(STAGES, WARPS * CLUSTER), "=r", [], gl.int32, False, 1)


@gluon.jit
def meet_cluster(CLUSTER: Const) -> None:
    """Every warp, even an idle one, calls this after all barriers are made, and before it uses one."""
    if CLUSTER > 1:
        gl.inline_asm_elementwise("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "=r", [], gl.int32, False, 1)


@gluon.jit
def release(releases: Block, stage: Block, wanted: Block, CLUSTER: Const) -> None:
    """Tells each program that this warp has finished with the stage."""
    gl.inline_asm_elementwise(
        _RELEASE, "=r,r,r", [releases + 8 * stage, gl.where(wanted, CLUSTER, 0)], gl.int32, False, 1
    )


@gluon.jit
def await_release(releases: Block, stage: Block, phase: Block) -> None:
    gl.inline_asm_elementwise(_AWAIT, "=r,r,r", [releases + 8 * stage, phase], gl.int32, False, 1)


@gluon.jit
def await_all_releases(releases: Block, stage: Block, phase: Block, STAGES: Const, CLUSTER: Const) -> None:
    """Ends the copier's work. The other program's last releases must still find this one."""
    for ahead in range(STAGES if CLUSTER > 1 else 0):
        await_release(releases, (stage + ahead) % STAGES, phase ^ (stage + ahead) // STAGES)


@gluon.jit
def multicast_next_copy(CLUSTER: Const) -> None:
    """Its rows must be at most 128 bytes long. Triton makes several copies of a wider block."""
    if CLUSTER > 1:
        gl.inline_asm_elementwise(_MARK, "=r", [], gl.int32, False, 1)


def with_multicast(ptx: str, cluster: int) -> str:
    """The same code, in which each marked copy goes to the whole cluster. Raises if one would not."""
    edited, copies = _MARKED_COPY.subn(rf"\1.shared::cluster\2.multicast::cluster \3, {2**cluster - 1};", ptx)
    if copies != (marks := ptx.count(_MARK.value)):
        raise RuntimeError(f"the PTX has {marks} marks for multicast, and {copies} copies after them")
    return edited
