"""Forward passes on ferrum ops, for other people's modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ferrum import ops
from torch_ferrum.ops import backends, checks

_PLAIN = (Tensor, torch.nn.Parameter)


def can_run(x: Tensor, *others: Tensor | None) -> bool:
    """Otherwise the module's own code runs: for training, autocast, and tensors that our ops do not take."""
    kind, dtype, is_tracked = "cpu" if x.is_cpu else x.device.type, x.dtype, torch.is_grad_enabled()
    for each in (x, *others):
        if each is not None and (
            each.dtype is not dtype or type(each) not in _PLAIN or (is_tracked and each.requires_grad)
        ):
            return False
    return dtype in checks.FLOATS and kind in backends.PACKAGES and not torch.is_autocast_enabled(kind)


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
    children: list[Module | None]

    def run(self, x: Tensor) -> Tensor | None:
        # Hooks and adapters on the parts must still run, and so must dropout.
        if (
            self.module.training
            or [*self.module._modules.values()] != self.children
            or any(is_hooked(each) for each in self.children if each is not None)
        ):
            return None
        if len(self.first) == 1:
            hidden = self.first[0].run(x, self.activation, self.gated)
            return None if hidden is None else self.last(hidden)
        gate, up = self.first[0].weight, self.first[1].weight
        if torch.compiler.is_compiling() or not can_run(x, gate, up) or not _are_stacked(gate, up):
            return None
        both = gate.as_strided((2 * len(gate), gate.shape[1]), gate.stride())
        return self.last(ops.gemm(x, both, None, self.activation, None, True))


def is_hooked(module: Module) -> bool:
    forward = module.__dict__.get("forward")
    is_wrapped = forward is not None and not isinstance(forward, StandIn)
    return is_wrapped or bool(module._forward_hooks or module._forward_pre_hooks)


def _are_stacked(first: Tensor, second: Tensor) -> bool:
    """Whether one still lies right after the other: moving or casting the model parts them."""
    return second.data_ptr() == first.data_ptr() + first.nbytes and first.untyped_storage() is second.untyped_storage()
