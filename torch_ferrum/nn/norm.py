"""Normalizations over the last dimension."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.torch_internals import is_intercepted

Norm = Callable[[Tensor], Tensor]


class RMSNorm(torch.nn.RMSNorm):
    """Call it, or pass it as `norm=` to a module that fuses it into its first product."""

    eps: float

    def __init__(self, width: int, eps: float = 1e-6, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__(width, eps, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


def apply_unless_fusable(x: Tensor, norm: Any) -> tuple[Tensor, RMSNorm | None]:
    """A product's input, and the norm that is left for it to fuse. It can fuse only a plain, weighted RMSNorm."""
    if norm is None:
        return x, None
    return (x, norm) if _is_rms(norm) and not is_intercepted(norm) else (norm(x), None)


def _is_rms(norm: Any) -> bool:
    forward = getattr(type(norm), "forward", None)
    return forward is RMSNorm.forward or (
        forward is torch.nn.RMSNorm.forward
        and norm.elementwise_affine
        and norm.eps is not None
        and len(norm.normalized_shape) == 1
    )


def inner_eps(names: str, *norms: Any) -> float:
    """Of the norms that a layer applies inside a kernel, where no other kind can take their place."""
    if not all(_is_rms(norm) and norm.eps == norms[0].eps for norm in norms):
        raise ValueError(f"{names} must be of the class RMSNorm, with a weight and one eps, got {norms}")
    return norms[0].eps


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
