"""Proves from a module's code that it is a projection, a norm or an MLP. Its class and names do not matter."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from torch_ferrum.nn.acceleration import terms
from torch_ferrum.nn.acceleration.kernels import MLP, Norm, Projection, Replacement
from torch_ferrum.nn.acceleration.premises import ABSENT, Premises
from torch_ferrum.nn.acceleration.routes import Weights
from torch_ferrum.nn.acceleration.symbols import Setting, require
from torch_ferrum.nn.acceleration.terms import INPUT, Affine, Term, Weight
from torch_ferrum.nn.acceleration.tracing import Tracer
from torch_ferrum.ops import checks

_EXPERTS_FLAGS = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "is_transposed": False,
    "has_post_expert_norm": False,
}


@dataclass(eq=False)
class Proof:
    """While the premises hold, `matches[dtype]` computes what the module does, if input and weights have that dtype."""

    premises: Premises = field(default_factory=Premises)
    weights: Weights = field(default_factory=Weights)
    matches: dict[torch.dtype, Any] = field(default_factory=dict)
    rank: int | None = None
    """That of the input, if it matters."""
    steps: dict[torch.dtype, list[Any]] = field(default_factory=dict)
    """What runs for each match."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has other parts, so it starts with premises that never hold."""
        return Proof, ()


def prove(module: Module, own_class: type[Module], assume_eval: bool = False) -> Proof:
    """Matches the forward of `own_class` with a kernel."""
    tracer = Tracer(module, assume_eval)

    def forward() -> Any:
        return tracer.attribute(own_class, "forward").__get__(module)

    return _for_each_dtype(tracer, functools.partial(match, tracer, forward, module))


def match(tracer: Tracer, function: Callable[[], Any], module: Module, dtype: torch.dtype) -> Replacement | None:
    """`function` looks up what to call."""
    # Code may ask for its input's width. If it is a match, that is one of the sizes of a weight.
    for width in dict.fromkeys(size for each in module.parameters() for size in each.shape):
        term = tracer.trace(function, setting := Setting(dtype, width))
        kernel = None if term is None else _projection(term) or _norm(term) or _mlp(term, [*tracer.weights.values()])
        if not setting.uses_widths or (kernel and kernel.width == width):
            return kernel
    return None


def prove_gate(experts: Any) -> Proof:
    """Matches one of transformers' experts modules with the activation for `mixture_of_experts`.

    Their interface describes the module by its flags and `_apply_gate`.
    """
    tracer = Tracer(experts)

    def gate() -> Any:
        for name, usual in _EXPERTS_FLAGS.items():
            require(tracer.attribute(experts, name) in (usual, ABSENT))
        return tracer.attribute(experts, "_apply_gate")

    def activation(dtype: torch.dtype) -> str | None:
        term = tracer.trace(gate, Setting(dtype, experts.gate_up_proj.shape[1]))
        return None if term is None else terms.activation_of(term, terms.half(INPUT, 0), terms.half(INPUT, 1))

    is_plain = {name for name, _ in experts.named_parameters()} == {"gate_up_proj", "down_proj"}
    return _for_each_dtype(tracer, activation) if is_plain else Proof(tracer.premises)


def _for_each_dtype(tracer: Tracer, find: Callable[[torch.dtype], Any]) -> Proof:
    matches = {dtype: found for dtype in checks.FLOATS if (found := find(dtype))}
    tracer.note_shapes()
    return Proof(tracer.premises, Weights(*tracer.places()), matches, tracer.rank)


def _is_vector(weight: Weight | None) -> bool:
    return weight is None or weight.get().dim() == 1


def _kernel_of(product: Affine) -> Projection:
    return Projection(product.weight, product.transposed, product.bias)


def _projection(term: Term) -> Projection | None:
    return _kernel_of(term) if isinstance(term, Affine) and term.x == INPUT and _is_vector(term.bias) else None


def _norm(term: Term) -> Norm | None:
    weights = {each for each in terms.walk(term) if isinstance(each, Weight)}
    if len(weights) not in (1, 2) or not all(map(_is_vector, weights)):
        return None
    constants = {each for each in terms.walk(term) if isinstance(each, float) and each >= 0}
    for (weight, *rest), eps in itertools.product(itertools.permutations(weights), constants):
        bias = rest[0] if rest else None
        if term == terms.normalize(terms.center(INPUT), eps, weight, bias):
            return Norm(weight, bias, eps, centered=True)
        if term == terms.normalize(INPUT, eps, weight, None):
            return Norm(weight, None, eps, centered=False)
    return None


def _mlp(term: Term, weights: list[Weight]) -> MLP | None:
    """If either of two projections could be the gate, it is the one that comes first in `weights`."""
    if not isinstance(term, Affine) or not _is_vector(term.bias):
        return None
    hidden, last = term.x, _kernel_of(term)
    products = {each for each in terms.walk(hidden) if _projection(each)}
    for first in products:
        if activation := terms.activation_of(hidden, first):
            return MLP((_kernel_of(first),), activation, False, last)
        if activation := terms.activation_of(hidden, terms.half(first, 0), terms.half(first, 1)):
            return MLP((_kernel_of(first),), activation, True, last)
    stackable = [each for each in products if each.bias is None and not each.transposed]
    for gate, up in itertools.permutations(sorted(stackable, key=lambda each: weights.index(each.weight)), 2):
        if gate.weight.get().shape == up.weight.get().shape and (activation := terms.activation_of(hidden, gate, up)):
            return MLP((_kernel_of(gate), _kernel_of(up)), activation, True, last)
    return None
