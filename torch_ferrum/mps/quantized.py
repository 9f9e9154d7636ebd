"""Ops on packed weights."""

import functools
from typing import Any

from torch_ferrum.launch import Candidates, Launch, Spec
from torch_ferrum.mps.gemm import Problem, candidates
from torch_ferrum.mps.kernel import LANES, QUAD, TYPE_NAMES, Grid, Kernel, divide_up, is_wide
from torch_ferrum.quant.layout import TILE, Layout


def _shader_type(name: str) -> str:
    layout = Layout.parse(name)
    scale = TYPE_NAMES[layout.scale_dtype]
    return f"Packed<Kind::is_{layout.kind}, {layout.bits}, {layout.group}, {scale}, {layout.subgroup}>"


def _vectors(weights: str, problem: Problem, together: int, simdgroups: int) -> Launch:
    rows, columns = problem.out.matrix().shape
    grid = Grid.of_groups(simdgroups * LANES, divide_up(columns, TILE), divide_up(rows, together))
    return Kernel("quantized.multiply_records", (problem.x.dtype, weights, together), grid, **problem.settings())


def quantized_gemm(out: Spec, x: Spec, weight: Spec, layout: str, out_features: int, *steps: Any) -> Candidates:
    problem, weights = Problem(out, x, weight, *steps[:-1]), _shader_type(layout)
    return candidates(f"{layout} {problem.name()}", problem, "quantized", weights, functools.partial(_vectors, weights))


def quantized_embedding_lookup(out: Spec, table: Spec, layout: str, table_rows: int, ids: Spec, dtype: Any) -> Launch:
    width = out.shape[-1]
    return Kernel(
        "quantized.look_up_packed_rows",
        (out.dtype, _shader_type(layout)),
        Grid.of_threads(width // QUAD, ids.numel),
        table_strides=table.strides[:2],
        width=width,
        table_rows=table_rows,
        wide_ids=is_wide(ids),
    )
