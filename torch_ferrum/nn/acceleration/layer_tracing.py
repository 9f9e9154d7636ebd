"""Runs the code of a whole layer on values, which gives its program. Children that match a kernel become kernels."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torch_ferrum.nn.acceleration import arguments, attention, recognition, terms, values
from torch_ferrum.nn.acceleration.kernels import Activation, Projection
from torch_ferrum.nn.acceleration.program import Program, Step
from torch_ferrum.nn.acceleration.symbols import Setting, require, true_name
from torch_ferrum.nn.acceleration.terms import Weight
from torch_ferrum.nn.acceleration.tracing import Tracer, target_of
from torch_ferrum.nn.acceleration.values import Recorded, Value, record
from torch_ferrum.nn.acceleration.wrappers import Unwrapper

_ACTIVATIONS = {"torch.gelu": "gelu", "torch.nn.functional.relu": "relu", "torch.nn.functional.silu": "silu"}
_GET_INTERFACE = "transformers.modeling_utils.AttentionInterface.get_interface"
_MOST_WEIGHTS_OF_A_KERNEL = 4


class LayerTracer(Tracer):
    """The program takes the layer, then the inputs of `signature_of`. It is for calls without derivatives."""

    def __init__(self, layer: Module, dtype: torch.dtype, always: bool, assume_eval: bool = False) -> None:
        super().__init__(layer, assume_eval)
        self._rows, self._unwrapper = self.sharing_premises(), Unwrapper(self)
        self._dtype, self._always = dtype, always
        self._program = Program([Step(None)])
        self._rules = values.FUNCTIONS | {
            name: functools.partial(_activate, activation) for name, activation in _ACTIVATIONS.items()
        }

    def program(self, own_class: type[Module], names: tuple[str, ...], signature: tuple[Any, ...]) -> Program | None:
        """The last of the arguments go by these names. All weights are taken to have the tracer's dtype."""
        program = self._program
        try:
            given = [arguments.stand_in(program, *each) for each in signature]
            positional = len(given) - len(names)
            forward = self.attribute(own_class, "forward").__get__(self._root)
            result = self._call(forward, *given[:positional], **dict(zip(names, given[positional:], strict=True)))
            require(result is not None)
            program.result = values.as_argument(result)
        except Exception:  # the code's own errors too: it will raise them again when it runs
            return None
        self.note_shapes()
        program.prune()
        return program

    def attribute(self, owner: Any, name: str) -> Any:
        if name == "get_interface" and true_name(inspect.getattr_static(owner, name, None)) == _GET_INTERFACE:
            return _Rule(functools.partial(self._get_interface, owner))
        return super().attribute(owner, name)

    def _get_interface(self, interfaces: Any, name: str, default: Any) -> Any:
        require(name == "sdpa")
        look_up = functools.partial(operator.methodcaller("get_interface", name, target_of(default)), interfaces)
        self.premises.lookups.append((look_up, function := look_up()))
        require(attention.is_sdpa(function))
        return self._handle(_Rule(functools.partial(self._attend, function)))

    def _attend(
        self, sdpa: Any, handle: Any, query: Value, key: Value, value: Value, /, *args: Any, **options: Any
    ) -> Any:
        require(query._rank == 4 and type(key) is type(value) is Value)
        module = target_of(handle)
        attend = attention.Attention(
            self._always, attention.unless_registered(sdpa), not getattr(module, "is_causal", True)
        )
        step = record(self._program, attend, query, key, value, *args, **options)
        # The program must not keep its own layer alive.
        step.args = (self._program.inputs[0] if module is self._root else module, *step.args)
        return Value(self._program, step, 4, query._dtype), None

    def _is_idle(self, hook: Any) -> bool:
        return self._unwrapper.is_idle(hook)

    def _weight(self, weight: Weight) -> Value:
        return Value(self._program, record(self._program, weight.get), weight.get().dim(), self._dtype)

    def _builtin_isinstance(self, value: Any, kinds: Any) -> bool:
        if type(kinds) is tuple or not issubclass(type(value), Recorded):
            return super()._builtin_isinstance(value, kinds)
        require(issubclass(type(value), Value | arguments.Cache))
        if type(value) is Value:  # a parameter would be of another class
            require(target_of(kinds) is torch.Tensor)
            return True
        return issubclass(value._class, target_of(kinds))

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is _Rule:
            return function.apply(*args, **kwargs)
        if isinstance(function, Module) and len(args) == 1 and type(args[0]) is Value and not kwargs:
            if result := self._as_kernels(function, args[0]):
                return result[0]
        elif inner := self._unwrapper.inner(function, args, kwargs):
            return self._call(inner[0], *inner[1], **kwargs)
        return super()._call(function, *args, **kwargs)

    def _as_kernels(self, child: Module, x: Value) -> list[Value]:
        """The result, if the child matches."""
        weights = sum(1 for _ in child.parameters())
        if x._dtype is not self._dtype or not x._rank or weights > _MOST_WEIGHTS_OF_A_KERNEL:
            return []
        self._rows.rank = None
        kernel = (
            recognition.match(self._rows, lambda: child, child, self._dtype) if weights else self._activation(child)
        )
        if kernel is None or self._rows.rank not in (None, x._rank):
            return []
        for each in [kernel] if isinstance(kernel, Activation) else kernel.steps(self._always):
            x = values.keeping_kind(each)(x)
        if isinstance(kernel, Projection):
            x._sizes[-1] = kernel.weight.get().shape[kernel.transposed]
        return [x]

    def _activation(self, child: Module) -> Activation | None:
        term = self._rows.trace(lambda: child, setting := Setting(self._dtype, 1))
        name = None if term is None or setting.uses_widths else terms.activation_of(term, terms.INPUT)
        return None if name in (None, "none") else Activation(name)


def _activate(name: str, x: Value) -> Value:
    return values.keeping_kind(Activation(name))(x)


class _Rule:
    """Takes the place of a function in a trace."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self.apply = apply
