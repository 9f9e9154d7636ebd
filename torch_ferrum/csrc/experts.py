"""Mixtures of experts."""

from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.gemm import best_tiling
from torch_ferrum.csrc.quantized import layout_fields
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec


def top_k_softmax(weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool) -> Launch:
    return native.launch("top_k_softmax", weights, ids, logits, renormalize, dtype=logits.dtype)


def mixture_of_experts(
    out: Spec,
    x: Spec,
    ids: Spec,
    weights: Spec,
    gate_up: Spec,
    down: Spec,
    activation: str,
    residual: Spec | None,
    norm_weight: Spec | None,
    eps: float,
    *layouts: str | None,
) -> Launch:
    tensors = (out, x, ids, weights, gate_up, down, residual, norm_weight)
    fields = [field for name in layouts for field in layout_fields(name)]
    settings = (ACTIVATIONS.index(activation), float(eps), *best_tiling(x.dtype))
    return native.launch("mixture_of_experts", *tensors, *fields, *settings)
