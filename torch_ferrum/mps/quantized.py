"""Ops on packed weights."""

from typing import Any

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.mps.gemm import candidates
from torch_ferrum.mps.product import Product, packed_type
from torch_ferrum.mps.runtime.launcher import QUAD, Grid, Shader, is_wide


def quantized_gemm(out: Spec, x: Spec, weight: Spec, layout: str, out_features: int, *steps: Any) -> Candidates:
    return candidates(Product(out, x, weight, *steps[:-2])._replace(layout=layout))


def quantized_embedding_lookup(out: Spec, table: Spec, layout: str, table_rows: int, ids: Spec, dtype: Any) -> Launch:
    width = out.shape[-1]
    return Shader(
        "quantized.look_up_packed_rows",
        (out.dtype, packed_type(layout)),
        Grid.of_threads(width // QUAD, ids.numel),
        table_strides=table.strides[:2],
        width=width,
        table_rows=table_rows,
        wide_ids=is_wide(ids),
    )
