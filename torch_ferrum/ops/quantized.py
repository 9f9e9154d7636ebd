"""Ops on packed weights. `quant/layout.py` describes how they lie in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks
from torch_ferrum.ops.gemm import gemm_reference, output_shape
from torch_ferrum.ops.layout import records, rows
from torch_ferrum.ops.registry import define, define_with_out
from torch_ferrum.quant.layout import TILE, Layout
from torch_ferrum.quant.packing import unpack
from torch_ferrum.quant.rounding import ACTIVATION_FORMATS


def quantized_gemm(
    x: Tensor,
    weight: Tensor,
    layout: str,
    out_features: int,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
    gated: bool = False,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    constant_weight: bool = False,
    activations: str = "float",
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`gemm` with a weight of `out_features` rows, packed in `layout`. When gated, they must be a multiple of 32.

    For integer weights, each block of 32 values of x may be rounded, after the norm, to 256 or more even steps that
    span it. With `activations` of "fp8" or "int8", each row may instead be rounded to that format, with one scale, as
    `quant.rounding.round_activations` does. An infinity in x may then give NaN.
    """
    args = (x, weight, layout, out_features, bias, activation, residual, gated, norm_weight, eps, constant_weight)
    if out is None:
        return _gemm(*args, activations)
    _gemm_out(*args, activations, out=out)
    return out


def quantized_embedding_lookup(
    table: Tensor, layout: str, table_rows: int, ids: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """`embedding_lookup` in a table packed in `layout`. Rows are rounded once, to `dtype` or else float32."""
    return _lookup(table, layout, table_rows, ids, dtype)


def _gemm_reference(x: Tensor, weight: Tensor, layout: str, out_features: int, *options: Any) -> Tensor:
    """Rounds nothing, so it is the result for every x that the allowed roundings leave as it is."""
    return gemm_reference(x, unpack(weight, Layout.parse(layout), out_features).dequantize().to(x.dtype), *options[:-1])


def _lookup_reference(table: Tensor, layout: str, table_rows: int, ids: Tensor, dtype: torch.dtype | None) -> Tensor:
    return F.embedding(ids, unpack(table, Layout.parse(layout), table_rows).dequantize()).to(dtype or torch.float32)


def _packed_width(name: str, packed: Tensor, layout: str, rows_name: str, count: int) -> int:
    """Checks a packed weight of `count` rows, and returns the number of its columns."""
    parsed = Layout.parse(layout)
    checks.require(count >= 0, rows_name, "not be negative", count)
    tiles, _, record_bytes = parsed.shape(count, 0)
    checks.tensor(name, packed, (tiles, "groups", record_bytes), torch.uint8)
    checks.require(packed.shape[1] > 0, name, "have at least one group of columns", packed.shape)
    return packed.shape[1] * parsed.group


def _output_shape(x: Tensor, weight: Tensor, layout: str, out_features: int, *options: Any) -> tuple[int, ...]:
    *steps, activations = options
    checks.one_of("activations", activations, ACTIVATION_FORMATS)
    checks.float_rows("x", x)
    k, gated = _packed_width("weight", weight, layout, "out_features", out_features), steps[3]
    checks.require(x.shape[-1] == k, "x", f"have the weight's {k} columns", x.shape)
    whole_tiles = not gated or out_features % (2 * TILE) == 0
    checks.require(whole_tiles, "out_features", f"be a multiple of {2 * TILE} when gated", out_features)
    return output_shape(x, x.new_empty(()).expand(out_features, k), *steps)


def _check_lookup(table: Tensor, layout: str, table_rows: int, ids: Tensor, dtype: torch.dtype | None) -> Tensor:
    width = _packed_width("table", table, layout, "table_rows", table_rows)
    checks.dtype_in("ids", ids, checks.INDICES)
    checks.require(dtype is None or dtype in checks.FLOATS, "dtype", "be float32, float16 or bfloat16", dtype)
    return table.new_empty((*ids.shape, width), dtype=dtype or torch.float32)


_ARGUMENTS = (
    'Tensor x, Tensor weight, str layout, SymInt out_features, Tensor? bias=None, str activation="none", '
    "Tensor? residual=None, bool gated=False, Tensor? norm_weight=None, float eps=1e-6, bool constant_weight=False, "
    'str activations="float"'
)
_LAYOUTS = {"x": rows, "weight": records, "residual": rows, "out": rows}
_gemm, _gemm_out = define_with_out("quantized_gemm", _ARGUMENTS, _output_shape, _gemm_reference, _LAYOUTS)
_lookup = define(
    "quantized_embedding_lookup(Tensor table, str layout, SymInt table_rows, Tensor ids, ScalarType? dtype=None) "
    "-> Tensor",
    _check_lookup,
    _lookup_reference,
    {"table": records},
)
