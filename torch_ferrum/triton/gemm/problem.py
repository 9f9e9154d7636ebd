"""One call of gemm, as the kernels' planners see it."""

from typing import Any, NamedTuple

import torch

from torch_ferrum.launch import Spec


class Problem(NamedTuple):
    """`out`, `x` and `residual` are matrices. Launches take the six tensors in this order."""

    out: Spec
    x: Spec
    weight: Spec
    bias: Spec | None
    residual: Spec | None
    norm_weight: Spec | None
    activation: str
    gated: bool
    eps: float
    constant_weight: bool

    @property
    def rows(self) -> int:
        return self.out.shape[0]

    @property
    def width(self) -> int:
        """Output columns: half of the weight's rows when gated."""
        return self.out.shape[1]

    @property
    def depth(self) -> int:
        return self.x.shape[1]

    @property
    def only_adds(self) -> bool:
        """Whether no more than a bias, or else a residual, follows the product."""
        return not self.gated and self.activation == "none" and (self.bias is None or self.residual is None)

    @property
    def norm_needs_float32(self) -> bool:
        """To fold the norm in, a kernel scales x before it knows the norm. In 16 bits, only bfloat16 has the range."""
        return self.norm_weight is not None and self.x.dtype != torch.bfloat16

    @property
    def epilogue(self) -> dict[str, Any]:
        """The arguments of every kernel that writes the output."""
        strides = (self.out.strides[0], self.residual.strides[0] if self.residual else 0)
        sizes = {"rows": self.rows, "width": self.width, "output_strides": strides}
        return {**sizes, "ACTIVATION": self.activation, "GATED": self.gated}
