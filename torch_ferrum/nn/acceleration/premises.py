"""What a proof read, in a form that is quick to check at each call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Size
from torch.compiler import is_compiling
from torch.nn import Module

ABSENT: Any = object()


@dataclass(eq=False)
class Premises:
    """They refer neither to the module nor to its weights, so both are freed as soon as the program drops them."""

    own_class: type | None = None
    own: dict[str, Any] = field(default_factory=dict)
    """Entries of the module's own `__dict__`."""
    entries: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    attributes: list[tuple[Any, str, Any]] = field(default_factory=list)
    lengths: list[tuple[dict[Any, Any], int]] = field(default_factory=list)
    orders: list[tuple[dict[str, Any], list[str]]] = field(default_factory=list)
    shapes: list[tuple[dict[str, Any], str, Size]] = field(default_factory=list)
    lookups: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)

    def hold(self, module: Module) -> bool:
        if type(module) is not self.own_class:
            return False
        state = module.__dict__
        for name, value in self.own.items():
            if state.get(name, ABSENT) is not value:
                return False
        for table, name, value in self.entries:
            if table.get(name, ABSENT) is not value and not _are_equal_partials(table.get(name), value):
                return False
        for owner, name, value in self.attributes:
            if getattr(owner, name, ABSENT) is not value:
                return False
        for hooks, length in self.lengths:
            if len(hooks) != length:
                return False
        for table, names in self.orders:
            if [*table] != names:
                return False
        for look_up, value in self.lookups:
            if look_up() is not value:
                return False
        for table, name, shape in self.shapes:  # noqa: SIM110, since a generator takes longer
            if getattr(table.get(name), "shape", None) != shape:
                return False
        return True


def _are_equal_partials(left: Any, right: Any) -> bool:
    """While Dynamo traces `hold`, a partial is never identical to itself."""
    if not (isinstance(left, functools.partial) and isinstance(right, functools.partial)) or not is_compiling():
        return False
    return left.func is right.func and not (left.args or right.args) and left.keywords == right.keywords
