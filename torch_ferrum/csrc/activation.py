"""Activation functions."""

from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "clamped_swiglu")
"""In the order of activation.h."""


def gelu(out: Spec, x: Spec) -> Launch:
    if x.matrix() == out.matrix():
        out = x = Spec.dense((1, x.numel), x.dtype, x.device)  # short rows would waste lanes
    return native.launch("gelu", out.matrix(), x.matrix())


def softcap(out: Spec, x: Spec, limit: float) -> Launch:
    return native.launch("softcap", out.matrix(), x.matrix(), float(limit))


def gated_activation(out: Spec, x: Spec, activation: str, up: Spec | None) -> Launch:
    return native.launch("gated_activation", out.matrix(), x.matrix(), native.matrix(up), ACTIVATIONS.index(activation))
