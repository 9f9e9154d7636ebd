"""What runs in the place of a forward. Each reads its weights at the time of the call."""

from dataclasses import dataclass

from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.acceleration import stacking
from torch_ferrum.nn.acceleration.terms import Weight


@dataclass
class Projection:
    weight: Weight
    transposed: bool
    bias: Weight | None

    @property
    def width(self) -> int:
        return self.weight.get().shape[not self.transposed]

    def run(self, x: Tensor, activation: str = "none", gated: bool = False) -> Tensor:
        weight, bias = self.weight.get(), None if self.bias is None else self.bias.get()
        return ops.gemm(x, weight.T if self.transposed else weight, bias, activation, None, gated)


@dataclass
class Norm:
    weight: Weight
    bias: Weight | None
    eps: float
    centered: bool

    @property
    def width(self) -> int:
        return len(self.weight.get())

    def run(self, x: Tensor) -> Tensor:
        if self.centered:
            return ops.layer_norm(x, self.weight.get(), None if self.bias is None else self.bias.get(), self.eps)
        return ops.rms_norm(x, self.weight.get(), self.eps)


@dataclass
class MLP:
    first: Projection
    up: Weight | None
    """If `first` is only the gate."""
    activation: str
    gated: bool
    last: Projection

    @property
    def width(self) -> int:
        return self.first.width

    def run(self, x: Tensor) -> Tensor | None:
        if self.up is None:
            return self.last.run(self.first.run(x, self.activation, self.gated))
        both = stacking.stacked(self.first.weight.get(), self.up.get())
        return None if both is None else self.last.run(ops.gemm(x, both, None, self.activation, None, True))


Replacement = Projection | Norm | MLP
