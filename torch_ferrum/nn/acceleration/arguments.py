"""What a layer's program may assume of its arguments, and what the layer's code gets in their place in a trace.

Transformers' own KV caches are taken at their word: `update` changes nothing but that cache's layers.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.nn.acceleration.program import Program, Step
from torch_ferrum.nn.acceleration.symbols import CONSTANTS, Opaque, UnprovenError, require
from torch_ferrum.nn.acceleration.values import Recorded, Value, record

_CACHES = "transformers.cache_utils"
_PAIR = "EncoderDecoderCache"


def signature_of(arguments: Any, inputs: list[Any]) -> tuple[Any, ...]:
    """A class and some facts for each argument. Adds the tensors and caches to `inputs`."""
    signature: list[Any] = []
    for each in arguments:
        kind = type(each)
        if kind is Tensor:
            if each.layout is not torch.strided or each.is_nested or each.is_neg():
                raise UnprovenError
            inputs.append(each)
            signature.append((kind, each.ndim, each.dtype, each.device))
        elif kind in CONSTANTS:
            signature.append((kind, each))
        elif kind is tuple:
            signature.append((kind, signature_of(each, inputs)))
        elif kind.__module__ == _CACHES and kind.__name__.endswith("Cache") and "update" not in each.__dict__:
            inputs.append(each)
            signature.append((kind, _pair_facts(each, inputs) if kind.__name__ == _PAIR else None))
        else:
            raise UnprovenError
    return tuple(signature)


class _PairFacts(NamedTuple):
    """Of an encoder-decoder cache."""

    caches: tuple[Any, ...]
    is_updated: tuple[tuple[int, bool], ...]
    has_layers: bool
    has_cross_states: tuple[bool, ...]


def _pair_facts(pair: Any, inputs: list[Any]) -> _PairFacts:
    own, cross = pair.self_attention_cache, pair.cross_attention_cache
    caches = signature_of((own, cross), inputs)
    has_states = [
        type(getattr(layer, "keys", None)) is Tensor and type(layer.values) is Tensor for layer in cross.layers
    ]
    return _PairFacts(caches, (*pair.is_updated.items(),), bool(own.layers and has_states), (*has_states,))


def stand_in(program: Program, kind: type, *facts: Any) -> Any:
    """For one entry of a signature. Adds to the program's inputs in the order of `signature_of`."""
    if kind in CONSTANTS:
        return facts[0]
    if kind is tuple:
        return tuple(stand_in(program, *each) for each in facts[0])
    program.inputs.append(step := Step(None))
    if kind is Tensor:
        return Value(program, step, *facts[:2])
    return Cache(program, step, kind) if facts[0] is None else _Pair(program, step, kind, facts[0])


def _update(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    return cache.update(*args, **kwargs)


def _cached(cache: Any, layer: int, name: str) -> Tensor:
    return getattr(cache.layers[layer], name)


def _mark(pair: Any, layer: int, is_updated: bool) -> None:
    pair.is_updated[layer] = is_updated


@dataclass(eq=False, repr=False)
class Cache(Recorded):
    _class: type
    _has_states: tuple[bool, ...] = ()
    """For each layer, as far as is known."""

    def update(self, /, *args: Any, **kwargs: Any) -> tuple[Value, ...]:
        both = Recorded(self._program, record(self._program, _update, self, *args, **kwargs))
        both._step.has_effect = True
        return tuple(Value(self._program, record(self._program, operator.getitem, both, at)) for at in range(2))

    def __bool__(self) -> bool:
        require(self._has_states)
        return True

    @property
    def layers(self) -> "_Layers":
        return _Layers(self)


@dataclass(eq=False, repr=False)
class _Layers(Opaque):
    _cache: Cache

    def __getitem__(self, layer: int) -> "_Layer":
        require(type(layer) is int and self._cache._has_states[layer])
        return _Layer(self._cache, layer)


@dataclass(eq=False, repr=False)
class _Layer(Opaque):
    _cache: Cache
    _index: int

    def __getattr__(self, name: str) -> Any:
        require(name in ("keys", "values"))
        return Value(self._cache._program, record(self._cache._program, _cached, self._cache, self._index, name))


class _Pair(Cache):
    def __init__(self, program: Program, step: Step, kind: type, facts: _PairFacts) -> None:
        super().__init__(program, step, kind)
        self.self_attention_cache, self.cross_attention_cache = (stand_in(program, *each) for each in facts.caches)
        self.cross_attention_cache._has_states, self._has_layers = facts.has_cross_states, facts.has_layers
        self.is_updated = _Flags(self, dict(facts.is_updated))

    def __bool__(self) -> bool:
        require(self._has_layers)  # an update might add the first
        return True


@dataclass(eq=False, repr=False)
class _Flags(Opaque):
    _pair: _Pair
    _flags: dict[int, bool]

    def get(self, layer: int) -> bool | None:
        return self._flags.get(layer)

    def __setitem__(self, layer: int, is_updated: bool) -> None:
        require(type(is_updated) is bool)
        self._flags[layer] = is_updated
        record(self._pair._program, _mark, self._pair, layer, is_updated).has_effect = True
