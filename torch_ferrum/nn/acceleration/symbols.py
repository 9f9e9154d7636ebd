"""Tensors without values, which turn the torch calls that they pass through into a term.

A symbol tells its dtype and its width. A question about its values, its device or its other sizes ends the proof, and
so does any method or torch function that has no rule here.
"""

import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from torch_ferrum.nn.acceleration import terms
from torch_ferrum.nn.acceleration.terms import Affine, Node, Term, Weight

CONSTANTS = (types.NoneType, bool, int, float, str, torch.dtype)


class UnprovenError(Exception):
    """The code does something that a proof cannot follow."""


def refuse(*args: Any) -> NoReturn:
    raise UnprovenError


def require(condition: Any) -> None:
    if not condition:
        refuse()


class Opaque:
    """Gives none of the answers that an object gives by default, since the real value might give others."""

    __bool__: Any
    __iter__: Any
    __bool__ = __eq__ = __hash__ = __iter__ = __repr__ = __getattr__ = refuse


@dataclass
class Setting:
    """What one trace assumes: the dtype of the input and of every weight, and the input's width."""

    dtype: torch.dtype
    width: int
    uses_widths: bool = False
    rank: int | None = None
    """How many dimensions the input must have, if the code unpacks them."""


@dataclass(eq=False, repr=False)
class Size(Opaque):
    """Of one of the input's leading dimensions."""

    dim: int


@dataclass(eq=False, repr=False)
class Shape(Opaque):
    """The input's leading dimensions, however many they are, and then `last`."""

    last: tuple[int, ...]
    _setting: Setting

    def __iter__(self) -> Iterator[Any]:
        self._setting.rank = 3  # batch, tokens and width
        return iter((Size(0), Size(1), *self.last))

    def __getitem__(self, index: int | slice) -> Any:
        require(len(self.last) == 1)
        if index == slice(None, -1):
            return Shape((), self._setting)
        require(index in (-1, slice(-1, None)))
        return self.last[index]

    def __add__(self, more: tuple[int, ...]) -> "Shape":
        return Shape(self.last + more, self._setting)


@dataclass(eq=False, repr=False)
class Symbol(Opaque):
    term: Term
    dtype: torch.dtype
    _width: int
    _setting: Setting
    _is_flat: bool = False
    """Whether the leading dimensions are merged into one."""
    _is_shared: bool = False
    """Whether another tensor may have the same memory, so that a write would show there."""

    @classmethod
    def given(cls, term: Term, width: int, setting: Setting) -> "Symbol":
        return cls(term, setting.dtype, width, setting, _is_shared=True)

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return _PROPERTIES[name](self)
        require(name in _METHODS)
        return functools.partial(_METHODS[name], self)


def _term(value: Any) -> Term:
    require(type(value) in (Symbol, int, float))
    return value.term if type(value) is Symbol else float(value)


def _result(term: Term, *operands: Any, width: int | None = None) -> Symbol:
    symbols = [each for each in operands if type(each) is Symbol]
    (is_flat,) = {each._is_flat for each in symbols if _has_rows(each)} or {False}
    dtype = max((each.dtype for each in symbols), key=lambda each: each.itemsize)
    return Symbol(term, dtype, width or max(each._width for each in symbols), symbols[0]._setting, is_flat)


def _has_rows(x: Symbol) -> bool:
    return terms.INPUT in terms.walk(x.term)


def _view_of(x: Symbol, **changes: Any) -> Symbol:
    x._is_shared = True
    return Symbol(**vars(x) | changes)


def _width(x: Symbol) -> int:
    x._setting.uses_widths = True
    return x._width


def _require_last(dim: Any) -> None:
    require(dim in (-1, (-1,), [-1]))


def _elementwise(formula: Callable[..., Term]) -> Callable[..., Symbol]:
    return lambda *operands: _result(formula(*map(_term, operands)), *operands)


def _reflected(function: Callable[..., Symbol]) -> Callable[..., Symbol]:
    return lambda right, left: function(left, right)


def _in_place(function: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def write(x: Symbol, *args: Any) -> Symbol:
        require(not x._is_shared)
        x.term = function(x, *args).term
        return x

    return write


def _activation(name: str) -> Callable[..., Symbol]:
    function = _elementwise(terms.SPELLINGS[name][0])
    return lambda x, inplace=False: _in_place(function)(x) if inplace else function(x)


def _gelu(x: Symbol, approximate: str = "none") -> Symbol:
    return _activation({"none": "gelu", "tanh": "gelu_tanh"}[approximate])(x)


def _pow(x: Symbol, exponent: float) -> Symbol:
    return _result(terms.power(x.term, float(exponent)), x)


def _dropout(x: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    require(not training or p == 0)
    return x


def _to(x: Symbol, dtype: torch.dtype) -> Symbol:
    """The kernels compute in float32 and round to the input's dtype. Any other cast matters."""
    require(dtype in (torch.float32, x._setting.dtype))
    return x if dtype is x.dtype else Symbol(x.term, dtype, x._width, x._setting, x._is_flat)


def _mean(x: Symbol, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Symbol:
    _require_last(axis if dim is None else dim)
    require(keepdim)
    return _result(terms.mean(x.term), x, width=1)


def _sum(x: Symbol, dim: Any, keepdim: bool = False) -> Symbol:
    return _METHODS["mul"](_mean(x, dim, keepdim), _width(x))


def _var(x: Symbol, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: int = 1) -> Symbol:
    require(not unbiased or correction == 0)
    return _mean(_result(terms.power(terms.center(x.term), 2), x), dim, keepdim)


def _normalize(x: Symbol, rows: Term, shape: Any, weight: Any, bias: Any, eps: float) -> Symbol:
    require(len(shape) == 1)
    affine = (None if each is None else each.term for each in (weight, bias))
    return _result(terms.normalize(rows, float(eps), *affine), x)


def _layer_norm(x: Symbol, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Symbol:
    return _normalize(x, terms.center(x.term), normalized_shape, weight, bias, eps)


def _rms_norm(x: Symbol, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Symbol:
    return _normalize(x, x.term, normalized_shape, weight, None, eps)


def _transpose(weight: Symbol) -> Symbol:
    match weight.term:
        case Node("transpose", (stored,)):
            return _view_of(weight, term=stored)
    require(isinstance(weight.term, Weight))
    return _view_of(weight, term=terms.unary("transpose", weight.term))


def _linear(x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    transposed = not isinstance(weight.term, Weight)
    stored = _transpose(weight).term if transposed else weight.term
    if not isinstance(stored, Weight) or stored.get().dim() != 2 or x.dtype is not x._setting.dtype:
        refuse()
    product = Affine(x.term, stored, transposed, None)
    return _result(product if bias is None else terms.add(product, bias.term), x, width=stored.get().shape[transposed])


def _matmul(x: Symbol, weight: Symbol) -> Symbol:
    return _linear(x, _transpose(weight))


def _chunk(x: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    _require_last(dim)
    require(chunks == 2)
    return tuple(_view_of(x, term=terms.half(x.term, index), _width=x._width // 2) for index in range(2))


def _split(x: Symbol, size: Any, dim: int = 0) -> tuple[Symbol, ...]:
    half = _width(x) / 2
    require(size in (half, (half, half), [half, half]))
    return _chunk(x, 2, dim)


def _index(x: Symbol, index: tuple[Any, slice]) -> Symbol:
    leading, columns = index
    width = _width(x)
    require(leading is ... and width % 2 == 0)
    return _chunk(x, 2, -1)[[(0, width // 2, 1), (width // 2, width, 1)].index(columns.indices(width))]


def _shape(x: Symbol) -> Any:
    width = _width(x)
    if isinstance(x.term, Weight):
        return x.term.get().shape
    require(_has_rows(x) and not x._is_flat)
    return Shape((width,), x._setting)


@dataclass(eq=False, repr=False)
class _Halves(Opaque):
    """A symbol viewed as `[..., 2, width / 2]`."""

    _halves: tuple[Symbol, ...]

    def __getitem__(self, index: tuple[Any, int, slice]) -> Symbol:
        return self._halves[[(..., half, slice(None)) for half in range(2)].index(index)]


def _reshape(x: Symbol, *sizes: Any) -> Symbol | _Halves:
    """Merges the leading dimensions, brings them back, or halves the last."""
    (shape,), width = sizes if len(sizes) == 1 else [sizes], _width(x)
    require(_has_rows(x))
    if type(shape) is not Shape and type(shape[0]) is not Size:
        require(tuple(shape) == (-1, width))
        return _view_of(x, _is_flat=True)
    require(type(shape) is Shape or [size.dim for size in shape[:2]] == [0, 1])
    last, rows = shape.last if type(shape) is Shape else tuple(shape[2:]), _view_of(x, _is_flat=False)
    if last in ((2, -1), (2, width / 2)):
        return _Halves(_chunk(rows, 2, -1))
    require(last in ((width,), (-1,)))
    return rows


def _transformers_chunking(forward: Callable[..., Symbol], chunk_size: int, dim: int, x: Symbol) -> Symbol:
    require(chunk_size == 0)
    return forward(x)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _elementwise(terms.add),
    "sub": _elementwise(terms.subtract),
    "mul": _elementwise(terms.multiply),
    "div": _elementwise(terms.divide),
}
_POINTWISE: dict[str, Callable[..., Any]] = _ARITHMETIC | {
    "pow": _pow,
    "square": lambda x: _pow(x, 2),
    "sqrt": lambda x: _pow(x, 0.5),
    "rsqrt": lambda x: _pow(x, -0.5),
    **{name: _elementwise(functools.partial(terms.unary, name)) for name in ("relu", "sigmoid", "tanh", "erf")},
}
_IN_TORCH: dict[str, Callable[..., Any]] = _POINTWISE | {
    "mean": _mean,
    "sum": _sum,
    "var": _var,
    "matmul": _matmul,
    "mm": _matmul,
    "chunk": _chunk,
    "split": _split,
    "t": _transpose,
}
_PROPERTIES = {"shape": _shape, "T": _transpose}
_METHODS: dict[str, Callable[..., Any]] = _IN_TORCH | {
    **{f"{name}_": _in_place(function) for name, function in _POINTWISE.items()},
    "to": _to,
    "float": lambda x: _to(x, torch.float32),
    "type_as": lambda x, other: _to(x, other.dtype),
    "contiguous": _view_of,
    "size": lambda x, dim=None: _shape(x) if dim is None else _shape(x)[dim],
    "view": _reshape,
    "reshape": _reshape,
}
_OPERATORS: dict[str, Callable[..., Any]] = {"pow": _pow, "matmul": _matmul, "getitem": _index}
for _name, _function in zip(("add", "sub", "mul", "truediv"), _ARITHMETIC.values(), strict=True):
    _OPERATORS |= {_name: _function, f"r{_name}": _reflected(_function), f"i{_name}": _in_place(_function)}
_OPERATORS["ipow"], _OPERATORS["imatmul"] = _in_place(_pow), refuse
for _name, _function in _OPERATORS.items():
    setattr(Symbol, f"__{_name}__", _function)

PASSING_THROUGH: dict[str | None, Callable[..., Any]] = {
    "torch.nn.functional.dropout": _dropout,
    "transformers.pytorch_utils.apply_chunking_to_forward": _transformers_chunking,
}
"""The rules that never look at their tensor."""
FUNCTIONS: dict[str | None, Callable[..., Any]] = {
    **{f"torch.{name}": function for name, function in _IN_TORCH.items()},
    "torch.gelu": _gelu,
    "torch.linear": _linear,
    "torch.addmm": lambda bias, x, weight: _linear(x, _transpose(weight), bias),
    "torch.functional.split": _split,
    **{f"torch.nn.functional.{name}": _activation(name) for name in ("relu", "sigmoid", "silu")},
    "torch.nn.functional.layer_norm": _layer_norm,
    "torch.nn.functional.rms_norm": _rms_norm,
    **PASSING_THROUGH,
}
"""What each function does to symbols, by its `true_name`."""


def true_name(function: Any) -> str | None:
    """Where a function was defined. Neither patching it into a module nor `functools.wraps` changes that."""
    if type(function) is types.FunctionType:
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if type(function) is types.BuiltinFunctionType and function.__module__:
        return f"{function.__module__.partition('.')[0]}.{function.__name__}"
    return None
