"""Exact copies."""

import functools
import math

from torch_ferrum.launch import Launch, Spec, moving_safely
from torch_ferrum.mps.runtime.launcher import QUAD, Grid, Shader, divide_up, in_quads, is_wide

_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
_COPYING_THREADS = 1 << 22


def embedding_lookup(out: Spec, table: Spec, ids: Spec) -> Launch:
    table_rows, width = table.shape
    return Shader(
        "movement.look_up_rows",
        (out.dtype,),
        Grid.of_threads(divide_up(width, QUAD), ids.numel),
        width=width,
        table_rows=table_rows,
        table_strides=table.strides,
        wide_ids=is_wide(ids),
        aligned=in_quads(out, table),
    )


def _plan_copy(src: Spec, src_offset: int, dst: Spec, dst_offset: int, length: int) -> Launch:
    src_start, dst_start, size = (count * src.dtype.itemsize for count in (src_offset, dst_offset, length))
    word = math.gcd(max(_WORDS), src.misalignment + src_start, dst.misalignment + dst_start, size)
    grid = Grid.of_threads(min(size // word, _COPYING_THREADS))
    span = {"src_start": src_start, "dst_start": dst_start, "words": size // word}
    return Shader("movement.copy_words", (_WORDS[word],), grid, **span)


copy_slice = functools.partial(moving_safely, _plan_copy)
