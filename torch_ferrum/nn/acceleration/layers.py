"""Runs a layer that holds attention as one fused program, without a call to any of its children.

A layer has a program for each signature that it is called with, traced on the first such call.
"""

import collections
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ferrum.nn.acceleration import fusion, packing, stacking
from torch_ferrum.nn.acceleration.arguments import signature_of
from torch_ferrum.nn.acceleration.attention import ALWAYS, Attention
from torch_ferrum.nn.acceleration.calls import can_run
from torch_ferrum.nn.acceleration.kernels import stacks_of
from torch_ferrum.nn.acceleration.layer_tracing import LayerTracer
from torch_ferrum.nn.acceleration.premises import Premises
from torch_ferrum.nn.acceleration.routes import Weights
from torch_ferrum.nn.acceleration.symbols import UnprovenError

_MOST_WEIGHTS, _MOST_PROGRAMS = 48, 16
_CALLS_PER_TRACE = 100
"""A trace takes about as long as this many calls. A layer that keeps changing must not spend its time on them."""


class _Traced(NamedTuple):
    premises: Premises
    weights: Weights
    function: Callable[..., Any] | None


@dataclass(eq=False)
class Programs:
    skips_padding: bool = False
    by_signature: dict[Any, _Traced] = field(default_factory=dict)
    credit: int = _MOST_PROGRAMS * _CALLS_PER_TRACE

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer has other parts."""
        return Programs, (self.skips_padding,)


def prepare(layer: Module, own_class: type[Module], users: collections.Counter[int]) -> bool:
    """Whether the module is such a layer, going by a typical call. If so, stacks the weights that can be merged."""
    weights = list(layer.parameters())
    if not 0 < len(weights) <= _MOST_WEIGHTS or not any("config" in vars(each) for each in layer.modules()):
        return False
    typical = _typical_arguments(own_class, dtype := weights[0].dtype)
    tracer = LayerTracer(layer, dtype, always=False, assume_eval=True)
    program = tracer.program(own_class, tuple(typical), tuple(typical.values()))
    if program is None or not any(type(step.function) is Attention for step in program.steps):
        return False
    for siblings in fusion.mergeable(program):
        for stack in stacks_of([step.function.parts[0] for step in siblings]):  # type: ignore[union-attr]
            stacking.stack(layer, stack, users)
    return True


def _typical_arguments(own_class: type[Module], dtype: torch.dtype) -> dict[str, Any]:
    """Only what is stacked and reported depends on this guess. Each real call has its own proof."""
    parameters = [*inspect.signature(own_class.forward).parameters.values()][1:]
    rows = (Tensor, 3, dtype)
    typical: dict[str, Any] = {each.name: rows for each in parameters[:1]}
    for each in parameters[1:]:
        if each.name == "position_embeddings":
            typical[each.name] = tuple, (rows, rows)
        elif each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD:
            typical[each.name] = type(None), None
    return typical


def run(layer: Any, own_class: type[Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The layer's result, or None if its own code must run."""
    if torch.is_grad_enabled():
        return None
    inputs: list[Any] = []
    try:
        signature = signature_of((*args, *kwargs.values()), inputs)
    except UnprovenError:
        return None
    if not inputs or type(x := inputs[0]) is not Tensor:
        return None
    programs, key = layer._ferrum_programs, (signature, *kwargs)
    programs.credit += 1
    traced = programs.by_signature.get(key)
    if traced is None or not traced.premises.hold(layer):
        if traced is not None or len(programs.by_signature) >= _MOST_PROGRAMS:
            programs.by_signature.clear()  # the others may hold on to parts that the layer has dropped
        if programs.credit < _CALLS_PER_TRACE or not can_run(x, ()):
            return None
        programs.credit = min(programs.credit, Programs.credit) - _CALLS_PER_TRACE
        traced = programs.by_signature[key] = _trace(layer, own_class, signature, (*kwargs,), inputs)
    if traced.function is None or (routes := traced.weights.routes(x)) is None:
        return None
    return traced.function(routes, layer, *inputs)


def _trace(
    layer: Any, own_class: type[Module], signature: tuple[Any, ...], names: tuple[str, ...], inputs: list[Any]
) -> _Traced:
    tracer = LayerTracer(layer, inputs[0].dtype, vars(layer).get(ALWAYS, False))
    program = tracer.program(own_class, names, signature)
    if program is None:
        return _Traced(tracer.premises, Weights(), None)
    given = program.inputs[1:]
    is_mask = [type(each) is Tensor and (each.ndim, each.dtype) == (4, torch.bool) for each in inputs]
    masks = [*itertools.compress(given, is_mask)]
    packs = layer._ferrum_programs.skips_padding and masks and packing.is_token_wise(program, given[0], masks[0])
    fusion.fuse(program, inputs[0].device, {*masks})
    function = program.as_function()
    if packs:
        function = packing.WithoutPadding(function, is_mask.index(True))
    return _Traced(tracer.premises, Weights(*tracer.places()), function)
