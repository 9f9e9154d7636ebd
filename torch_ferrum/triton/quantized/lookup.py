"""Decodes rows of a packed weight: some of them, or all."""

import triton
import triton.language as tl

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.triton.common.language import Const, Count, Extent, Pointer, begin
from torch_ferrum.triton.quantized.decode import BLOCK, TILE, load_terms, load_words, weights
from torch_ferrum.triton.quantized.packed import Packed
from torch_ferrum.triton.runtime.launcher import Kernel


def decode_rows(out: Spec, table: Packed, table_rows: int, ids: Spec | None) -> Launch:
    """The launch takes `out`, the table and the ids."""
    rows = out.matrix().shape[0]
    height = 4 if ids else 16
    programs = triton.cdiv(rows, height) * triton.cdiv(table.blocks, 8)
    sizes = {"rows": rows, "table_rows": table_rows, "ROWS": height, "BLOCKS": 8}
    return Kernel(_decode_rows, programs, out, table.words, ids, **sizes, **table.arguments)


@triton.jit
def _decode_rows(
    out: Pointer,
    table: Pointer,
    ids: Pointer,
    rows: Count,
    table_rows: Count,
    blocks: Count,
    tile_words: Extent,
    LAYOUT: Const,
    ROWS: Const,
    BLOCKS: Const,
    PDL: Const,
) -> None:
    begin(PDL)
    across = tl.cdiv(blocks, BLOCKS)
    row, first = (
        (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS),
        tl.program_id(0) % across * BLOCKS,
    )
    index = row if ids is None else tl.load(ids + row, row < rows, 0).to(tl.int64)
    known = (index >= 0) & (index < table_rows)
    block, t = first + tl.arange(0, BLOCKS)[None, :, None], tl.arange(0, 4)[None, None, :]
    tile, lane = table + index[:, None, None] // TILE * tile_words, index[:, None, None] % TILE
    mask = block < blocks if ids is None else known[:, None, None] & (block < blocks)
    words, stored = load_words(tile, lane, block, t, mask, LAYOUT), load_terms(tile, lane, block, mask, LAYOUT)
    if ids is None:
        values = weights(words, stored, t, LAYOUT, out.dtype.element_ty)
    else:
        values = tl.where(known[:, None], weights(words, stored, t, LAYOUT, tl.float32), float("nan"))
    column = first * BLOCK + tl.arange(0, BLOCKS * BLOCK)[None, :]
    tl.store(out + row[:, None] * (blocks * BLOCK) + column, values, (row[:, None] < rows) & (column < blocks * BLOCK))
