"""Activation functions."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": F.sigmoid,
}


def gelu(x: Tensor) -> Tensor:
    """The exact GELU, `x * Phi(x)`."""
    return _gelu(x)


def softcap(x: Tensor, limit: float) -> Tensor:
    """`limit * tanh(x / limit)`."""
    return _softcap(x, limit)


def gated_activation(x: Tensor, activation: str = "silu", up: Tensor | None = None) -> Tensor:
    """`activation(first half) * second half`, halving the last dimension. With `up`, `activation(x) * up`."""
    return _gated_activation(x, activation, up)


def gated_activation_reference(x: Tensor, activation: str, up: Tensor | None = None) -> Tensor:
    if up is None:
        half = x.shape[-1] // 2
        x, up = x[..., :half], x[..., half:]
    return ACTIVATIONS[activation](x) * up


def _check_gelu(x: Tensor) -> Tensor:
    checks.dtype_in("x", x, checks.FLOATS)
    return x.new_empty(x.shape)


def _check_softcap(x: Tensor, limit: float) -> Tensor:
    checks.require(1e-30 <= limit <= 1e30, "limit", "be from 1e-30 to 1e30", limit)
    return _check_gelu(x)


def _check_gated_activation(x: Tensor, activation: str, up: Tensor | None) -> Tensor:
    checks.float_rows("x", x)
    checks.one_of("activation", activation, ACTIVATIONS)
    checks.tensor("up", up, x.shape, x.dtype)
    if up is not None:
        return x.new_empty(x.shape)
    checks.require(x.shape[-1] % 2 == 0, "x", "have an even last dimension", x.shape)
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


_gelu = define("gelu(Tensor x) -> Tensor", _check_gelu, F.gelu, {"x": layout.rows}, differentiable=True)
_softcap = define(
    "softcap(Tensor x, float limit) -> Tensor",
    _check_softcap,
    lambda x, limit: (x / limit).tanh() * limit,
    {"x": layout.rows},
    differentiable=True,
)
_gated_activation = define(
    'gated_activation(Tensor x, str activation="silu", Tensor? up=None) -> Tensor',
    _check_gated_activation,
    gated_activation_reference,
    {"x": layout.rows, "up": layout.rows},
    differentiable=True,
)
