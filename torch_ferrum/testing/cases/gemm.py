import math
from typing import Any

import torch

from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases.norm import float32_norms


def product(draw: Draw, rows: int | tuple[int, ...], n: int, k: int, *extras: str, **options: Any) -> Arguments:
    """`extras` names the optional tensors to pass."""
    leading = rows if isinstance(rows, tuple) else (rows,)
    shape = (*leading, n // 2 if options.get("gated") else n)
    optional = {
        "bias": draw.normal(n),
        "residual": draw.normal(*shape),
        "norm_weight": draw.normal(k, mean=1, std=0.3),
        "out": torch.full(shape, math.nan, dtype=draw.dtype),
    }
    arguments = {"x": draw.normal(*leading, k), "weight": draw.normal(n, k, std=max(k, 1) ** -0.5)}
    return arguments | {name: optional[name] for name in extras} | options


def _transposed_weight(draw: Draw, rows: int) -> Arguments:
    return {"x": draw.normal(rows, 101)[:, 3:83], "weight": draw.normal(80, 48, std=0.1).T}


def _weight_window(draw: Draw, width: int) -> Arguments:
    """The rows start at an odd element, and lie `width` apart."""
    return {"x": draw.normal(70, 80), "weight": draw.normal(48, width, std=0.1)[:, 3:83]}


def _transposed_and_gated(draw: Draw) -> Arguments:
    return {"x": draw.normal(50, 1_101), "weight": draw.normal(1_101, 2 * 41, std=0.03).T, "gated": True}


def _large_activations(draw: Draw, rows: int) -> Arguments:
    """x squared, and x times the norm's weight, both overflow float16."""
    arguments = product(draw, rows, 48, 128)
    return arguments | {"x": draw.normal(rows, 128, std=10_000), "norm_weight": draw.normal(128, mean=8)}


def _counting(draw: Draw, rows: int) -> Arguments:
    """TF32 cannot hold the integers above 2048."""
    weight = torch.zeros(8192, 16)
    weight[:, 0] = torch.arange(8192)
    return {"x": torch.ones(rows, 16), "weight": weight}


def _out_is(draw: Draw, name: str, rows: int) -> Arguments:
    arguments = product(draw, rows, 96, 96, "residual")
    return arguments | {"out": arguments[name]}


def _out_window(draw: Draw, columns: slice) -> Arguments:
    return product(draw, 5, 24, 40) | {"out": draw.normal(5, 60)[:, columns]}


_ALL = ("bias", "residual", "norm_weight")
_LAYER: Arguments = {"activation": "silu", "gated": True, "eps": 1e-5, "constant_weight": True}
_FLOAT32 = (torch.float32,)

CASES = [
    builtin("gemm", "everything fused", product, (2, 3), 34, 19, *_ALL, activation="gelu", gated=True, eps=0.5),
    builtin("gemm", "vector", product, (), 17, 19),
    *(builtin("gemm", f"{rows} x 256 x 512", product, rows, 256, 512) for rows in (1, 4, 16, 64, 200, 512)),
    *(builtin("gemm", f"{rows} x 67 x 83", product, rows, 67, 83, "bias") for rows in (1, 3, 13, 33, 130)),
    builtin("gemm", "515 x 259 x 203", product, 515, 259, 203, "bias"),
    *(builtin("gemm", f"long K, {rows} rows", product, rows, 40, 14_336, "bias", "residual") for rows in (1, 7, 40)),
    builtin("gemm", "long odd K, 100 rows", product, 100, 24, 4_099),
    *(builtin("gemm", f"wide N, {rows} rows", product, rows, 16_411, 64) for rows in (1, 9)),
    builtin("gemm", "N = 1, K = 1", product, 5, 1, 1),
    builtin("gemm", "K = 0", product, 3, 17, 0),
    builtin("gemm", "K = 0, fused", product, 70, 18, 0, *_ALL, **_LAYER),
    *(builtin("gemm", name, product, 5, 48, 64, "bias", activation=name) for name in ACTIVATIONS if name != "none"),
    *(
        builtin("gemm", f"norm and gate, {rows} rows", product, rows, 2 * 192, 576, "norm_weight", **_LAYER)
        for rows in (1, 2, 3, 8, 48, 150, 512)
    ),
    *(
        builtin("gemm", f"odd and fused, {rows} rows", product, rows, 2 * 35, 75, *_ALL, **_LAYER)
        for rows in (1, 20, 70, 520)
    ),
    *(
        builtin("gemm", f"float32 norm, {rows} rows", float32_norms, product, rows, 2 * 96, 576, *_ALL, **_LAYER)
        for rows in (1, 3, 12, 70)
    ),
    *(builtin("gemm", f"residual, {rows} rows", product, rows, 192, 1536, "residual") for rows in (1, 16, 640)),
    builtin("gemm", "residual, long K, 300 rows", product, (3, 100), 24, 4_104, "residual"),
    *(
        builtin("gemm", f"ragged tiles, {rows} x {n} x {k}", product, rows, n, k, *_ALL, **_LAYER)
        for rows, n, k in (
            (1, 2 * 2_203, 136),
            (1, 2 * 35, 9_224),
            (2, 2 * 35, 4_616),
            (3, 2 * 35, 4_616),
            (11, 70, 40),
        )
    ),
    *(builtin("gemm", f"transposed weight, {rows} rows", _transposed_weight, rows) for rows in (1, 6, 90)),
    *(builtin("gemm", f"weight rows {width} apart", _weight_window, width) for width in (90, 91)),
    builtin("gemm", "transposed weight, odd and gated", _transposed_and_gated),
    *(builtin("gemm", f"norm beyond float16, {rows} rows", _large_activations, rows) for rows in (1, 6, 90)),
    *(builtin("gemm", f"no TF32, {rows} rows", _counting, rows, exact=True, dtypes=_FLOAT32) for rows in (1, 16, 512)),
    builtin("gemm.out", "everything fused", product, (2, 3), 34, 19, *_ALL, "out", activation="gelu", gated=True),
    builtin("gemm.out", "512 x 256 x 512", product, 512, 256, 512, "out"),
    builtin("gemm.out", "into padded rows", _out_window, slice(3, 27)),
    builtin("gemm.out", "into every other column", _out_window, slice(1, 49, 2)),
    builtin("gemm.out", "into x", _out_is, "x", 5),
    builtin("gemm.out", "into residual", _out_is, "residual", 5),
]
