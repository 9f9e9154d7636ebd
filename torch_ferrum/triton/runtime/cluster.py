"""Lets the programs that split a sum add their parts in the shared memory of the first, which saves a launch.

They form a cluster: a run of neighbouring programs that Hopper starts together. Triton's own clusters share out each
block of one program, so ours are declared by an edit of the PTX.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.common.language import Block, Const

_MARK = re.compile(r"// cluster of (\d+)")
_HEAD = gl.constexpr(16)
"""The bytes of an inbox before its parts. They hold the barrier that counts what has arrived."""
_SEND = gl.constexpr("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$4], {$8, $9, $10, $11}, [$12];")
_AWAIT = gl.constexpr(
    "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [$1], 0; @!p bra again; }"
)
_TAKE = gl.constexpr("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];")


@gluon.constexpr_function
def _opening(members: int, head: int, sent: int) -> str:
    size = head + sent + -(head + sent) % 1024  # Triton's shared memory follows, and must stay aligned
    return f"""{{ // cluster of {members}
        .shared .align 1024 .b8 inbox[{size}]; .reg .b32 n; .reg .pred p;
        mov.u32 n, %cluster_nctarank; setp.ne.u32 p, n, {members}; @p trap;
        mov.u32 n, %tid.x; setp.eq.u32 p, n, 0;
        @p mbarrier.init.shared.b64 [inbox], 1;
        @p mbarrier.arrive.expect_tx.shared.b64 _, [inbox], {sent};
        fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;
        mapa.shared::cluster.u32 $0, inbox, 0; }}"""


@gluon.jit
def open_inbox(MEMBERS: Const, VALUES: Const) -> Block:
    """The address of the first member's inbox. A part's VALUES count once for each thread that holds them."""
    return gl.inline_asm_elementwise(_opening(MEMBERS, _HEAD, 4 * VALUES * (MEMBERS - 1)), "=r", [], gl.int32, False, 1)


@gluon.jit
def await_members() -> None:
    """Belongs between `open_inbox` and `add_parts`, where the program has time to spare."""
    gl.inline_asm_elementwise("barrier.cluster.wait;", "=r", [], gl.int32, False, 1)


@gluon.jit
def add_parts(inbox: Block, part: Block, member: Block, MEMBERS: Const) -> Block:
    """In the first member, the sum of all members' float32 matrices. Threads must hold aligned runs of four columns."""
    row = gl.arange(0, part.shape[0], gl.SliceLayout(1, part.type.layout))[:, None]
    column = gl.arange(0, part.shape[1], gl.SliceLayout(0, part.type.layout))[None, :]
    places = inbox + _HEAD + 4 * (row * part.shape[1] + column)
    if member > 0:
        sent = [places + 4 * part.numel * (member - 1), part, inbox]
        gl.inline_asm_elementwise(_SEND, "=r,=r,=r,=r,r,r,r,r,f,f,f,f,r,r,r,r", sent, gl.int32, False, 4)
    else:
        gl.inline_asm_elementwise(_AWAIT, "=r,r", [inbox], gl.int32, False, 1)
        for other in gl.static_range(MEMBERS - 1):
            theirs = places + 4 * part.numel * other
            part += gl.inline_asm_elementwise(_TAKE, "=f,=f,=f,=f,r,r,r,r", [theirs], gl.float32, False, 4)
    return part


def with_cluster(ptx: str) -> str:
    """The same code, with the size of its clusters if it opens an inbox."""
    mark = _MARK.search(ptx)
    return ptx.replace("\n.reqntid", f"\n.reqnctapercluster {mark[1]}\n.reqntid") if mark else ptx
