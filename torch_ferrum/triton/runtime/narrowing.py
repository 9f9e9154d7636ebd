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
    """Holds for the products up to the next such mark in the code. Their other columns may be anything."""
    gl.inline_asm_elementwise(_mark(COLUMNS), "=r", [], gl.int32, False, 1)


def with_narrow_products(ptx: str) -> str:
    unmarked, *marked = re.split(f"(?={_MARK})", ptx)
    return "".join([unmarked, *map(_narrowed, marked)])


def _narrowed(code: str) -> str:
    """A thread's accumulators are listed by columns, one for every two."""
    columns = int(code.removeprefix(_MARK).split(maxsplit=1)[0])
    return _WGMMA.sub(lambda old: f"{old[1]}{columns}{old[2]} {{{','.join(old[3].split(',')[: columns // 2])}}}", code)
