"""One call of gemm, as the kernels' planners see it."""

from typing import Any, NamedTuple

import torch

from torch_ferrum.launch import Spec
from torch_ferrum.mixture import ClampedSwiGLU


class Problem(NamedTuple):
    """`x [rows, K]` times the transposed `weight [N, K]`. Launches take the six `tensors`."""

    out: Spec
    x: Spec
    weight: Spec
    bias: Spec | None = None
    residual: Spec | None = None
    norm_weight: Spec | None = None
    activation: str | ClampedSwiGLU = "none"
    gated: bool = False
    eps: float = 0.0
    constant_weight: bool = False

    @property
    def tensors(self) -> tuple[Spec | None, ...]:
        return self.out, self.x, self.weight, self.bias, self.residual, self.norm_weight

    @property
    def rows(self) -> int:
        return self.out.shape[0]

    @property
    def n(self) -> int:
        return self.weight.shape[0]

    @property
    def n_out(self) -> int:
        """The output's columns: N, or half of it when gated, as in SwiGLU."""
        return self.out.shape[1]

    @property
    def k(self) -> int:
        return self.x.shape[1]

    @property
    def only_adds(self) -> bool:
        """Whether no more than a bias, or else a residual, follows the product."""
        return not self.gated and self.activation == "none" and (self.bias is None or self.residual is None)

    @property
    def norm_needs_float32(self) -> bool:
        """To fuse the norm, a kernel scales x before it knows the norm. In 16 bits, only bfloat16 has the range."""
        return self.norm_weight is not None and self.x.dtype != torch.bfloat16

    def with_rows(self, rows: int) -> "Problem":
        out, x, residual = (
            spec and spec._replace(shape=(rows, spec.shape[1])) for spec in (self.out, self.x, self.residual)
        )
        return self._replace(out=out, x=x, residual=residual)  # type: ignore[arg-type]

    @property
    def epilogue(self) -> dict[str, Any]:
        """The arguments of every kernel that writes the output."""
        strides = {
            "out_stride": self.out.strides[0],
            "residual_stride": self.residual.strides[0] if self.residual else 0,
        }
        return {"rows": self.rows, "N_out": self.n_out, **strides, "ACTIVATION": self.activation, "GATED": self.gated}
