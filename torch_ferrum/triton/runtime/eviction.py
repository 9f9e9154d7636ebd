"""Lets TMA copies tell L2 that their source is read only once.

A weight that streams through L2 would otherwise push out the activations, which then cost a write to memory and a read
back. Triton 3.6 has the hint only for plain loads, so kernels mark their copies and the compiler edits the PTX.

Plain asynchronous copies must not get it: ptxas then sometimes assembles an illegal instruction.
"""

import re

import triton
import triton.language as tl

from torch_ferrum.triton.common.language import Const

MAX_READ_ONCE_ROWS = 256
"""Of a product. Up to here, the programs that share a part of the weight read it together."""

_BEGIN, _END = tl.constexpr("// read once {"), tl.constexpr("// } read once")
_MARKED = re.compile(f"{_BEGIN.value}.*?{_END.value}", re.DOTALL)
_COPY = re.compile(r"^[ \t]*((?:@\S+ )?cp\.async\.bulk\.tensor\S*) (.*);$", re.MULTILINE)
_HINTED = r"{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0; \1.L2::cache_hint \2, once; }"


@triton.jit
def _mark(TEXT: Const, WANTED: Const) -> None:
    if WANTED:
        tl.inline_asm_elementwise(TEXT, "=r", [], tl.int32, False, 1)


@triton.jit
def begin_read_once(WANTED: Const) -> None:
    _mark(_BEGIN, WANTED)


@triton.jit
def end_read_once(WANTED: Const) -> None:
    _mark(_END, WANTED)


def with_hints(ptx: str) -> str:
    """The same code, in which each marked copy has the hint. Unchanged if the marks do not come in pairs."""
    edited, marked = _MARKED.subn(lambda part: _COPY.sub(_HINTED, part[0]), ptx)
    return edited if marked == ptx.count(_BEGIN.value) == ptx.count(_END.value) else ptx
