from typing import Any

import torch
from torch import Tensor

from torch_ferrum.quant import ggml
from torch_ferrum.quant.layout import BLOCK, Layout
from torch_ferrum.quant.packing import Unpacked
from torch_ferrum.testing.case import Arguments, Draw, builtin
from torch_ferrum.testing.cases import gemm, movement
from torch_ferrum.testing.cases.norm import float32_norms

_ALIKE = ("IQ1_M", "IQ2_S", "IQ3_S")
"""The kernels read them as they do another type, at most with another table."""
LAYOUTS = [
    *(str(ggml.block_type(name, 512).layout) for name in ggml.TYPES if name not in _ALIKE),
    *("int4-g128-f16", "uint4-g64-f32", "int8-g256-f32", "uint8-g128-f32", "fp8-g128-f32", "int6-g64-f16"),
]


def packed(draw: Draw, name: str, n: int, k: int) -> Tensor:
    """A weight with every code in it, whose rows have a norm near 1."""
    layout = Layout.parse(name)
    codes = draw.integers(n, k, high=1 << layout.bits, dtype=torch.uint8)
    spread = (100 if layout.kind == "fp" else max(layout.levels, default=layout.middle) / 2) * k**0.5
    if layout.kind == "fp":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    scales = (
        draw.uniform(n, k // layout.group, layout.terms, low=0.5, high=1.5).half().float()
        / 2 ** int(spread).bit_length()
    )
    scales[..., 1:] *= -layout.middle
    scales[1::3] *= -1
    factors = None
    if layout.factors == "e8m0":
        factors = (draw.integers(n, k // BLOCK, 1, low=127, high=130) - int(spread).bit_length()).char()
    elif layout.factors == "e4m3":
        factors = draw.integers(n, k // layout.subgroup, 1, high=0x7F, dtype=torch.int8)
        scales /= 128
    elif layout.subgroup:
        low, high = (8, 64) if layout.terms == 2 else (-128, 128)
        factors = draw.integers(n, k // layout.subgroup, layout.terms, low=low, high=high, dtype=torch.int8)
        scales /= 32
    return Unpacked(layout, codes, scales[..., : layout.scales].to(layout.scale_dtype), factors).pack()


def product(
    draw: Draw, layout: str, rows: int | tuple[int, ...], n: int, k: int, *extras: str, **options: Any
) -> Arguments:
    """Each block of x already lies on 256 even steps, after the norm too, so the usual limits on the error hold."""
    arguments = gemm.product(draw, rows, n, k, *extras, **options)
    blocks = (*arguments["x"].shape[:-1], k // BLOCK)
    steps = 2 * draw.integers(*blocks, BLOCK, low=-128, high=128) + 1
    ends = torch.arange(k).view(-1, BLOCK) % BLOCK - draw.integers(k // BLOCK, 1, high=BLOCK - 1)
    steps = steps.masked_fill(ends == 0, 255).masked_fill(ends == 1, -255)
    x = steps * 2.0 ** draw.integers(*blocks, 1, low=-9, high=-6)
    if "norm_weight" in arguments:
        signs = (2 * draw.integers(k // BLOCK, BLOCK, high=2) - 1).masked_fill((ends == 0) | (ends == 1), 1)
        arguments["norm_weight"] = (
            (signs * 2.0 ** draw.integers(k // BLOCK, 1, low=-1, high=2)).flatten().to(draw.dtype)
        )
    weight = {"weight": packed(draw, layout, n, k), "layout": layout, "out_features": n}
    return arguments | weight | {"x": x.flatten(-2).to(draw.dtype)}


def eight_bit(
    draw: Draw, layout: str, activations: str, rows: int, n: int, k: int, *extras: str, **options: Any
) -> Arguments:
    """After the norm, each row of x is already a scale times levels of that format, the highest among them.

    Each block is 16 even steps, so `product`'s rounding leaves it as it is too.
    """
    arguments = product(draw, layout, rows, n, k, *extras, **options)
    steps, ends = draw.integers(rows, k // BLOCK, BLOCK, high=16), draw.permutation(BLOCK)[:2]
    steps[..., ends] = torch.tensor([0, 15])
    levels = (steps - 8) * 2.0 ** draw.integers(rows, k // BLOCK, 1, low=2, high=6 if activations == "fp8" else 4)
    highest = torch.arange(rows), draw.integers(rows, high=k // BLOCK)
    levels[highest] = (steps[highest] - 1) * 32.0 if activations == "fp8" else steps[highest] + 112.0
    scales = (2 * draw.integers(rows, 1, high=2) - 1) * 2.0 ** draw.integers(rows, 1, low=-8, high=-5)
    x = levels.flatten(1) * scales / arguments.get("norm_weight", 1)
    return arguments | {"x": x.to(draw.dtype), "activations": activations}


def lookup(draw: Draw, layout: str, rows: int, width: int, *shape: int, **options: Any) -> Arguments:
    table = {"table": packed(draw, layout, rows, width), "layout": layout, "table_rows": rows, "dtype": draw.dtype}
    return movement.lookup(draw, rows, 0, *shape, **options) | table


def _off_centre(draw: Draw, rows: int) -> Arguments:
    """Blocks of one sign, a constant block and a block of zeros."""
    arguments = product(draw, "uint4-g32-f16", rows, 24, 128)
    x = arguments["x"]
    x[:, :32], x[:, 32:64], x[:, 64:96] = draw.integers(rows, 32, high=256) / 64, 1.5, 0
    x[:, 3], x[:, 17] = 0, 255 / 64
    return arguments


def _large_activations(draw: Draw, rows: int) -> Arguments:
    """x squared, and x times the norm's weight, both overflow float16."""
    arguments = product(draw, _Q4, rows, 48, 128, "norm_weight")
    return arguments | {"x": arguments["x"] * 2**14, "norm_weight": arguments["norm_weight"] * 8}


def _out_window(draw: Draw, rows: int) -> Arguments:
    return product(draw, _Q4, rows, 24, 64) | {"out": draw.normal(rows, 60)[:, 3:27]}


def _out_is_residual(draw: Draw) -> Arguments:
    arguments = product(draw, _Q4, 5, 96, 96, "residual")
    return arguments | {"out": arguments["residual"]}


_Q4, _Q4_K = "int4-g32-f16", "uint4-g256-f16-s32"
_FP8, _MXFP4 = "fp8-g256-f32", "mxfp4-g32-s32"
EIGHT_BIT = [
    *((layout, "fp8") for layout in (_FP8, "fp8-g128-f32", "int4-g128-f16")),
    *((layout, "int8") for layout in ("int8-g256-f32", "int4-g128-f16")),
]
"""Layouts, and the activations with which 8-bit tensor cores can multiply them."""
_ALL = ("bias", "residual", "norm_weight")
_LAYER: Arguments = {"activation": "silu", "gated": True, "eps": 1e-5, "constant_weight": True}
_GEMM, _OUT, _LOOKUP = "quantized_gemm", "quantized_gemm.out", "quantized_embedding_lookup"

CASES = [
    builtin(_GEMM, "everything fused", product, _Q4, (2, 3), 32, 64, *_ALL, activation="gelu", gated=True, eps=0.5),
    builtin(_GEMM, "vector", product, _Q4, (), 17, 32),
    *(builtin(_GEMM, f"{name}, {rows} rows", product, name, rows, 21, 512) for name in LAYOUTS for rows in (1, 7, 37)),
    *(builtin(_GEMM, f"{rows} x 67 x 96", product, _Q4, rows, 67, 96, "bias") for rows in (1, 2, 3, 4, 5, 33, 130)),
    *(builtin(_GEMM, f"{_MXFP4}, {rows} rows", product, _MXFP4, rows, 35, 352) for rows in (1, 7, 37)),
    builtin(_GEMM, "515 x 259 x 576", product, _Q4, 515, 259, 576, "bias"),
    *(
        builtin(_GEMM, f"long K, {rows} rows", product, _Q4_K, rows, 40, 14_336, "bias", "residual")
        for rows in (1, 7, 40)
    ),
    *(builtin(_GEMM, f"wide N, {rows} rows", product, _Q4, rows, 16_411, 64) for rows in (1, 9)),
    *(
        builtin(_GEMM, f"norm and gate, {rows} rows", product, _Q4, rows, 2 * 176, 576, *_ALL, **_LAYER)
        for rows in (1, 16, 64, 100, 400)
    ),
    *(
        builtin(_GEMM, f"float32 norm, {rows} rows", float32_norms, product, _Q4, rows, 32, 576, *_ALL)
        for rows in (1, 6)
    ),
    *(builtin(_GEMM, f"off-centre blocks, {rows} rows", _off_centre, rows) for rows in (1, 6)),
    *(builtin(_GEMM, f"norm beyond float16, {rows} rows", _large_activations, rows) for rows in (1, 6)),
    *(builtin(_GEMM, f"{name} by {kind}", eight_bit, name, kind, 300, 75, 512, "bias") for name, kind in EIGHT_BIT),
    *(
        builtin(_GEMM, f"fp8 norm and gate, {rows} rows", eight_bit, _FP8, "fp8", rows, 2 * 176, 768, *_ALL, **_LAYER)
        for rows in (13, 100)
    ),
    builtin(_GEMM, "fp8 long K", eight_bit, _FP8, "fp8", 40, 40, 14_336, "residual"),
    builtin(_OUT, "everything fused", product, _Q4, (2, 3), 32, 64, *_ALL, "out", activation="gelu", gated=True),
    *(builtin(_OUT, f"into padded rows, {rows} rows", _out_window, rows) for rows in (1, 5, 400)),
    builtin(_OUT, "into residual", _out_is_residual),
    builtin(_LOOKUP, "a few rows", lookup, _Q4, 50, 96, 2, 5, exact=True),
    builtin(_LOOKUP, "one int32 id", lookup, _Q4, 20, 576, index=torch.int32, exact=True),
    *(builtin(_LOOKUP, name, lookup, name, 21, 512, 9, exact=True) for name in LAYOUTS),
]
