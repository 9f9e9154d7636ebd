"""A sparse mixture of gated MLPs."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.linear import GatedMLP, Linear
from torch_ferrum.nn.norm import Norm, apply_unless_fusable, weight_and_eps


class Experts(torch.nn.Module):
    """`count` gated MLPs. Each projection only holds their matrices, one below the other, and may be packed."""

    def __init__(
        self, count: int, width: int, inner_width: int, activation: str = "silu", device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.count, self.activation = count, activation
        self.gate_up_proj = Linear(width, count * 2 * inner_width, False, device, dtype)
        self.down_proj = Linear(inner_width, count * width, False, device, dtype)

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x, norm = apply_unless_fusable(x, norm)
        projections = (self.gate_up_proj, self.down_proj)
        gate_up, down = (each.weight.unflatten(0, (self.count, -1)) for each in projections)
        layouts = (getattr(each, "layout", None) for each in projections)
        steps = (self.activation, residual, *weight_and_eps(norm))
        return ops.mixture_of_experts(x, ids, weights, gate_up, down, *steps, *layouts)


class MixtureOfExperts(torch.nn.Module):
    """A router `gate` picks `top_k` experts for each token. With `shared_width`, one more MLP serves all tokens."""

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
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.top_k, self.renormalize = top_k, renormalize
        self.gate = Linear(width, count, False, device, dtype)
        self.experts = Experts(count, width, inner_width, activation, device, dtype)
        self.shared_expert: GatedMLP | None = None
        if shared_width:
            self.shared_expert = GatedMLP(width, shared_width, activation, device=device, dtype=dtype)
            self.shared_expert_gate = Linear(width, 1, False, device, dtype, activation="sigmoid")

    def forward(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`x` is `[tokens, width]`."""
        x, norm = apply_unless_fusable(x, norm)
        if self.shared_expert:
            shared, share = self.shared_expert(x, norm), self.shared_expert_gate(x, norm)
            residual = shared * share if residual is None else torch.addcmul(residual, shared, share)
        weights, ids = ops.top_k_softmax(self.gate(x, norm), self.top_k, self.renormalize)
        return self.experts(x, ids, weights, norm, residual)
