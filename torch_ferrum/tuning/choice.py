"""Picks the candidate that an op runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from torch_ferrum.launch import Candidates, Launch, Spec

_caches: list[dict] = []
_pickers: list[Callable[[str, Candidates], str]] = []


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


@contextlib.contextmanager
def forced(pick: Callable[[str, Candidates], str]) -> Iterator[None]:
    """In this block, in all threads, an op with candidates runs the one that `pick(op, candidates)` names."""
    _pickers.append(pick)
    forget_choices()
    try:
        yield
    finally:
        _pickers.remove(pick)
        forget_choices()


def offered(run: Callable[[], object]) -> list[Candidates]:
    """Calls `run` on the default choices, and returns what each of its distinct op calls had to choose from."""
    seen: list[Candidates] = []

    def note(op: str, candidates: Candidates) -> str:
        seen.append(candidates)
        return candidates.default

    with forced(note):
        run()
    return seen


def choose(candidates: Candidates, call: Call) -> Launch:
    name = _pickers[-1](call.op, candidates) if _pickers else candidates.default
    return candidates.options[name]()
