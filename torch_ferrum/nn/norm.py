"""Normalizations over the last dimension."""

from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops


class RMSNorm(torch.nn.RMSNorm):
    """Call it, or pass it as `norm=` to a module that fuses it into its first product."""

    eps: float

    def __init__(self, width: int, eps: float = 1e-6, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__(width, eps, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


def weight_and_eps(norm: RMSNorm | None) -> tuple[Tensor | None, float]:
    """The arguments that fuse `norm` into a product. Without one, they are the ops' defaults."""
    return (None, 1e-6) if norm is None else (norm.weight, norm.eps)


class LayerNorm(torch.nn.LayerNorm):
    def __init__(
        self, width: int, eps: float = 1e-5, *, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(width, eps, bias=bias, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
