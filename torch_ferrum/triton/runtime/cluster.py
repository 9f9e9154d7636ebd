"""Sums a split-K product through distributed shared memory (DSMEM), which saves a launch.

The splits form a thread block cluster, and send their parts to the program of rank 0. Triton's own clusters share out
each block of one program, so ours are declared by an edit of the PTX. A kernel's parameter CLUSTER gives their size.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.common.language import Block, Const

_THREAD_COUNT = re.compile(r"^\.reqntid\b", re.MULTILINE)
_HEAD = gl.constexpr(16)
"""The bytes of DSMEM before the parts. They hold the barrier that counts what has arrived."""
_SEND = gl.constexpr("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$4], {$8, $9, $10, $11}, [$12];")
_AWAIT = gl.constexpr(
    "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [$1], 0; @!p bra again; }"
)
_TAKE = gl.constexpr("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];")


@gluon.constexpr_function
def _opening(ranks: int, head: int, sent: int) -> str:
    size = head + sent + -(head + sent) % 1024  # Triton's shared memory follows, and must stay aligned
    return f"""{{
        .shared .align 1024 .b8 dsmem[{size}]; .reg .b32 n; .reg .pred p;
        mov.u32 n, %cluster_nctarank; setp.ne.u32 p, n, {ranks}; @p trap;
        mov.u32 n, %tid.x; setp.eq.u32 p, n, 0;
        @p mbarrier.init.shared.b64 [dsmem], 1;
        @p mbarrier.arrive.expect_tx.shared.b64 _, [dsmem], {sent};
        fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;
        mapa.shared::cluster.u32 $0, dsmem, 0; }}"""


@gluon.jit
def allocate_dsmem(CLUSTER: Const, VALUES: Const) -> Block:
    """The address of rank 0's buffer. A part's VALUES count once for each thread that holds them."""
    return gl.inline_asm_elementwise(_opening(CLUSTER, _HEAD, 4 * VALUES * (CLUSTER - 1)), "=r", [], gl.int32, False, 1)


@gluon.jit
def await_cluster() -> None:
    """Belongs between `allocate_dsmem` and `cluster_sum`, where the program has time to spare."""
    gl.inline_asm_elementwise("barrier.cluster.wait;", "=r", [], gl.int32, False, 1)


@gluon.jit
def cluster_sum(dsmem: Block, part: Block, rank: Block, CLUSTER: Const) -> Block:
    """In rank 0, the sum of all ranks' float32 matrices. Threads must hold aligned runs of four columns."""
    row = gl.arange(0, part.shape[0], gl.SliceLayout(1, part.type.layout))[:, None]
    column = gl.arange(0, part.shape[1], gl.SliceLayout(0, part.type.layout))[None, :]
    places = dsmem + _HEAD + 4 * (row * part.shape[1] + column)
    if rank > 0:
        sent = [places + 4 * part.numel * (rank - 1), part, dsmem]
        gl.inline_asm_elementwise(_SEND, "=r,=r,=r,=r,r,r,r,r,f,f,f,f,r,r,r,r", sent, gl.int32, False, 4)
    else:
        gl.inline_asm_elementwise(_AWAIT, "=r,r", [dsmem], gl.int32, False, 1)
        for other in gl.static_range(CLUSTER - 1):
            theirs = places + 4 * part.numel * other
            part += gl.inline_asm_elementwise(_TAKE, "=f,=f,=f,=f,r,r,r,r", [theirs], gl.float32, False, 4)
    return part


def with_cluster(ptx: str, size: int) -> str:
    """The same code, declared to run in clusters. Raises if that fails, since the kernel would trap."""
    if size == 1:
        return ptx
    edited, places = _THREAD_COUNT.subn(f".reqnctapercluster {size}\n.reqntid", ptx)
    if places != 1:
        raise RuntimeError(f"a cluster is declared beside .reqntid, which the PTX has {places} times")
    return edited
