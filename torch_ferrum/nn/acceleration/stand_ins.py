"""Gives a module a forward that runs a kernel whenever a proof allows it, and the module's own code otherwise.

The module moves to a subclass of its class, as under torch's parametrizations. A forward stored on the instance would
have to refer to it: it would keep the module alive, and a shallow copy or a replica would run the original.
"""

import collections
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_ferrum import ops
from torch_ferrum.nn.acceleration import layers, recognition, stacking
from torch_ferrum.nn.acceleration.attention import ALWAYS
from torch_ferrum.nn.acceleration.calls import are_ordinary, beats_one_op, can_run
from torch_ferrum.nn.acceleration.kernels import MLP, Projection, Replacement
from torch_ferrum.nn.acceleration.recognition import Proof
from torch_ferrum.nn.acceleration.symbols import true_name
from torch_ferrum.nn.acceleration.tracing import STANDS_IN_FOR
from torch_ferrum.torch_internals import function_modes_are_harmless, has_function_mode, without_function_modes

PROOF, PROGRAMS, LAYER = "_ferrum_proof", "_ferrum_programs", "Layer"
_TRANSFORMERS_LAYER = "transformers.modeling_layers.GradientCheckpointingLayer"
"""It only adds checkpointing around the forward."""
_MAX_WEIGHTS = 6
_ONE_OP = (torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward)
_LINEAR_FORWARD, _LINEAR = (
    function if true_name(function) == name else None
    for function, name in (
        (torch.nn.Linear.forward, "torch.nn.modules.linear.Linear.forward"),
        (F.linear, "torch.linear"),
    )
)


def install(module: Module, users: collections.Counter[int], always: bool, skip_padding: bool) -> str | None:
    """Gives the module a stand-in if one fits, and returns its kind. `users` is from `stacking.addresses`."""
    own_class: Any = STANDS_IN_FOR.get(inspect.getattr_static(type(module), "forward"), type(module))
    if any(type(each) is not torch.nn.Parameter for each in module.parameters()):
        return None
    if "forward" in vars(module) or not _can_subclass(own_class):
        return None
    state: dict[str, Any]
    if layers.prepare(module, own_class, users):
        kind, state = LAYER, {PROGRAMS: layers.Programs(skip_padding)}
    elif kernel := _kernel_for(module, own_class, users, always):
        kind, state = type(kernel).__name__, {PROOF: Proof()}
    else:
        return None
    if type(module) is own_class:
        module.__class__ = _subclass(own_class)  # type: ignore[arg-type]
    vars(module).update(state | {ALWAYS: always})
    return kind


def _kernel_for(
    module: Module, own_class: type[Module], users: collections.Counter[int], always: bool
) -> Replacement | None:
    weights = list(module.parameters())
    if not 0 < len(weights) <= _MAX_WEIGHTS:
        return None
    kernel = recognition.prove(module, own_class, assume_eval=True).matches.get(weights[0].dtype)
    if isinstance(kernel, MLP):
        separate = [part.weight.get() for part in kernel.first]
        return kernel if len(separate) == 1 or stacking.stack(module, separate, users) else None
    if not any(True for _ in module.parameters(recurse=False)):  # its child does the work
        return None
    is_one_op = isinstance(kernel, Projection) or own_class.forward in _ONE_OP
    return kernel if always or not is_one_op or beats_one_op(weights[0].device) else None


def _can_subclass(kind: type[Module]) -> bool:
    """Not if the class has its own way of being called, pickled or inherited from."""
    special = ("__call__", "__reduce__", "__reduce_ex__", "__init_subclass__")
    bases = (each for each in kind.__mro__ if each not in Module.__mro__)
    others = (each for each in bases if f"{each.__module__}.{each.__qualname__}" != _TRANSFORMERS_LAYER)
    return not any(name in vars(each) for each in others for name in special)


@functools.cache
def _subclass(own_class: Any) -> type[Module]:
    @functools.wraps(own_class.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            is_linear = own_class.forward is _LINEAR_FORWARD and F.linear is _LINEAR
            result = _run_compiled(self, args[0]) if is_linear and len(args) == 1 and not kwargs else None
        elif has_function_mode() and function_modes_are_harmless():
            with without_function_modes():  # the mode would be called for each look at a shape or an address
                result = _run(self, own_class, args, kwargs)
        else:
            result = _run(self, own_class, args, kwargs)
        return own_class.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not _subclass(own_class):  # somebody has derived another class from ours
            return own_class.__reduce_ex__(self, protocol)
        return _blank, (own_class,), self.__getstate__()

    members = {name: getattr(own_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce, PROOF: Proof(), PROGRAMS: None, ALWAYS: False}
    subclass: Any = type(own_class.__name__, (own_class,), members)
    STANDS_IN_FOR[subclass.forward] = own_class  # transformers wraps that of a layer
    return subclass


def _blank(own_class: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_subclass(own_class))


def _run(module: Any, own_class: type[Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None if the module's own code must run."""
    if torch.jit.is_tracing():  # it would record each look at a weight
        return None
    if module._ferrum_programs is not None:
        return layers.run(module, own_class, args, kwargs)
    return _run_kernel(module, own_class, args[0]) if len(args) == 1 and not kwargs else None


def _run_kernel(module: Any, own_class: type[Module], x: Any) -> Tensor | None:
    proof = module._ferrum_proof
    if not proof.premises.hold(module):
        proof = vars(module)[PROOF] = recognition.prove(module, own_class)
        proof.steps = {dtype: kernel.steps(module._ferrum_always) for dtype, kernel in proof.matches.items()}
    if (routes := proof.weights.routes(x)) is None or not are_ordinary([x]) or (proof.rank and x.dim() != proof.rank):
        return None
    try:
        for step in (steps := proof.steps.get(x.dtype, ())):
            x = step(routes, x)
    except RuntimeError:  # the module's own code may take these shapes, or else has the better message
        return None
    return x if steps else None


def _run_compiled(linear: Any, x: Any) -> Tensor | None:
    """The compiler traces and guards the code itself, and fuses the steps between the products."""
    weight, bias = linear.weight, linear.bias
    if not can_run(x, [weight] if bias is None else [weight, bias]) or weight.dim() != 2:
        return None
    return ops.gemm(x, weight, bias) if bias is None or bias.shape == weight.shape[:1] else None
