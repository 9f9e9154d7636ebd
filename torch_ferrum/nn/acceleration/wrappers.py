"""The decorators and hooks on transformers' layers. A trace cannot follow them, so it checks that they are idle."""

import functools
import weakref
from typing import Any

from torch_ferrum.nn.acceleration.premises import ABSENT
from torch_ferrum.nn.acceleration.symbols import require, true_name
from torch_ferrum.nn.acceleration.tracing import Tracer, target_of

_RENAMING = "transformers.utils.deprecation.deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func"
_CHECKPOINTING = (
    "transformers.modeling_layers.GradientCheckpointingLayer.__init_subclass__.<locals>.forward_with_checkpointing"
)
_HUB_LAYER = "kernels._internals.layer.layer.use_kernelized_func.<locals>.decorator.<locals>.new_forward"
_HUB_FUNCTION = "kernels._internals.layer.layer._create_func_module.<locals>.Func.forward"
_COLLECTING = "transformers.utils.output_capturing.install_output_capuring_hook.<locals>.output_capturing_hook"


def _is_asked(collector: Any, key: str) -> bool:
    return key in (collector.get() or ())


class Unwrapper:
    """For one trace."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = weakref.proxy(tracer)  # a cycle would keep the layer alive
        self._unreplaced: list[Any] = []

    def inner(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]] | None:
        """If the function is such a wrapper, what it would call, and with which positional arguments."""
        name = true_name(function)
        if name == _RENAMING:
            require(self._cell(function, "old_name") not in kwargs)
            return self._cell(function, "func"), args
        if name == _CHECKPOINTING:  # acts only if there are derivatives
            return self._cell(function, "forward"), args
        if name == _HUB_LAYER:  # lets `kernelize` replace the functions that a layer calls
            for each in self._cell(function, "decorator_args"):
                self._require_unreplaced(target_of(args[0]), each)
            return self._cell(function, "orig_forward"), args
        if name == _HUB_FUNCTION:
            require(any(each is target_of(args[0]) for each in self._unreplaced))
            return self._cell(function, "func"), args[1:]
        return None

    def is_idle(self, hook: Any) -> bool:
        """Once a call has asked for hidden states, hooks stay on the model. They collect only what is asked for."""
        if true_name(hook) != _COLLECTING:
            return False
        is_asked = functools.partial(_is_asked, hook.__globals__["_active_collector"], self._cell(hook, "key"))
        self._tracer.premises.lookups.append((is_asked, answer := is_asked()))
        return not answer

    def _cell(self, function: Any, name: str) -> Any:
        place = self._tracer.attribute(function, "__code__").co_freevars.index(name)
        return self._tracer.attribute(function.__closure__[place], "cell_contents")

    def _require_unreplaced(self, layer: Any, function: Any) -> None:
        tracer, name = self._tracer, getattr(function, "__name__", None) or function.kernel_layer_name
        private = tracer.entry(tracer.attribute(layer, "_kernel_funcs"), name)
        tracer.require_plain_call(private)
        require(type(private) is type(function) and tracer.entry(vars(private), "forward") is ABSENT)
        self._unreplaced.append(function)
