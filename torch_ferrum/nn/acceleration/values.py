"""Tensors and sizes without values, which note each call that they pass through as a step of a program.

A tensor tells its rank and its dtype. Any other question ends the trace, as does a write, or a function that has no
rule here. So the program holds for all sizes.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_ferrum.nn.acceleration import symbols
from torch_ferrum.nn.acceleration.program import Program, Step
from torch_ferrum.nn.acceleration.symbols import CONSTANTS, Opaque, refuse, require

shape_of = operator.attrgetter("shape")


@dataclass(eq=False, repr=False)
class Recorded(Opaque):
    """The result of a step. It is never None, since the code could tell."""

    _program: Program
    _step: Step


class Size(Recorded):
    """An integer."""


@dataclass(eq=False, repr=False)
class Value(Recorded):
    """A tensor."""

    _rank: int | None = None
    _dtype: torch.dtype | None = None
    _sizes: dict[int, int] = field(default_factory=dict)
    """Those that are constants, by dimension from the end."""

    def __post_init__(self) -> None:
        self._step.rank = self._rank

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return _PROPERTIES[name](self)
        require(name in _METHODS)
        return functools.partial(_METHODS[name], self)


def as_argument(value: Any) -> Any:
    """With steps in the place of their results."""
    kind = type(value)
    if issubclass(kind, Recorded):
        return value._step
    if kind is tuple:
        return tuple(map(as_argument, value))
    if kind is dict:
        require(all(type(name) is str for name in value))
        return {name: as_argument(each) for name, each in value.items()}
    if kind is slice:
        return slice(*as_argument((value.start, value.stop, value.step)))
    require(kind in CONSTANTS or value is ...)
    return value


def record(program: Program, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Step:
    program.steps.append(step := Step(function, as_argument(args), as_argument(kwargs)))
    return step


def _size(program: Program, function: Callable[..., Any], *args: Any) -> Size:
    """Each is worked out once, which also lets patterns tell that two are equal."""
    operands = as_argument(args)
    same = (step for step in program.steps if step.function is function and step.args == operands)
    return Size(program, next(same, None) or record(program, function, *args))


def _size_arithmetic(function: Callable[..., int], left: Any, right: Any) -> Any:
    if Value in (type(left), type(right)):
        return NotImplemented
    require({type(left), type(right)} <= {Size, int})
    return _size((left if type(left) is Size else right)._program, function, left, right)


def _known(fact: Any) -> Any:
    require(fact is not None)
    return fact


def _shape(x: Value) -> tuple[Size, ...]:
    whole = _size(x._program, shape_of, x)
    return tuple(_size(x._program, operator.getitem, whole, dim) for dim in range(-_known(x._rank), 0))


def _like(x: Value, step: Step, **changes: Any) -> Value:
    return Value(x._program, step, **{"_rank": x._rank, "_dtype": x._dtype, **changes})


def keeping_kind(function: Callable[..., Any], added_dims: int = 0) -> Callable[..., Value]:
    """For a function of one float tensor and of constants, whose result has that tensor's dtype."""

    def rule(x: Value, *args: Any, **kwargs: Any) -> Value:
        require(_known(x._dtype).is_floating_point and {*map(type, (*args, *kwargs.values()))} <= {int, float, bool})
        return _like(x, record(x._program, function, x, *args, **kwargs), _rank=_known(x._rank) + added_dims)

    return rule


def _combined(step: Step, *operands: Value) -> Value:
    """Torch promotes in another way if a tensor has no dimensions."""
    require(all(each._rank and _known(each._dtype).is_floating_point for each in operands))
    dtype = functools.reduce(torch.promote_types, (_known(each._dtype) for each in operands))
    return _like(operands[0], step, _rank=max(_known(each._rank) for each in operands), _dtype=dtype)


def _arithmetic(function: Callable[..., Any], left: Any, right: Any) -> Value:
    require({type(left), type(right)} <= {Value, Size, int, float})
    tensors = [each for each in (left, right) if type(each) is Value]
    return _combined(record(tensors[0]._program, function, left, right), *tensors)


def _cat(tensors: Any, dim: int = 0) -> Value:
    return _combined(record(tensors[0]._program, torch.cat, tuple(tensors), dim), *tensors)


def _reshape(x: Value, *given: Any) -> Value:
    """Also for `view`: without writes, a copy does as well, and a fused step may leave other strides."""
    shape = tuple(given[0] if len(given) == 1 and type(given[0]) in (tuple, list) else given)
    require(shape and {*map(type, shape)} <= {Size, int})
    sizes = {dim: size for dim, size in enumerate(shape, -len(shape)) if type(size) is int and size > 0}
    return _like(x, record(x._program, Tensor.reshape, x, *shape), _rank=len(shape), _sizes=sizes)


def _permute(x: Value, *dims: Any) -> Value:
    return keeping_kind(Tensor.permute)(x, *(dims[0] if len(dims) == 1 else dims))


def _index(x: Value, index: Any) -> Value:
    """Only slices and new dimensions."""
    parts = index if type(index) is tuple else (index,)
    require(all(type(each) is slice or each is ... or each is None for each in parts))
    rank = _known(x._rank) + sum(each is None for each in parts)
    return _like(x, record(x._program, operator.getitem, x, parts), _rank=rank)


def _to(x: Value, dtype: torch.dtype) -> Value:
    require(type(dtype) is torch.dtype)
    return x if dtype is x._dtype else _like(x, record(x._program, Tensor.to, x, dtype), _dtype=dtype)


def _mean(x: Value, dim: int, keepdim: bool = False) -> Value:
    require(keepdim is True)
    return keeping_kind(torch.mean)(x, dim, keepdim)


def _constant_size(x: Value, dim: int) -> int:
    return x._sizes[dim if dim < 0 else dim - _known(x._rank)]


def _pieces(x: Value, step: Step, count: int, **changes: Any) -> tuple[Value, ...]:
    whole = Recorded(x._program, step)
    return tuple(_like(x, record(x._program, operator.getitem, whole, at), **changes) for at in range(count))


def _split(x: Value, size: Any, dim: int = 0) -> tuple[Value, ...]:
    if type(size) is int:
        require(_constant_size(x, dim) % size == 0)
        size = [size] * (_constant_size(x, dim) // size)
    return _pieces(x, record(x._program, Tensor.split_with_sizes, x, tuple(size), dim), len(size))


def _unbind(x: Value, dim: int = 0) -> tuple[Value, ...]:
    return _pieces(x, record(x._program, Tensor.unbind, x, dim), _constant_size(x, dim), _rank=_known(x._rank) - 1)


_IN_TORCH: dict[str, Callable[..., Any]] = {
    **{name: keeping_kind(getattr(torch, name)) for name in ("transpose", "pow", "rsqrt", "sigmoid", "tanh")},
    "unsqueeze": keeping_kind(torch.unsqueeze, added_dims=1),
    "mean": _mean,
    "permute": _permute,
    "reshape": _reshape,
}
_PROPERTIES: dict[str, Callable[[Value], Any]] = {
    "shape": _shape,
    "ndim": lambda x: _known(x._rank),
    "dtype": lambda x: _known(x._dtype),
}
_METHODS: dict[str, Callable[..., Any]] = _IN_TORCH | {
    "view": _reshape,
    "split": _split,
    "unbind": _unbind,
    "contiguous": keeping_kind(Tensor.contiguous),
    "size": lambda x, dim=None: _shape(x) if dim is None else _shape(x)[dim],
    "dim": _PROPERTIES["ndim"],
    "to": _to,
    "float": lambda x: _to(x, torch.float32),
    "type_as": lambda x, other: _to(x, other.dtype),
}
for _kind, _rule, _names in (
    (Size, _size_arithmetic, ("add", "sub", "mul", "floordiv")),
    (Value, _arithmetic, ("add", "sub", "mul", "truediv")),
):
    for _name in _names:
        _function = getattr(operator, _name)
        setattr(_kind, f"__{_name}__", lambda left, right, _r=_rule, _f=_function: _r(_f, left, right))
        setattr(_kind, f"__r{_name}__", lambda right, left, _r=_rule, _f=_function: _r(_f, left, right))
for _name, _function in {
    **dict.fromkeys(("iadd", "isub", "imul", "itruediv"), refuse),
    "getitem": _index,
    "neg": keeping_kind(torch.neg),
}.items():
    setattr(Value, f"__{_name}__", _function)

FUNCTIONS: dict[str | None, Callable[..., Any]] = {
    **{f"torch.{name}": function for name, function in _IN_TORCH.items()},
    **symbols.PASSING_THROUGH,
    "torch.cat": _cat,
}
"""What each function does to values, by its `true_name`."""
