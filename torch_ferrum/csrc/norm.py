"""Normalizations over the last dimension."""

from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def rms_norm(out: Spec, x: Spec, weight: Spec | None, eps: float) -> Launch:
    return native.launch("rms_norm", out.matrix(), x.matrix(), weight, float(eps))


def fused_add_rms_norm(out: Spec, total: Spec, x: Spec, residual: Spec, weight: Spec | None, eps: float) -> Launch:
    return native.launch("fused_add_rms_norm", *map(Spec.matrix, (out, total, x, residual)), weight, float(eps))


def rms_norm_add(out: Spec, x: Spec, residual: Spec, weight: Spec | None, eps: float, scale: Spec | None) -> Launch:
    return native.launch("rms_norm_add", *map(Spec.matrix, (out, x, residual)), weight, scale, float(eps))


def gated_rms_norm(out: Spec, x: Spec, gate: Spec, weight: Spec, eps: float, activation: str) -> Launch:
    settings = (float(eps), ACTIVATIONS.index(activation))
    return native.launch("gated_rms_norm", *map(Spec.matrix, (out, x, gate)), weight, *settings)


def layer_norm(out: Spec, x: Spec, weight: Spec | None, bias: Spec | None, eps: float) -> Launch:
    return native.launch("layer_norm", out.matrix(), x.matrix(), weight, bias, float(eps))


def logsumexp(out: Spec, x: Spec) -> Launch:
    return native.launch("logsumexp", native.flat(out), x.matrix(), dtype=x.dtype)


def softmax(out: Spec, x: Spec) -> Launch:
    return native.launch("softmax", out.matrix(), x.matrix())
