import math

import torch

from torch_ferrum.testing.case import Arguments, Draw, builtin


def lookup(draw: Draw, rows: int, width: int, *shape: int, index: torch.dtype = torch.int64) -> Arguments:
    ids = draw.integers(*shape, high=rows, dtype=index)
    ids.view(-1)[:1], ids.view(-1)[-1:] = 0, rows - 1
    return {"table": draw.normal(rows, width), "ids": ids}


def copied(draw: Draw, src_offset: int, dst_offset: int, length: int, *, within: bool = False) -> Arguments:
    src = draw.normal(max(src_offset, dst_offset) + length + 5)
    dst = src if within else draw.normal(dst_offset + length + 7)
    return {"src": src, "src_offset": src_offset, "dst": dst, "dst_offset": dst_offset, "length": length}


def _special_values(draw: Draw) -> Arguments:
    row = torch.tensor([math.nan, math.inf, -math.inf, -0.0, torch.finfo(draw.dtype).tiny / 4], dtype=draw.dtype)
    return {"table": torch.stack([row, row.flip(0)]), "ids": torch.tensor([1, 0, 1])}


def _transposed_table(draw: Draw) -> Arguments:
    return {"table": draw.normal(33, 50).T, "ids": draw.integers(9, high=50)}


def _integers(draw: Draw) -> Arguments:
    src, dst = (draw.integers(300, high=2**62).to(draw.dtype) for _ in range(2))
    return {"src": src, "src_offset": 3, "dst": dst, "dst_offset": 10, "length": 201}


def _views(draw: Draw) -> Arguments:
    return {
        "src": draw.normal(9, 8).T,
        "src_offset": 5,
        "dst": draw.normal(10, 20)[:, ::2],
        "dst_offset": 13,
        "length": 61,
    }


CASES = [
    builtin("embedding_lookup", "odd width", lookup, 50, 37, 2, 5, exact=True),
    builtin("embedding_lookup", "one int32 id", lookup, 20, 576, index=torch.int32, exact=True),
    builtin("embedding_lookup", "many wide rows", lookup, 100, 4104, 130, exact=True),
    builtin("embedding_lookup", "transposed table", _transposed_table, exact=True),
    builtin("embedding_lookup", "special values", _special_values, exact=True),
    builtin("copy_slice", "odd offsets", copied, 3, 7, 51, exact=True),
    builtin("copy_slice", "nothing", copied, 3, 7, 0, exact=True),
    builtin("copy_slice", "large", copied, 0, 16, 300_000, exact=True),
    builtin("copy_slice", "overlap, forward", copied, 0, 1, 9_000, within=True, exact=True),
    builtin("copy_slice", "overlap, backward", copied, 5, 2, 9_000, within=True, exact=True),
    builtin("copy_slice", "overlap, large", copied, 0, 4_099, 300_000, within=True, exact=True),
    builtin("copy_slice", "strided views", _views, exact=True),
    builtin("copy_slice", "integers", _integers, dtypes=(torch.uint8, torch.int64)),
]
