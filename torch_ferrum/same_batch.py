"""Lets a back end work out once what every layer of a forward pass needs to know of its batch."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from torch_ferrum import interrupts

Result = TypeVar("Result")

_derived: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar("derived", default=None)


@interrupts.contextmanager
def same_batch() -> Iterator[None]:
    """Promises that nothing in the block writes a tensor of sequences' lengths or bounds after an op has read it."""
    with interrupts.finishing(functools.partial(_derived.set, _derived.get())):
        _derived.set({})
        yield


def once_per_batch(derive: Callable[..., Result], tensors: Sequence[Tensor | None], stream: Hashable) -> Result:
    """`derive(*tensors)`. In `same_batch`, it runs only the first time for these very tensors on this stream."""
    if (derived := _derived.get()) is None:
        return derive(*tensors)
    if (key := (derive, stream, *map(id, tensors))) not in derived:
        derived[key] = derive(*tensors), tensors  # held, so that no other tensor gets their ids
    return derived[key][0]
