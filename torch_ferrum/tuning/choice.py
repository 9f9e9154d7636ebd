"""Picks the candidate that an op runs."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from torch_ferrum.launch import Candidates, Launch, Spec

_caches: list[dict] = []


class Call(NamedTuple):
    """The call for which a candidate is needed."""

    op: str
    tensors: Sequence[Tensor | None]
    """What a launch takes. They belong to the caller."""
    outputs: int
    """This many leading tensors are fresh outputs."""
    written: Sequence[int]
    """Positions of the arguments that the op mutates."""
    staged: Mapping[int, Spec]
    """Positions that reach the launch as a copy, with the copy's layout."""
    backend: ModuleType
    """The back end's `device` module."""


def choice_cache() -> dict:
    """A new dictionary for what depends on `choose`. It is emptied whenever the answers may have changed."""
    _caches.append({})
    return _caches[-1]


def forget_choices() -> None:
    for cache in _caches:
        cache.clear()


def choose(candidates: Candidates, call: Call) -> Launch:
    return candidates.options[candidates.default]()
