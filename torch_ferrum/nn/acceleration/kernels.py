"""What a module can be recognized as, and the steps that run in its place. Each reads its weights when it is called.

A step takes our op where the back end says that it wins, and torch's otherwise.
"""

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.nn.acceleration import stacking
from torch_ferrum.nn.acceleration.calls import wins
from torch_ferrum.nn.acceleration.routes import Routes, declined, layout_of, route_to
from torch_ferrum.nn.acceleration.terms import Weight
from torch_ferrum.ops.activation import ACTIVATIONS, gated_activation_reference
from torch_ferrum.ops.norm import LAYER_NORM_OF_SUM
from torch_ferrum.ops.registry import OPS
from torch_ferrum.ops.rope import ROTATE_HALVES, rotate_halves_reference


@dataclass
class Projection:
    weight: Weight
    transposed: bool
    bias: Weight | None

    @property
    def width(self) -> int:
        return self.weight.get().shape[not self.transposed]

    def steps(self, always: bool) -> list[Any]:
        return [Product((self,), always)]


@dataclass
class Norm:
    weight: Weight
    bias: Weight | None
    eps: float
    centered: bool

    @property
    def width(self) -> int:
        return len(self.weight.get())

    def steps(self, always: bool) -> list[Any]:
        return [Normalization(self, always)]


@dataclass
class MLP:
    first: tuple[Projection, ...]
    """One, or a gate and an up projection."""
    activation: str
    gated: bool
    last: Projection

    @property
    def width(self) -> int:
        return self.first[0].width

    def steps(self, always: bool) -> list[Any]:
        return [Product(self.first, always, self.activation, self.gated), *self.last.steps(always)]


Replacement = Projection | Norm | MLP


@dataclass(eq=False)
class Activation:
    name: str

    def __call__(self, routes: Routes, x: Tensor) -> Tensor:
        return _activate(routes, self, x, self.name)


def _activate(routes: Routes, step: Any, x: Tensor, name: str) -> Tensor:
    out = routes.attempt(step, OPS[name], (x,), is_wanted=_gelu_wins) if name == "gelu" else None
    return ACTIVATIONS[name](x) if out is None else out


_gelu_wins, _layer_norm_wins = (functools.partial(wins, op) for op in ("gelu", "layer_norm"))


class Rotation:
    """RoPE as transformers writes it, for queries and keys at once."""

    def __call__(self, routes: Routes, *tensors: Tensor) -> Any:
        """Takes q, k, cos and sin."""
        return routes.attempt(self, ROTATE_HALVES, tensors) or rotate_halves_reference(*tensors)


@dataclass(eq=False)
class Normalization:
    norm: Norm
    always: bool

    def __call__(self, routes: Routes, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A LayerNorm may take a sum."""
        norm = self.norm
        weight, bias = norm.weight.get(), None if norm.bias is None else norm.bias.get()
        if residual is not None:
            if (out := routes.attempt(self, LAYER_NORM_OF_SUM, (x, residual), weight, bias, norm.eps)) is not None:
                return out
            x = x + residual
        if norm.centered:
            wish = None if self.always else _layer_norm_wins
            out = routes.attempt(self, OPS["layer_norm"], (x,), weight, bias, norm.eps, is_wanted=wish)
        else:
            out = routes.attempt(self, OPS["rms_norm"], (x,), weight, norm.eps)
        if out is not None:
            return out
        if weight.shape != x.shape[-1:] or (bias is not None and bias.shape != weight.shape):
            normed = (F.layer_norm if norm.centered else F.rms_norm)(x, x.shape[-1:], eps=norm.eps) * weight
            return normed if bias is None else normed + bias
        if norm.centered:
            return torch.layer_norm(x, weight.shape, weight, bias, norm.eps)
        return F.rms_norm(x, weight.shape, weight, norm.eps)


_Operands = Callable[[], tuple[Tensor, Tensor | None]]


@dataclass(eq=False)
class Product:
    """Projections of one input side by side, with the steps around them that `gemm` can take in."""

    parts: tuple[Projection, ...]
    always: bool
    activation: str = "none"
    gated: bool = False
    before: Normalization | None = None
    """An RMSNorm."""

    def __call__(self, routes: Routes, x: Tensor, residual: Tensor | None = None) -> Tensor:
        key = self, layout_of(x), residual is None or layout_of(residual)
        operands, gemm = routes.get(key) or routes.add(key, self._route(x, residual))
        if gemm is not declined and (out := gemm(*self._arguments(x, residual, *operands()))) is not None:
            return out
        if self.before:
            x = self.before(routes, x)
        if operands:
            out = F.linear(x, *operands())
        else:
            out = torch.cat([F.linear(x, *_operands((part,))()) for part in self.parts], dim=-1)
        if self.gated:
            gated = routes.attempt(self, OPS["gated_activation"], (out,), self.activation)
            out = gated_activation_reference(out, self.activation) if gated is None else gated
        elif self.activation != "none":
            out = _activate(routes, self, out, self.activation)
        return out if residual is None else residual + out

    def _arguments(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        if self.before is None:
            return x, weight, bias, self.activation, residual, self.gated
        norm = self.before.norm
        return x, weight, bias, self.activation, residual, self.gated, norm.weight.get(), norm.eps

    def _route(self, x: Tensor, residual: Tensor | None) -> tuple[Any, Callable[..., Any]]:
        if len(self.parts) > 1 and not is_stacked(self.parts):
            return None, declined
        weight, bias = (operands := _operands(self.parts))()
        fuses = residual is not None or self.before is not None or self.gated or self.activation != "none"
        if not (self.always or wins("gemm", x, weight, fuses=fuses)):
            return operands, declined
        return operands, route_to(OPS["gemm"], *self._arguments(x, residual, weight, bias))


def stacks_of(parts: Sequence[Projection]) -> list[list[Tensor]]:
    """The weights, and the biases if there are any."""
    weights, biases = [part.weight.get() for part in parts], [part.bias.get() for part in parts if part.bias]
    return [weights, biases] if biases else [weights]


def is_stacked(parts: Sequence[Projection]) -> bool:
    stacks = stacks_of(parts)
    return all(map(stacking.is_stacked, stacks)) and [*map(len, stacks[0])] == [*map(len, stacks[-1])]


def _operands(parts: Sequence[Projection]) -> _Operands:
    """Gives the weight and the bias of all parts. It holds neither, so that moving the model frees them."""
    weight = parts[0].weight.get
    bias: Callable[[], Any] = parts[0].bias.get if parts[0].bias else types.NoneType
    if parts[0].transposed:
        return lambda: (weight().T, bias())
    if len(parts) == 1:
        return lambda: (weight(), bias())
    rows, width = sum(len(part.weight.get()) for part in parts), parts[0].width
    shape, strides = (rows, width), (width, 1)
    if parts[0].bias is None:
        return lambda: (weight().as_strided(shape, strides), None)
    return lambda: (weight().as_strided(shape, strides), bias().as_strided((rows,), (1,)))
