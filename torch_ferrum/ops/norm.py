"""Normalizations over the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.ops.op import Op
from torch_ferrum.ops.registry import define


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`. Here and wherever an op fuses it in, the weight may be float32."""
    return _rms_norm(x, weight, eps)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, weight, eps)` and `x + residual`."""
    return _fused_add_rms_norm(x, residual, weight, eps)


def rms_norm_add(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float = 1e-6, scale: Tensor | None = None
) -> Tensor:
    """`(rms_norm(x, weight, eps) + residual) * scale`, for models with a norm after each block. `scale` is `[1]`."""
    return _rms_norm_add(x, residual, weight, eps, scale)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, activation: str = "silu") -> Tensor:
    """`rms_norm(x, weight, eps) * activation(gate)`, where each run of `len(weight)` columns is normed on its own."""
    return _gated_rms_norm(x, gate, weight, eps, activation)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""
    return _layer_norm(x, weight, bias, eps)


def softmax(x: Tensor) -> Tensor:
    """`exp(x) / sum(exp(x))`. As in torch, a row that is all `-inf` gives NaN."""
    return _softmax(x)


def logsumexp(x: Tensor) -> Tensor:
    """`log(sum(exp(x)))` over the last dimension, in float32. Subtracted from a logit, it gives a log-probability."""
    return _logsumexp(x)


def rms_norm_reference(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = x if weight is None else x.to(weight.dtype)
    return F.rms_norm(wide, x.shape[-1:], weight, eps).to(x.dtype)


def _fused_add_rms_norm_reference(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    total = x + residual
    return rms_norm_reference(total, weight, eps), total


def _rms_norm_add_reference(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, scale: Tensor | None
) -> Tensor:
    total = rms_norm_reference(x, weight, eps) + residual
    return total if scale is None else total * scale


def _gated_rms_norm_reference(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    heads = x.unflatten(-1, (x.shape[-1] // weight.shape[0], weight.shape[0]))
    return rms_norm_reference(heads, weight, eps).flatten(-2) * ACTIVATIONS[activation](gate)


def _layer_norm_reference(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _check_softmax(x: Tensor) -> Tensor:
    checks.float_rows("x", x)
    return x.new_empty(x.shape)


def _logsumexp_reference(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).logsumexp(-1)


def _check_logsumexp(x: Tensor) -> Tensor:
    checks.float_rows("x", x)
    checks.require(x.shape[-1] > 0, "x", "have a last dimension of at least 1", x.shape)
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    checks.float_rows("x", x)
    checks.tensor("weight", weight, x.shape[-1:], x.dtype)
    checks.tensor("bias", bias, x.shape[-1:], x.dtype)
    checks.epsilon(eps)
    return x.new_empty(x.shape)


def _check_layer_norm_of_sum(x: Tensor, residual: Tensor, *others: Any) -> Tensor:
    checks.tensor("residual", residual, x.shape, x.dtype)
    return _check_layer_norm(x, *others)


def _check_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = _check_layer_norm(x, None, None, eps)
    checks.norm_weight("weight", weight, x)
    return normed


def _check_fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    normed = _check_rms_norm(x, weight, eps)
    checks.tensor("residual", residual, x.shape, x.dtype)
    return normed, x.new_empty(x.shape)


def _check_rms_norm_add(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, scale: Tensor | None) -> Tensor:
    total = _check_rms_norm(x, weight, eps)
    checks.tensor("residual", residual, x.shape, x.dtype)
    checks.tensor("scale", scale, (1,), x.dtype)
    return total


def _check_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    checks.one_of("activation", activation, ACTIVATIONS)
    normed = _check_rms_norm(x, None, eps)
    checks.tensor("gate", gate, x.shape, x.dtype)
    checks.tensor("weight", weight, ("head size",), x.dtype)
    divides = weight.shape[0] > 0 and x.shape[-1] % weight.shape[0] == 0
    checks.require(divides, "weight", f"have a length that divides the {x.shape[-1]} columns of x", weight.shape)
    return normed


_LAYOUTS = {"x": layout.rows, "residual": layout.rows, "gate": layout.rows}
_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, float eps=1e-6) -> Tensor",
    _check_rms_norm,
    rms_norm_reference,
    _LAYOUTS,
    differentiable=True,
)
_fused_add_rms_norm = define(
    "fused_add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps=1e-6) -> (Tensor, Tensor)",
    _check_fused_add_rms_norm,
    _fused_add_rms_norm_reference,
    _LAYOUTS,
    differentiable=True,
)
_rms_norm_add = define(
    "rms_norm_add(Tensor x, Tensor residual, Tensor? weight, float eps=1e-6, Tensor? scale=None) -> Tensor",
    _check_rms_norm_add,
    _rms_norm_add_reference,
    _LAYOUTS,
    differentiable=True,
)
_gated_rms_norm = define(
    'gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps=1e-6, str activation="silu") -> Tensor',
    _check_gated_rms_norm,
    _gated_rms_norm_reference,
    _LAYOUTS,
    differentiable=True,
)
_layer_norm = define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps=1e-5) -> Tensor",
    _check_layer_norm,
    _layer_norm_reference,
    _LAYOUTS,
    differentiable=True,
)
_logsumexp = define(
    "logsumexp(Tensor x) -> Tensor", _check_logsumexp, _logsumexp_reference, _LAYOUTS, differentiable=True
)
_softmax = define("softmax(Tensor x) -> Tensor", _check_softmax, lambda x: x.softmax(-1), _LAYOUTS, differentiable=True)

LAYER_NORM_OF_SUM = Op(
    "layer_norm_of_sum(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    _check_layer_norm_of_sum,
    lambda x, residual, *others: _layer_norm_reference(x + residual, *others),
    _LAYOUTS,
    handles_overlap=False,
)
"""It only saves time, so a back end need not have it."""
