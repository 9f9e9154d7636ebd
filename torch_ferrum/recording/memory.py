"""Follows the memory that a recording uses but does not own."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from torch_ferrum.torch_internals import schema, tree_leaves

Storages = weakref.WeakSet[UntypedStorage]


class Addresses:
    """Keeps storages alive, and knows where their memory was. `share_memory_` and `resize_` move it."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        self._storages = list(dict.fromkeys(storages))
        self._sizes = [storage.nbytes() for storage in self._storages]
        self.update()

    def update(self) -> None:
        self._addresses = self._current()

    def have_moved(self) -> bool:
        return self._current() != self._addresses

    def _current(self) -> list[int]:
        return list(map(UntypedStorage.data_ptr, self._storages))

    def require_followable(self) -> None:
        for storage, size in zip(self._storages, self._sizes, strict=True):
            if storage.nbytes() < size:
                raise RuntimeError(
                    f"a tensor that the captured function uses has shrunk from {size} to {storage.nbytes()} bytes"
                )


def written_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    if schema(op).is_mutable:
        for at, argument in enumerate(schema(op).arguments):
            if argument.is_write:
                given = args[at] if at < len(args) else kwargs.get(argument.name)
                yield from (leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor))
