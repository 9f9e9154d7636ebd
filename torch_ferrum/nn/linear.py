"""Projections, each one launch with its neighbouring steps fused in."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.norm import Norm, apply_unless_fusable, weight_and_eps


class Linear(torch.nn.Linear):
    """`activation(norm(x) @ weight.T + bias) + residual`.

    With `gated`, the weight stacks a gate projection on an up projection, and the output has `out_features / 2`
    columns. Set `constant_weight` only while nothing queued on the device writes the weight; see `gemm`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: str = "none",
        gated: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation
        self.gated = gated
        self.constant_weight = False

    def forward(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        x, norm = apply_unless_fusable(x, norm)
        steps = (self.bias, self.activation, residual, self.gated, *weight_and_eps(norm), self.constant_weight)
        return ops.gemm(x, self.weight, *steps, out=out)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}, gated={self.gated}"


class GatedMLP(torch.nn.Module):
    """`down(activation(gate(norm(x))) * up(norm(x))) + residual`, in two launches."""

    def __init__(
        self,
        width: int,
        inner_width: int,
        activation: str = "silu",
        *,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.gate_up_proj = Linear(width, 2 * inner_width, bias, device, dtype, activation=activation, gated=True)
        self.down_proj = Linear(inner_width, width, bias, device, dtype)

    def forward(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, norm), residual=residual)
