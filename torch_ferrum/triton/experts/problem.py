"""One of the two products of mixture_of_experts, as the kernels' planners see it.

A *pair* is a token and one of its experts, numbered as in `ids`.
"""

from typing import Any, NamedTuple

from torch_ferrum.launch import Spec
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.packed import Packed


class ExpertGemm(NamedTuple):
    """Row p of `out` is row `p // pairs_per_row` of x times `stack[ids[p]]`. Stray pairs stay unwritten."""

    out: Spec
    x: Spec
    stack: Spec
    layout: str | None
    ids: Spec
    norm_weight: Spec | None = None
    eps: float = 0
    gate: str | None = None
    """The activation of the first product. The second has none."""

    @property
    def experts(self) -> int:
        return self.stack.shape[0]

    @property
    def matrix(self) -> Spec:
        return self.stack._replace(shape=self.stack.shape[1:], strides=self.stack.strides[1:])

    @property
    def packed(self) -> Packed | None:
        return Packed(self.matrix, Layout.parse(self.layout)) if self.layout else None

    @property
    def weight(self) -> Spec:
        """The stack in the elements that kernels read."""
        return self.packed.words if self.packed else self.stack

    @property
    def for_one_expert(self) -> Problem:
        gated = self.gate is not None
        decoded = Spec.dense((self.out.shape[1] * (1 + gated), self.x.shape[1]), self.x.dtype, self.x.device)
        tensors = (self.out, self.x, decoded if self.layout else self.matrix, None, None, self.norm_weight)
        return Problem(*tensors, self.gate or "none", gated, self.eps, constant_weight=not gated)

    @property
    def arguments(self) -> dict[str, Any]:
        """Of every kernel that finds a pair's row and matrix."""
        return {
            "experts": self.experts,
            "pairs_per_row": self.out.shape[0] // self.x.shape[0],
            "x_stride": self.x.strides[0],
            "expert_stride": self.stack.strides[0] // (4 if self.layout else 1),
        }
