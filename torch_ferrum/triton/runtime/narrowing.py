"""Lets `wgmma` have any multiple of 8 columns, where Gluon's blocks are powers of two.

A kernel says how many of its products' columns it uses, and the compiler edits the PTX so that no more are computed.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_ferrum.triton.common.language import Const

_MARK = "// columns in use:"
_WGMMA = re.compile(r"(wgmma\.mma_async\.sync\.aligned\.m64n)\d+(k\d+\.f32\S*) \{([^}]*)\}")


@gluon.constexpr_function
def _mark(columns: int) -> str:
    return f"{_MARK} {columns}"


@gluon.jit
def use_columns(COLUMNS: Const) -> None:
    """Holds for every product of the kernel. Their other columns may be anything."""
    gl.inline_asm_elementwise(_mark(COLUMNS), "=r", [], gl.int32, False, 1)


def with_narrow_products(ptx: str) -> str:
    """A thread's accumulators are listed by columns, one for every two."""
    if not (marked := re.search(rf"{_MARK} (\d+)", ptx)):
        return ptx
    columns = int(marked[1])
    return _WGMMA.sub(lambda old: f"{old[1]}{columns}{old[2]} {{{','.join(old[3].split(',')[: columns // 2])}}}", ptx)
