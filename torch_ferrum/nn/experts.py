"""Sparse mixtures of gated MLPs."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.linear import GatedMLP, Linear
from torch_ferrum.nn.norm import Norm, apply_unless_fusable, weight_and_eps


class Experts(torch.nn.Module):
    """`count` gated MLPs. Each projection only holds their matrices, one below the other, and may be packed.

    `alpha` and `limit` are those of "clamped_swiglu" in `ops.mixture_of_experts`.
    """

    def __init__(
        self,
        count: int,
        width: int,
        inner_width: int,
        activation: str = "silu",
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = False,
        alpha: float = 1.702,
        limit: float = 7.0,
    ) -> None:
        super().__init__()
        self.count, self.activation, self.alpha, self.limit = count, activation, alpha, limit
        self.gate_up_proj = Linear(width, count * 2 * inner_width, bias, device, dtype)
        self.down_proj = Linear(inner_width, count * width, bias, device, dtype)

    def separate_gate_and_up(self) -> None:
        """Puts a new `gate_proj` and `up_proj` in place of `gate_up_proj`, so that they can be packed differently."""
        both = self.gate_up_proj
        sizes = (both.in_features, both.out_features // 2, both.bias is not None, both.weight.device, both.weight.dtype)
        self.gate_proj, self.up_proj = Linear(*sizes), Linear(*sizes)
        del self.gate_up_proj

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x, norm = apply_unless_fusable(x, norm)
        is_apart = "up_proj" in self._modules
        gate_up, gate_up_layout, gate_up_bias, order = self._stack(self.gate_proj if is_apart else self.gate_up_proj)
        down, down_layout, down_bias, _ = self._stack(self.down_proj)
        steps = (self.activation, residual, *weight_and_eps(norm), gate_up_layout, down_layout, gate_up_bias, down_bias)
        up = self._stack(self.up_proj) if is_apart else (None,) * 4
        rest: tuple[Any, ...] = (self.alpha, self.limit, order, *up, getattr(self.down_proj, "activations", "float"))
        return ops.mixture_of_experts(x, ids, weights, gate_up, down, *steps, *rest)

    def _stack(self, projection: Any) -> tuple[Any, ...]:
        """The matrices by expert, their layout, their biases and their orders of columns."""
        matrices, bias = projection.weight.unflatten(0, (self.count, -1)), projection.bias
        layout, order = (None, None) if matrices.is_floating_point() else (projection.layout, projection.order)
        return matrices, layout, None if bias is None else bias.view(self.count, -1), order


class MixtureOfExperts(torch.nn.Module):
    """A router `gate` picks `top_k` experts for each token. With `shared_width`, one more MLP serves all tokens.

    `bias` gives biases to the router and the experts. `clamp` may hold the `alpha` and `limit` of `Experts`.
    """

    def __init__(
        self,
        width: int,
        inner_width: int,
        count: int,
        top_k: int,
        activation: str = "silu",
        *,
        renormalize: bool = True,
        shared_width: int = 0,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        **clamp: float,
    ) -> None:
        super().__init__()
        self.top_k, self.renormalize = top_k, renormalize
        self.gate = Linear(width, count, bias, device, dtype)
        self.experts = Experts(count, width, inner_width, activation, device, dtype, bias=bias, **clamp)
        self.shared_expert: GatedMLP | None = None
        if shared_width:
            self.shared_expert = GatedMLP(width, shared_width, activation, device=device, dtype=dtype)
            self.shared_expert_gate = Linear(width, 1, False, device, dtype, activation="sigmoid")

    def forward(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`x` is `[tokens, width]`."""
        x, norm = apply_unless_fusable(x, norm)
        residual = self._with_shared(x, norm, residual)
        weights, ids = self._route(self.gate(x, norm))
        return self.experts(x, ids, weights, norm, residual)

    def _with_shared(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor | None:
        if not self.shared_expert:
            return residual
        shared, share = self.shared_expert(x, norm), self.shared_expert_gate(x, norm)
        return shared * share if residual is None else torch.addcmul(residual, shared, share)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return ops.top_k_softmax(logits, self.top_k, self.renormalize)


class SigmoidMixtureOfExperts(MixtureOfExperts):
    """DeepSeek-V3's mixture. It routes by `ops.top_k_sigmoid`, and its shared MLP, `shared_experts`, has no gate.

    The selection bias, `gate.e_score_correction_bias`, must stay in float32.
    """

    def __init__(
        self,
        width: int,
        inner_width: int,
        count: int,
        top_k: int,
        activation: str = "silu",
        *,
        renormalize: bool = True,
        shared_width: int = 0,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        place = {"device": device, "dtype": dtype}
        super().__init__(width, inner_width, count, top_k, activation, renormalize=renormalize, **place)
        self.groups, self.top_groups, self.scale = groups, top_groups, scale
        self.gate = _SigmoidRouter(width, count, **place)
        self.shared_experts = GatedMLP(width, shared_width, activation, **place) if shared_width else None

    def _with_shared(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor | None:
        return self.shared_experts(x, norm, residual) if self.shared_experts else residual

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        bias: Any = self.gate.e_score_correction_bias
        return ops.top_k_sigmoid(logits, self.top_k, self.renormalize, bias, self.groups, self.top_groups, self.scale)


class _SigmoidRouter(Linear):
    float32_fields = ("e_score_correction_bias",)

    def __init__(self, width: int, count: int, device: Any, dtype: Any) -> None:
        super().__init__(width, count, False, device, dtype)
        self.e_score_correction_bias = torch.nn.Parameter(torch.zeros(count, device=device, dtype=torch.float32))
