"""Gives a module a forward that runs a kernel whenever a proof allows it, and the module's own code otherwise.

The module moves to a subclass of its class, as under torch's parametrizations. A forward stored on the instance would
have to refer to it: it would keep the module alive, and a shallow copy or a replica would run the original.
"""

import collections
import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_ferrum import ops
from torch_ferrum.nn.acceleration import recognition, stacking
from torch_ferrum.nn.acceleration.kernels import MLP, Projection
from torch_ferrum.nn.acceleration.recognition import Proof
from torch_ferrum.nn.acceleration.symbols import true_name
from torch_ferrum.nn.acceleration.tracing import STANDS_IN_FOR
from torch_ferrum.ops import backends, checks
from torch_ferrum.torch_internals import forward_ad_level, is_transformed

PROOF = "_ferrum_proof"
_PLAIN = (Tensor, torch.nn.Parameter)
_MAX_WEIGHTS = 6
_ONE_OP = (torch.nn.LayerNorm.forward, torch.nn.RMSNorm.forward)
_LINEAR_FORWARD, _LINEAR = (
    function if true_name(function) == name else None
    for function, name in (
        (torch.nn.Linear.forward, "torch.nn.modules.linear.Linear.forward"),
        (F.linear, "torch.linear"),
    )
)


def can_run(x: Any, others: Iterable[Any]) -> bool:
    """Otherwise the module's own code runs: for derivatives, vmap, autocast, and tensors that our ops do not take."""
    is_tracked = torch.is_grad_enabled()
    if type(x) not in _PLAIN or (is_tracked and x.requires_grad):
        return False
    kind, dtype = "cpu" if x.is_cpu else x.device.type, x.dtype
    for each in others:
        if type(each) not in _PLAIN or each.dtype is not dtype or (is_tracked and each.requires_grad):
            return False
    is_supported = dtype in checks.FLOATS and (kind == "cpu" or _has_kernels(x.device))
    return is_supported and not torch.is_autocast_enabled(kind) and forward_ad_level() < 0 and not is_transformed()


def _has_kernels(device: torch.device) -> bool:
    return not (backends.objection if is_dynamo_compiling() else _objection)(device)


_objection = functools.cache(backends.objection)


def beats_one_op(device: torch.device) -> bool:
    """Whether a stand-in pays where torch has a single op. A device without kernels may yet be left for one with."""
    return bool(backends.objection(device)) or backends.module(device, "advantage").BEATS_ONE_EAGER_OP


def is_refusal(error: Exception) -> bool:
    """Whether an op refused its arguments. Torch may take them, by broadcasting or as sparse tensors, say."""
    return isinstance(error, ValueError | TypeError | NotImplementedError) and "ferrum" in str(error)


def install(module: Module, users: collections.Counter[int], always: bool) -> str | None:
    """Gives the module a stand-in if one fits, and returns its kind. `users` is from `stacking.addresses`."""
    own_class: Any = STANDS_IN_FOR.get(inspect.getattr_static(type(module), "forward"), type(module))
    weights = list(module.parameters())
    if len(weights) > _MAX_WEIGHTS or any(type(each) is not torch.nn.Parameter for each in weights):
        return None
    if not weights or "forward" in vars(module) or not _can_subclass(own_class):
        return None
    kernel = recognition.prove(module, own_class, assume_eval=True).matches.get(weights[0].dtype)
    if isinstance(kernel, MLP):
        if kernel.up and not stacking.stack(module, kernel.first.weight.get(), kernel.up.get(), users):
            return None
    elif (
        kernel is None
        or not any(True for _ in module.parameters(recurse=False))
        or (
            (isinstance(kernel, Projection) or own_class.forward in _ONE_OP)
            and not (always or beats_one_op(weights[0].device))
        )
    ):  # its child does the work
        return None
    if type(module) is own_class:
        module.__class__ = _subclass(own_class)  # type: ignore[arg-type]
    vars(module)[PROOF] = Proof()
    return type(kernel).__name__


def _can_subclass(kind: type[Module]) -> bool:
    """Not if the class has its own way of being called, pickled or inherited from."""
    special = ("__call__", "__reduce__", "__reduce_ex__", "__init_subclass__")
    return not any(name in vars(each) for each in kind.__mro__ if each not in Module.__mro__ for name in special)


@functools.cache
def _subclass(own_class: Any) -> type[Module]:
    @functools.wraps(own_class.forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        result = _run(self, own_class, args[0]) if len(args) == 1 and not kwargs else None
        return own_class.forward(self, *args, **kwargs) if result is None else result

    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not _subclass(own_class):  # somebody has derived another class from ours
            return own_class.__reduce_ex__(self, protocol)
        return _blank, (own_class,), self.__getstate__()

    STANDS_IN_FOR[forward] = own_class
    members = {name: getattr(own_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce, PROOF: Proof()}
    return type(own_class.__name__, (own_class,), members)


def _blank(own_class: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_subclass(own_class))


def _run(module: Any, own_class: type[Module], x: Any) -> Tensor | None:
    if is_dynamo_compiling():
        return _run_compiled(module, x) if own_class.forward is _LINEAR_FORWARD and F.linear is _LINEAR else None
    proof = module._ferrum_proof
    if not proof.premises.hold(module):
        proof = vars(module)[PROOF] = recognition.prove(module, own_class)
    if not can_run(x, map(dict.get, *proof.places)) or (proof.rank and x.dim() != proof.rank):
        return None
    kernel = proof.matches.get(x.dtype)
    try:
        return None if kernel is None else kernel.run(x)
    except Exception as error:
        if not is_refusal(error):
            raise
    return None


def _run_compiled(linear: Any, x: Any) -> Tensor | None:
    """The compiler traces and guards the code itself, and fuses the steps between the products."""
    weight, bias = linear.weight, linear.bias
    if not can_run(x, [weight] if bias is None else [weight, bias]) or weight.dim() != 2:
        return None
    return ops.gemm(x, weight, bias) if bias is None or bias.shape == weight.shape[:1] else None
