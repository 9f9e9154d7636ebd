"""Products with packed weights, and lookups in them."""

import functools

import torch

from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Candidates, Launch, Spec, bucket
from torch_ferrum.quant.codebooks import FACTORS, table_words
from torch_ferrum.quant.layout import Layout

_KINDS = ("int", "uint", "fp")
_SMALL_BLOCK, _MEDIUM_BLOCK, _LARGE_BLOCK = _BLOCK_ROWS = (48, 96, 192)
_LARGE_BLOCK_K = 2048
"""Up to this K, the default is the large block of rows; a longer one would take too much of the cache."""


def layout_fields(name: str | None) -> tuple[int, ...]:
    """The `Format` of layout.h. None stands for floats."""
    layout = Layout.parse(name) if name else Layout("int", 0, 0)
    kind = len(_KINDS) if layout.codebook else _KINDS.index(layout.kind)
    sizes = (layout.bits, layout.group, layout.scale_bits, layout.subgroup)
    return kind, *sizes, FACTORS.index(layout.factors), *table_words(layout.levels, "q"), native.uses_extension()


def quantized_gemm(
    out: Spec,
    x: Spec,
    weight: Spec,
    layout: str,
    out_features: int,
    bias: Spec | None,
    activation: str,
    residual: Spec | None,
    gated: bool,
    norm_weight: Spec | None,
    eps: float,
    constant_weight: bool,
    activations: str,
) -> Launch | Candidates:
    tensors = (out.matrix(), x.matrix(), weight, bias, native.matrix(residual), norm_weight)
    settings = (*layout_fields(layout), ACTIVATIONS.index(activation), gated, float(eps))
    plan = functools.partial(native.launch, "quantized_gemm", *tensors, *settings)
    rows, k = x.matrix().shape
    if rows <= _SMALL_BLOCK:
        return plan(_SMALL_BLOCK)
    options = {f"blocks of {size} rows": functools.partial(plan, size) for size in _BLOCK_ROWS}
    default = f"blocks of {_LARGE_BLOCK if k <= _LARGE_BLOCK_K else _MEDIUM_BLOCK} rows"
    problem = f"{bucket(rows)}x{out_features}x{k} {str(x.dtype).removeprefix('torch.')} {layout}"
    return Candidates(f"{problem} gated" if gated else problem, options, default, fallback=default)


def quantized_embedding_lookup(
    out: Spec, table: Spec, layout: str, table_rows: int, ids: Spec, dtype: torch.dtype | None
) -> Launch:
    tensors = (out.matrix(), table, native.flat(ids))
    return native.launch("quantized_embedding_lookup", *tensors, *layout_fields(layout), table_rows)
