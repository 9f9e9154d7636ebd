"""Shows what a compiled function launches, by watching it run."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_ferrum.compile.backend import backend
from torch_ferrum.inductor_internals import UNSAFE_VIEWS, PyCodeCache, compile_fx_inner, patch_aot_config
from torch_ferrum.ops import backends
from torch_ferrum.ops.registry import OPS
from torch_ferrum.torch_internals import TorchDispatchMode, tree_leaves, without_dispatch_modes

_GENERATED = ("cpp_", "triton_", "mps_")
_calls = itertools.count()


class Buffer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_input: bool

    def __str__(self) -> str:
        return f"{self.name}  {str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


class Kernel(NamedTuple):
    origin: str
    """`ferrum`, `inductor`, or `torch` for an op of its own, which counts once even if its library launches more."""
    name: str
    buffers: tuple[Buffer, ...]

    def __str__(self) -> str:
        return f"{self.origin:<8}  {self.name}({', '.join(buffer.name for buffer in self.buffers)})"


@dataclass(repr=False)
class Schedule:
    kernels: list[Kernel] = field(default_factory=list)
    """In the order of their launches."""
    buffers: list[Buffer] = field(default_factory=list)
    """The inputs, weights included, and each allocation."""

    def __repr__(self) -> str:
        lists: dict[str, Sequence[object]] = {"kernels": self.kernels, "buffers": self.buffers}
        return "\n".join(
            f"{title}: {len(items)}" + "".join(f"\n  {item}" for item in items) for title, items in lists.items()
        )


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.schedule = Schedule()
        self._known: dict[torch.UntypedStorage, Buffer] = {}

    def buffers(self, values: Any, is_input: bool = False) -> tuple[Buffer, ...]:
        tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
        for tensor in tensors:
            if tensor.untyped_storage() not in self._known:
                name = (
                    f"{'in' if is_input else 'buf'}{sum(each.is_input == is_input for each in self.schedule.buffers)}"
                )
                self.schedule.buffers.append(Buffer(name, tuple(tensor.shape), tensor.dtype, is_input))
                self._known[tensor.untyped_storage()] = self.schedule.buffers[-1]
        return tuple(dict.fromkeys(self._known[tensor.untyped_storage()] for tensor in tensors))

    def note(self, origin: str, name: str, values: Any) -> None:
        self.schedule.kernels.append(Kernel(origin, name, self.buffers(values)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace == "ferrum":
            name = op.name().removeprefix("ferrum::")
            device = next(value.device for value in args if isinstance(value, Tensor))
            watching = backends.module(device, "runtime.capture").watching
            with self, watching(lambda kernel, tensors: self.note("ferrum", kernel, tensors)):
                return OPS[name].run(*args, **kwargs or {})
        result = op(*args, **kwargs or {})
        is_free = op.is_view or "empty" in op.name() or op.namespace == "inductor" or op.overloadpacket in UNSAFE_VIEWS
        if not is_free and self.buffers((result, kwargs)):
            self.note("torch", str(op.overloadpacket), (result, args, kwargs))
        return result

    def generated(self, name: str, kernel: Any) -> Any:
        """Stands in for a kernel in the module that Inductor wrote: C++ ones are called, and Triton ones run."""

        def launch(*args: Any, **kwargs: Any) -> Any:
            self.note("inductor", name, args)
            with without_dispatch_modes():  # a first launch tunes itself on copies
                return getattr(kernel, "run", kernel)(*args, **kwargs)

        return types.SimpleNamespace(run=launch) if hasattr(kernel, "run") else launch

    def compile_inner(self, *args: Any, **kwargs: Any) -> Any:
        compiled: Any = compile_fx_inner(*args, **kwargs)
        call = getattr(compiled, "current_callable", None)
        if call is not None:
            compiled.current_callable = functools.partial(self._run, call, compiled.cache_key)
        return compiled

    def _run(self, call: Any, key: str, inputs: list[Any]) -> Any:
        self.buffers(inputs, is_input=True)
        with contextlib.ExitStack() as patches:
            for names in map(vars, {module for module in PyCodeCache.modules if module.key == key}):
                kernels = [name for name in names if "_fused" in name and name.startswith(_GENERATED)]
                patches.enter_context(
                    mock.patch.dict(names, {name: self.generated(name, names[name]) for name in kernels})
                )
            with self:
                return call(inputs)


def explain(
    function: Callable[..., Any], *args: Any, dynamic: bool = False, options: dict[str, Any] | None = None
) -> Schedule:
    """Compiles `function` as one graph with the ferrum back end, calls it once without gradients, and says what ran.

    `dynamic` and `options` are as for `torch.compile`. Print the result to read it.
    """
    watcher = _Watcher()

    def watched(module: GraphModule, inputs: Sequence[Any]) -> Any:
        settings = {**(options or {}), "triton.cudagraphs": False}
        return backend(module, inputs, options=settings, inner_compile=watcher.compile_inner)

    def call(*args: Any) -> Any:
        return function(*args)

    # Dynamo keeps its graphs and the sizes it has seen with the code object, so each call gets a new one.
    call.__code__ = call.__code__.replace(co_name=f"explained_{next(_calls)}")
    with torch.no_grad(), patch_aot_config(enable_autograd_cache=False):
        torch.compile(call, backend=watched, fullgraph=True, dynamic=dynamic)(*args)
    return watcher.schedule
