"""One of the products of mixture_of_experts, as the kernels' planners see it."""

from typing import Any

from torch_ferrum.launch import Spec
from torch_ferrum.mixture import ExpertProduct
from torch_ferrum.quant.layout import Layout
from torch_ferrum.triton.gemm.problem import Problem
from torch_ferrum.triton.quantized.packed import Packed


class ExpertGemm(ExpertProduct):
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
        tensors = (self.out, self.x, decoded if self.layout else self.matrix, self.bias, None, self.norm_weight)
        return Problem(*tensors, self.gate or "none", gated, self.eps, constant_weight=self.is_down)

    def pointers(self, routes: Spec) -> tuple[Spec | None, ...]:
        return self.out, self.x, self.weight, self.bias, self.norm_weight, routes

    @property
    def arguments(self) -> dict[str, Any]:
        """Of every kernel that finds a pair's row and matrix."""
        return {
            "experts": self.experts,
            "pairs_per_row": self.out.shape[0] // self.x.shape[0],
            "x_stride": self.x.strides[0],
            "expert_stride": self.stack.strides[0] // (4 if self.layout else 1),
            "FIRST": not self.is_down,
        }
