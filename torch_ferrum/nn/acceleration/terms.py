"""Formulas over the rows of one input. Two terms are equal only if they compute the same for all inputs and weights.

Operands may come in any order, and factors in any grouping. Nothing cancels, since `x / x` is not 1 for every x.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Weight:
    """The place of a parameter. It stands for whatever is there at the time of a call."""

    def __init__(self, table: dict[str, Tensor], name: str) -> None:
        self.table, self.name = table, name
        self.get = functools.partial(table.__getitem__, name)  # quicker than a method


class Node(NamedTuple):
    kind: str
    operands: Any = ()


class Affine(NamedTuple):
    x: "Term"
    weight: Weight
    transposed: bool
    """Whether the weight is stored as `[K, N]`."""
    bias: Weight | None


class Monomial(NamedTuple):
    coefficient: float
    powers: frozenset[tuple["Term", int]]


Term = Node | Affine | Monomial | Weight | float
INPUT = Node("input")


def walk(term: Any) -> Iterator[Any]:
    yield term
    if isinstance(term, tuple | frozenset):
        for part in term:
            yield from walk(part)


def add(left: Term, right: Term) -> Term:
    for product, bias in ((left, right), (right, left)):
        if isinstance(product, Affine) and product.bias is None and isinstance(bias, Weight):
            return product._replace(bias=bias)
    return Node("add", frozenset((left, right)))


def multiply(*factors: Term) -> Term:
    coefficient, powers = 1.0, collections.Counter[Term]()
    for factor in factors:
        if isinstance(factor, float):
            coefficient *= factor
        elif isinstance(factor, Monomial):
            coefficient *= factor.coefficient
            powers.update(dict(factor.powers))
        else:
            powers[factor] += 1
    coefficient = float(f"{coefficient:.8g}")  # programs spell out constants such as sqrt(2 / pi) for float32
    return (
        next(iter(powers))
        if (coefficient, powers.total()) == (1, 1)
        else Monomial(coefficient, frozenset(powers.items()))
    )


def subtract(left: Term, right: Term) -> Term:
    return add(left, -right if isinstance(right, float) else multiply(-1.0, right))


def power(base: Term, exponent: float) -> Term:
    if exponent in (1, 2, 3):
        return multiply(*[base] * int(exponent))
    return Node("power", (base, exponent))


def divide(left: Term, right: Term) -> Term:
    match right:
        case float():
            return multiply(left, 1 / right)
        case Node("power", (base, exponent)):
            return multiply(left, power(base, -exponent))
    return multiply(left, power(right, -1.0))


def unary(name: str, x: Term) -> Term:
    return Node(name, (x,))


def half(x: Term, index: int) -> Term:
    return Node("half", (x, index))


def mean(x: Term) -> Term:
    return unary("mean", x)


def center(x: Term) -> Term:
    return subtract(x, mean(x))


def normalize(x: Term, eps: float, weight: Term | None, bias: Term | None) -> Term:
    """An RMSNorm, and a LayerNorm if x is centered."""
    normed = multiply(x, power(add(mean(power(x, 2)), eps), -0.5), 1.0 if weight is None else weight)
    return normed if bias is None else add(normed, bias)


def _gelu(x: Term, step: str, *factors: Term) -> Term:
    return multiply(0.5, x, add(1.0, unary(step, multiply(*factors))))


_TANH_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
SPELLINGS: dict[str, list[Callable[[Term], Term]]] = {
    "none": [lambda x: x],
    "relu": [lambda x: unary("relu", x)],
    "sigmoid": [lambda x: unary("sigmoid", x)],
    "silu": [lambda x: multiply(x, unary("sigmoid", x))],
    "gelu": [lambda x: _gelu(x, "erf", math.sqrt(0.5), x)],
    "gelu_tanh": [
        lambda x: _gelu(x, "tanh", _TANH_SLOPE, add(x, multiply(_CUBIC, x, x, x))),
        lambda x: _gelu(x, "tanh", _TANH_SLOPE, x, add(1.0, multiply(_CUBIC, x, x))),
    ],
}
"""The ways to write each of the ops' activations."""


def activation_of(term: Term, x: Term, up: Term = 1.0) -> str | None:
    """The activation for which `term` is `activation(x) * up`."""
    return next((name for name, ways in SPELLINGS.items() for way in ways if multiply(way(x), up) == term), None)
