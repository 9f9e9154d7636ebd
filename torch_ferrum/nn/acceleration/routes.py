"""Spares the host from working out again how a step runs, for as long as the weights lie where they did."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_ferrum import tuning
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.launch import ALIGNMENT
from torch_ferrum.nn.acceleration.calls import PLAIN, are_ordinary, attempt, can_run, unless_refused
from torch_ferrum.ops.op import Op
from torch_ferrum.ops.registry import OPS
from torch_ferrum.torch_internals import is_watched, layout_guard

Route = TypeVar("Route")
Wish = Callable[[Tensor], bool] | None

_MOST_ROUTES = 1024
_tuning_era: dict[None, object] = tuning.choice_cache()


def layout_of(x: Tensor) -> Any:
    """What a route may depend on. A step's tensors always have the same dtype and device."""
    return (x.shape, x.stride(), x.data_ptr() % ALIGNMENT) if type(x) in PLAIN else None


def declined(*args: Any) -> None:
    """The route that leaves a step to torch."""


class Routes(dict[Any, Any]):
    """By the step and the layouts of its inputs."""

    def add(self, key: Any, route: Route) -> Route:
        if len(self) >= _MOST_ROUTES:
            self.clear()
        self[key] = route
        return route

    def attempt(self, step: Any, op: Op, tensors: tuple[Tensor, ...], *others: Any, is_wanted: Wish = None) -> Any:
        """The op's result, or None. `others` are the step's weights and constants."""
        key = step, *map(layout_of, tensors)
        route = self.get(key)
        if route is None:
            is_ours = is_wanted is None or is_wanted(tensors[0])
            route = self.add(key, route_to(op, *tensors, *others) if is_ours else declined)
        return route(*tensors, *others)


def route_to(op: Op, *args: Any) -> Callable[..., Any]:
    """`attempt`, for these scalars and for tensors that are laid out like these."""
    is_direct = are_ordinary(args) and not is_watched()
    if op.name in OPS and not is_direct:
        return functools.partial(attempt, op.name)
    # Those who watch the dispatcher would miss a kernel that it does not know.
    return (is_direct and op.has_kernel(args[0].device) and unless_refused(op.planned, *args)) or declined


@dataclass(eq=False)
class Weights:
    """The places of all that a proof read."""

    tables: list[dict[str, Any]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    _known: tuple[Callable[..., bool], list[Any], Routes] | None = None

    def routes(self, x: Any) -> Routes | None:
        """None unless our ops can run on x and on the weights."""
        weights: list[Any] = [*map(dict.get, self.tables, self.names)]
        if not can_run(x, weights if torch.is_grad_enabled() else ()):
            return None
        if self._known:
            are_alike, state, routes = self._known
            if are_alike(*weights) and _state(x, weights) == state:
                return routes
        if not (can_run(x, weights) and are_ordinary(weights)):
            return None
        self._known = layout_guard(weights), _state(x, weights), (routes := Routes())
        return routes


def _state(x: Tensor, weights: list[Tensor]) -> list[Any]:
    """What routes depend on, apart from layouts."""
    return [
        *map(Tensor.data_ptr, weights),
        *map(Tensor.storage_offset, weights),
        *(x.dtype, x.device, is_watched(), is_batch_invariant(), _tuning_era.setdefault(None, object())),
    ]
