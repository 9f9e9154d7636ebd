"""Mixtures of experts."""

from typing import Any

from torch_ferrum.csrc.activation import ACTIVATIONS
from torch_ferrum.csrc.gemm import best_tiling
from torch_ferrum.csrc.quantized import layout_fields
from torch_ferrum.csrc.runtime import native
from torch_ferrum.launch import Launch, Spec
from torch_ferrum.mixture import MixtureCall


def top_k_softmax(
    weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool, expert_scales: Spec | None
) -> Launch:
    return native.launch("top_k_softmax", weights, ids, logits, expert_scales, renormalize, dtype=logits.dtype)


def top_k_sigmoid(weights: Spec, ids: Spec, logits: Spec, top_k: int, renormalize: bool, *options: Any) -> Launch:
    bias, groups, top_groups, scale = options
    settings = (renormalize, groups, top_groups, float(scale))
    return native.launch("top_k_sigmoid", weights, ids, logits, bias, *settings, dtype=logits.dtype)


def mixture_of_experts(out: Spec, *arguments: Any) -> Launch:
    call = MixtureCall(*arguments)
    tensors = (out, call.x, call.ids, call.weights, call.gate_up, call.down, call.residual, call.norm_weight)
    extras = (call.gate_up_bias, call.down_bias, call.gate_up_order, call.up, call.up_bias, call.up_order)
    layouts = (call.gate_up_layout, call.down_layout, call.up_layout)
    fields = [field for name in layouts for field in layout_fields(name)]
    settings = (ACTIVATIONS.index(call.activation), *map(float, (call.alpha, call.limit, call.eps)))
    return native.launch("mixture_of_experts", *tensors, *extras, *fields, *settings, *best_tiling(out.dtype))
