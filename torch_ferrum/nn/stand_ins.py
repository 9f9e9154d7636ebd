"""Forward passes on ferrum ops, for other people's modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ferrum import ops
from torch_ferrum.ops import backends, checks


def can_run(x: Tensor, *others: Tensor | None) -> bool:
    """Otherwise the module's own code runs: for training, autocast, and tensors that our ops do not take."""
    kind = x.device.type
    if x.dtype not in checks.FLOATS or kind not in backends.PACKAGES or torch.is_autocast_enabled(kind):
        return False
    tensors = [each for each in (x, *others) if each is not None]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    return all(each.dtype == x.dtype and type(each) in (Tensor, torch.nn.Parameter) for each in tensors)


@dataclass(eq=False)
class StandIn:
    """Takes the place of one module's `forward`. Copying or pickling the module takes it along."""

    module: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.run(args[0]) if len(args) == 1 and not kwargs else None
        return type(self.module).forward(self.module, *args, **kwargs) if result is None else result

    def run(self, x: Tensor) -> Tensor | None:
        """None leaves the call to the module."""
        raise NotImplementedError


@dataclass(eq=False)
class Projection(StandIn):
    transposed: bool

    @property
    def weight(self) -> Tensor:
        return self.module.weight.T if self.transposed else self.module.weight

    def run(self, x: Tensor, activation: str = "none", gated: bool = False) -> Tensor | None:
        weight, bias = self.weight, self.module.bias
        return ops.gemm(x, weight, bias, activation, None, gated) if can_run(x, weight, bias) else None


@dataclass(eq=False)
class Norm(StandIn):
    eps_name: str
    centered: bool

    def run(self, x: Tensor) -> Tensor | None:
        weight, bias, eps = self.module.weight, getattr(self.module, "bias", None), getattr(self.module, self.eps_name)
        if not can_run(x, weight, bias):
            return None
        return ops.layer_norm(x, weight, bias, eps) if self.centered else ops.rms_norm(x, weight, eps)


@dataclass(eq=False)
class MLP(StandIn):
    activation: str
    gated: bool
    first: list[Projection]
    """The gate and the up projection, or one that may hold both."""
    last: Module
    children: list[Module]

    def run(self, x: Tensor) -> Tensor | None:
        # Hooks and adapters on the parts must still run, and so must dropout.
        if self.module.training or [*self.module.children()] != self.children or any(map(is_hooked, self.children)):
            return None
        if len(self.first) == 1:
            hidden = self.first[0].run(x, self.activation, self.gated)
            return None if hidden is None else self.last(hidden)
        gate, up = (each.weight for each in self.first)
        if torch.compiler.is_compiling() or not can_run(x, gate, up) or not _are_stacked(gate, up):
            return None
        both = gate.as_strided((2 * len(gate), gate.shape[1]), gate.stride())
        return self.last(ops.gemm(x, both, None, self.activation, None, True))


def is_hooked(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or not isinstance(
        vars(module).get("forward"), StandIn | None
    )


def _are_stacked(first: Tensor, second: Tensor) -> bool:
    """Whether one still lies right after the other: moving or casting the model parts them."""
    return second.data_ptr() == first.data_ptr() + first.nbytes and first.untyped_storage() is second.untyped_storage()
