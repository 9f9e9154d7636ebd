"""Normalizations over the last dimension."""

from typing import Any

from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mps.activation import ACTIVATIONS
from torch_ferrum.mps.runtime.launcher import Grid, Shader, divide_up, in_quads, is_float32, row_stride, team_size

_ELEMENTS_PER_THREAD = 16


def _by_rows(name: str, x: Spec, **values: Any) -> Launch:
    rows, width = x.matrix().shape
    grid = Grid.of_groups(team_size(divide_up(width, _ELEMENTS_PER_THREAD)), y=rows)
    return Shader(f"norm.{name}", (x.dtype,), grid, width=width, x_stride=row_stride(x), **values)


def _norm(x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None, eps: float, centered: bool) -> Launch:
    return _by_rows(
        "normalize_rows",
        x,
        residual_stride=row_stride(residual),
        eps=eps,
        centered=centered,
        has_residual=residual is not None,
        has_weight=weight is not None,
        float_weight=is_float32(weight),
        has_bias=bias is not None,
        aligned=in_quads(x, residual, weight, bias),
    )


def rms_norm(out: Spec, x: Spec, weight: Spec | None, eps: float) -> Launch:
    norm = _norm(x, None, weight, None, eps, centered=False)
    return lambda out, x, weight: norm(out, None, x, None, weight, None)


def fused_add_rms_norm(out: Spec, total: Spec, x: Spec, residual: Spec, weight: Spec | None, eps: float) -> Launch:
    norm = _norm(x, residual, weight, None, eps, centered=False)
    return lambda *tensors: norm(*tensors, None)


def rms_norm_add(out: Spec, x: Spec, residual: Spec, weight: Spec | None, eps: float, scale: Spec | None) -> Launch:
    optional = {"has_weight": weight is not None, "float_weight": is_float32(weight), "has_scale": scale is not None}
    layout = {"residual_stride": row_stride(residual), "aligned": in_quads(x, residual, weight)}
    return _by_rows("normalize_and_add", x, eps=eps, **optional, **layout)


def gated_rms_norm(out: Spec, x: Spec, gate: Spec, weight: Spec, eps: float, activation: str) -> Launch:
    (rows, width), size = x.matrix().shape, weight.numel
    return Shader(
        "norm.normalize_gated_heads",
        (x.dtype,),
        Grid.of_groups(team_size(divide_up(size, _ELEMENTS_PER_THREAD)), width // size, rows),
        size=size,
        heads=width // size,
        x_stride=row_stride(x),
        gate_stride=row_stride(gate),
        activation=ACTIVATIONS.index(activation),
        eps=eps,
        aligned=in_quads(x, gate, weight),
    )


def layer_norm(out: Spec, x: Spec, weight: Spec | None, bias: Spec | None, eps: float) -> Launch:
    norm = _norm(x, None, weight, bias, eps, centered=True)
    return lambda out, x, weight, bias: norm(out, None, x, None, weight, bias)


def logsumexp(out: Spec, x: Spec) -> Launch:
    return _by_rows("logsumexp_rows", x, aligned=in_quads(x))


def softmax(out: Spec, x: Spec) -> Launch:
    return _by_rows("softmax_rows", x, aligned=in_quads(x))
