"""Mixtures of experts: the choice of each token's experts, and their weighted sum."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.launch import Spec
from torch_ferrum.mixture import ClampedSwiGLU, MixtureCall, Projection
from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.activation import ACTIVATIONS, gated_activation_reference
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import define
from torch_ferrum.quant.layout import TILE, Layout
from torch_ferrum.quant.packing import unpack
from torch_ferrum.quant.rounding import ACTIVATION_FORMATS

MAX_EXPERTS = 4096
MAX_GROUPS = 32


def top_k_softmax(
    logits: Tensor, top_k: int, renormalize: bool = True, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The `top_k` largest entries of `softmax(logits [tokens, experts])` in float32, and their int32 indices.

    The largest comes first, and the lowest index on ties. With `renormalize`, each row sums to 1. Then each weight is
    multiplied by its entry of `expert_scales [experts]`. A row whose softmax is NaN gets weights of 0 and ids of -1.
    """
    return _top_k_softmax(logits, top_k, renormalize, expert_scales)


def top_k_sigmoid(
    logits: Tensor,
    top_k: int,
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's routing: as `top_k_softmax`, with `sigmoid(logits)` for weights, which are multiplied by `scale`.

    An expert is ranked by its sigmoid plus its entry of the float32 `bias [experts]`. Neighbouring experts make
    `groups` equal groups, each ranked by the sum of its best two, and only the best `top_groups` are picked from.
    """
    return _top_k_sigmoid(logits, top_k, renormalize, bias, groups, top_groups, scale)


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
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    gate_up_order: Tensor | None = None,
    up: Tensor | None = None,
    up_layout: str | None = None,
    up_bias: Tensor | None = None,
    up_order: Tensor | None = None,
    activations: str = "float",
) -> Tensor:
    """Sends each row of `x [tokens, width]` through the gated MLPs `ids [tokens, top_k]`, and sums with `weights`.

    `gate_up [experts, 2 * inner, width]` stacks each gate projection on its up projection, and `down` is
    `[experts, width, inner]`. Either may instead stack weights packed in a layout; see `quantized_gemm`. An id that
    names no expert adds nothing, whatever its weight. `residual`, `norm_weight` and `eps` are as in `gemm`.

    A bias is `[experts, rows]`. The activation "clamped_swiglu" is `gate * sigmoid(alpha * gate) * (up + 1)`, with the
    gate at most `limit`, and up between `-limit` and `limit`. With an int32 order `[experts, width]`, column i of an
    expert's matrix meets column `order[expert, i]` of x. If the up projections are packed or ordered unlike the gates,
    `up` takes them, and `gate_up` only the gates. `activations` is as in `quantized_gemm`, for each product.
    """
    common = (x, ids, weights, gate_up, down, activation, residual, norm_weight, eps, gate_up_layout, down_layout)
    apart = (up, up_layout, up_bias, up_order)
    return _mixture(*common, gate_up_bias, down_bias, alpha, limit, gate_up_order, *apart, activations)


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _top_k_softmax_reference(
    logits: Tensor, top_k: int, renormalize: bool, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    ids = _best(logits, top_k)
    weights = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    scaled = weights if expert_scales is None else weights * expert_scales[ids]
    return scaled.masked_fill(weights.isnan(), 0), ids.masked_fill(weights.isnan(), -1).int()


def _top_k_sigmoid_reference(
    logits: Tensor, top_k: int, renormalize: bool, bias: Tensor | None, groups: int, top_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
    merits, size = scores if bias is None else scores + bias, logits.shape[1] // groups
    group_merits = merits.unflatten(1, (groups, size)).topk(min(size, 2)).values.sum(2)
    kept = _best(group_merits, top_groups).sort().values
    allowed = (kept[:, :, None] * size + torch.arange(size, device=logits.device)).flatten(1)
    ids = allowed.gather(1, _best(merits.gather(1, allowed), top_k))
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    has_nan = merits.isnan().any(1, keepdim=True)
    return (weights * scale).masked_fill(has_nan, 0), ids.masked_fill(has_nan, -1).int()


def _project(rows: Tensor, projection: Projection, expert: int) -> Tensor:
    matrix, name, bias, order = projection.stack[expert], *projection[1:]
    if name is not None:
        matrix = unpack(matrix, Layout.parse(name), len(matrix) * TILE).dequantize()
    rows = rows if order is None else rows[:, order[expert]]
    return torch.nn.functional.linear(rows, matrix.to(rows.dtype), None if bias is None else bias[expert])


def _gate(gate_and_up: Tensor, activation: str | ClampedSwiGLU) -> Tensor:
    if isinstance(activation, str):
        return gated_activation_reference(gate_and_up, activation)
    gate, up = gate_and_up.clamp(max=activation.limit).chunk(2, 1)
    return gate * (activation.alpha * gate).sigmoid() * (up.clamp(min=-activation.limit) + 1)


def _mixture_reference(*arguments: Any) -> Tensor:
    call = MixtureCall(*arguments)
    x, ids, (gate_up, down, *up) = call.x, call.ids, call.projections.values()
    normed = x if call.norm_weight is None else rms_norm_reference(x, call.norm_weight, call.eps)
    parts = x.new_zeros((*ids.shape, x.shape[1]))
    for expert in set(ids.flatten().tolist()) & set(range(len(call.down))):
        token, slot = (ids == expert).nonzero(as_tuple=True)
        hidden = _gate(torch.cat([_project(normed[token], each, expert) for each in (gate_up, *up)], 1), call.gate)
        parts[token, slot] = (_project(hidden, down, expert) * call.weights[token, slot, None]).to(x.dtype)
    return parts.sum(1) if call.residual is None else parts.sum(1) + call.residual


def _check_routing(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    checks.tensor("logits", logits, ("tokens", "experts"), *checks.FLOATS)
    tokens, experts = logits.shape
    checks.require(experts <= MAX_EXPERTS, "logits", f"have at most {MAX_EXPERTS} columns", logits.shape)
    checks.require(1 <= top_k <= experts, "top_k", f"be from 1 to the {experts} experts", top_k)
    return logits.new_empty((tokens, top_k), dtype=torch.float32), logits.new_empty((tokens, top_k), dtype=torch.int32)


def _check_top_k_softmax(
    logits: Tensor, top_k: int, renormalize: bool, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    outputs = _check_routing(logits, top_k)
    checks.tensor("expert_scales", expert_scales, logits.shape[1:], *dict.fromkeys((logits.dtype, torch.float32)))
    return outputs


def _check_top_k_sigmoid(
    logits: Tensor, top_k: int, renormalize: bool, bias: Tensor | None, groups: int, top_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    outputs, experts = _check_routing(logits, top_k), logits.shape[1]
    checks.tensor("bias", bias, (experts,), torch.float32)
    checks.require(1 <= groups <= MAX_GROUPS, "groups", f"be from 1 to {MAX_GROUPS}", groups)
    divides = groups == 1 or (experts % groups == 0 and experts > groups)
    checks.require(divides, "groups", f"share the {experts} experts evenly, two or more to each", groups)
    checks.require(1 <= top_groups <= groups, "top_groups", f"be from 1 to the {groups} groups", top_groups)
    allowed = experts // groups * top_groups
    checks.require(top_k <= allowed, "top_k", f"be at most the {allowed} experts of the top groups", top_k)
    checks.require(-math.inf < scale < math.inf, "scale", "be finite", scale)
    return outputs


def _check_projection(name: str, given: Projection, shape: tuple[int, int, int], x: Tensor) -> None:
    experts, rows, columns = shape
    if given.layout is None:
        checks.tensor(name, given.stack, shape, x.dtype)
    else:
        parsed = Layout.parse(given.layout)
        need = f"stand for matrices of whole {TILE} x {parsed.group} blocks"
        checks.require(rows % TILE == 0 and columns % parsed.group == 0, name, need, [rows, columns])
        checks.tensor(name, given.stack, (experts, *parsed.shape(rows, columns)), torch.uint8)
    checks.tensor(f"{name}_bias", given.bias, (experts, rows), x.dtype)
    checks.tensor(f"{name}_order", given.order, (experts, columns), torch.int32)


def _check_mixture(*arguments: Any) -> Tensor:
    call = MixtureCall(*arguments)
    x, ids, gate_up = call.x, call.ids, call.gate_up
    checks.tensor("x", x, ("tokens", "width"), *checks.FLOATS)
    tokens, width = x.shape
    checks.tensor("ids", ids, (tokens, "top_k"), *checks.INDICES)
    checks.require(ids.shape[1] > 0, "ids", "have at least one column", ids.shape)
    checks.tensor("weights", call.weights, ids.shape, *dict.fromkeys((torch.float32, x.dtype)))
    for name, (stack, *_) in call.projections.items():
        checks.require(stack.dim() > 2, name, "stack a matrix for each expert", stack.shape)
    experts, inner = gate_up.shape[0], call.inner_width
    checks.require(1 <= experts <= MAX_EXPERTS, "gate_up", f"hold from 1 to {MAX_EXPERTS} experts", gate_up.shape)
    checks.require(inner > 0, "gate_up", "have a gate and an up projection", gate_up.shape)
    has_up = call.up is not None or (call.up_layout is None and call.up_bias is None and call.up_order is None)
    checks.require(has_up, "up", "be given with its layout, bias or order", None)
    widening = (experts, 2 * inner if call.up is None else inner, width)
    for name, given in call.projections.items():
        _check_projection(name, given, (experts, width, inner) if name == "down" else widening, x)
    checks.one_of("activation", call.activation, [*ACTIVATIONS, "clamped_swiglu"])
    for name, value in (("alpha", call.alpha), ("limit", call.limit)):
        checks.require(0 < value < math.inf, name, "be positive and finite", value)
    checks.tensor("residual", call.residual, x.shape, x.dtype)
    checks.norm_weight("norm_weight", call.norm_weight, x)
    checks.epsilon(call.eps)
    checks.one_of("activations", call.activations, ACTIVATION_FORMATS)
    return x.new_empty(x.shape)


def _stack(spec: Spec) -> bool:
    return layout.records(spec) if spec.dtype == torch.uint8 else layout.vectors(spec)


_top_k_softmax = define(
    "top_k_softmax(Tensor logits, int top_k, bool renormalize=True, Tensor? expert_scales=None) -> (Tensor, Tensor)",
    _check_top_k_softmax,
    _top_k_softmax_reference,
    {"logits": layout.rows},
)
_top_k_sigmoid = define(
    "top_k_sigmoid(Tensor logits, int top_k, bool renormalize=True, Tensor? bias=None, int groups=1, int top_groups=1, "
    "float scale=1.0) -> (Tensor, Tensor)",
    _check_top_k_sigmoid,
    _top_k_sigmoid_reference,
    {"logits": layout.rows},
)
_mixture = define(
    'mixture_of_experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, str activation="silu", '
    "Tensor? residual=None, Tensor? norm_weight=None, float eps=1e-6, str? gate_up_layout=None, "
    "str? down_layout=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, float alpha=1.702, float limit=7.0, "
    "Tensor? gate_up_order=None, Tensor? up=None, str? up_layout=None, Tensor? up_bias=None, Tensor? up_order=None, "
    'str activations="float") -> Tensor',
    _check_mixture,
    _mixture_reference,
    {"x": layout.rows, "residual": layout.rows, "gate_up": _stack, "down": _stack, "up": _stack},
)
