"""Mixtures of experts: the choice of each token's experts, and their weighted sum."""

import torch
from torch import Tensor

from torch_ferrum.launch import Spec
from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.activation import ACTIVATIONS, gated_activation_reference
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import define
from torch_ferrum.quant.layout import TILE, Layout, gated_width
from torch_ferrum.quant.packing import unpack

MAX_EXPERTS = 4096


def top_k_softmax(logits: Tensor, top_k: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The `top_k` largest entries of `softmax(logits [tokens, experts])` in float32, and their int32 indices.

    The largest comes first, and the lowest index on ties. With `renormalize`, each row sums to 1. A row whose softmax
    is NaN gets weights of 0 and ids of -1.
    """
    return _top_k_softmax(logits, top_k, renormalize)


def mixture_of_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str = "silu",
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    gate_up_layout: str | None = None,
    down_layout: str | None = None,
) -> Tensor:
    """Sends each row of `x [tokens, width]` through the gated MLPs `ids [tokens, top_k]`, and sums with `weights`.

    `gate_up [experts, 2 * inner, width]` stacks each gate projection on its up projection, and `down` is
    `[experts, width, inner]`. Either may instead stack weights packed in a layout; see `quantized_gemm`. An id that
    names no expert adds nothing, whatever its weight. `residual`, `norm_weight` and `eps` are as in `gemm`.
    """
    return _mixture(x, ids, weights, gate_up, down, activation, residual, norm_weight, eps, gate_up_layout, down_layout)


def _top_k_reference(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    weights = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return weights.nan_to_num(0), ids.masked_fill(weights.isnan(), -1).int()


def _mixture_reference(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    gate_up_layout: str | None,
    down_layout: str | None,
) -> Tensor:
    def times(rows: Tensor, weight: Tensor, name: str | None) -> Tensor:
        matrix = weight if name is None else unpack(weight, Layout.parse(name), len(weight) * TILE).dequantize()
        return rows @ matrix.to(x.dtype).T

    normed = x if norm_weight is None else rms_norm_reference(x, norm_weight, eps)
    parts = x.new_zeros((*ids.shape, x.shape[1]))
    for expert in set(ids.flatten().tolist()) & set(range(len(down))):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        hidden = gated_activation_reference(times(normed[token], gate_up[expert], gate_up_layout), activation)
        parts[token, slot] = (times(hidden, down[expert], down_layout) * weights[token, slot, None]).to(x.dtype)
    return parts.sum(1) if residual is None else parts.sum(1) + residual


def _check_top_k(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    checks.tensor("logits", logits, ("tokens", "experts"), *checks.FLOATS)
    tokens, experts = logits.shape
    checks.require(experts <= MAX_EXPERTS, "logits", f"have at most {MAX_EXPERTS} columns", logits.shape)
    checks.require(1 <= top_k <= experts, "top_k", f"be from 1 to the {experts} experts", top_k)
    return logits.new_empty((tokens, top_k), dtype=torch.float32), logits.new_empty((tokens, top_k), dtype=torch.int32)


def _check_stack(name: str, stack: Tensor, packed_as: str | None, shape: tuple[int, int, int], x: Tensor) -> None:
    if packed_as is None:
        return checks.tensor(name, stack, shape, x.dtype)
    parsed, (experts, rows, columns) = Layout.parse(packed_as), shape
    need = f"stand for matrices of whole {TILE} x {parsed.group} blocks"
    checks.require(rows % TILE == 0 and columns % parsed.group == 0, name, need, [rows, columns])
    checks.tensor(name, stack, (experts, *parsed.shape(rows, columns)), torch.uint8)


def _check_mixture(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    gate_up_layout: str | None,
    down_layout: str | None,
) -> Tensor:
    checks.tensor("x", x, ("tokens", "width"), *checks.FLOATS)
    tokens, width = x.shape
    checks.tensor("ids", ids, (tokens, "top_k"), *checks.INDICES)
    checks.require(ids.shape[1] > 0, "ids", "have at least one column", ids.shape)
    checks.tensor("weights", weights, ids.shape, *dict.fromkeys((torch.float32, x.dtype)))
    checks.require(gate_up.dim() > 2, "gate_up", "stack a matrix for each expert", gate_up.shape)
    experts, inner = gate_up.shape[0], gated_width(gate_up.shape[1], gate_up_layout)
    checks.require(1 <= experts <= MAX_EXPERTS, "gate_up", f"hold from 1 to {MAX_EXPERTS} experts", gate_up.shape)
    checks.require(inner > 0, "gate_up", "have a gate and an up projection", gate_up.shape)
    _check_stack("gate_up", gate_up, gate_up_layout, (experts, 2 * inner, width), x)
    _check_stack("down", down, down_layout, (experts, width, inner), x)
    checks.one_of("activation", activation, ACTIVATIONS)
    checks.tensor("residual", residual, x.shape, x.dtype)
    checks.norm_weight("norm_weight", norm_weight, x)
    checks.epsilon(eps)
    return x.new_empty(x.shape)


def _stack(spec: Spec) -> bool:
    return layout.records(spec) if spec.dtype == torch.uint8 else layout.vectors(spec)


_top_k_softmax = define(
    "top_k_softmax(Tensor logits, int top_k, bool renormalize=True) -> (Tensor, Tensor)",
    _check_top_k,
    _top_k_reference,
    {"logits": layout.rows},
)
_mixture = define(
    'mixture_of_experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, str activation="silu", '
    "Tensor? residual=None, Tensor? norm_weight=None, float eps=1e-6, str? gate_up_layout=None, "
    "str? down_layout=None) -> Tensor",
    _check_mixture,
    _mixture_reference,
    {"x": layout.rows, "residual": layout.rows, "gate_up": _stack, "down": _stack},
)
