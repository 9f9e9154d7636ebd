"""Shows what a compiled function launches, by watching it run."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_ferrum import inductor_internals as inductor
from torch_ferrum import interrupts
from torch_ferrum.compile.backend import backend
from torch_ferrum.compile.generated import kernel_names
from torch_ferrum.ops import backends
from torch_ferrum.ops.registry import OPS
from torch_ferrum.torch_internals import TorchDispatchMode, tree_leaves, without_dispatch_modes

_CALLS_FROM_PYTHON = {"triton.cudagraphs": False, "cpp_wrapper": False, "fx_wrapper": False}
_calls = itertools.count()


class GraphBuffer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_input: bool

    def __str__(self) -> str:
        return f"{self.name}  {str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


class KernelCall(NamedTuple):
    origin: str
    """`ferrum`, `inductor`, or `torch` for an op of its own, which counts once even if its library launches more."""
    name: str
    buffers: tuple[GraphBuffer, ...]

    def __str__(self) -> str:
        return f"{self.origin:<8}  {self.name}({', '.join(buffer.name for buffer in self.buffers)})"


@dataclass(repr=False)
class Schedule:
    kernels: list[KernelCall] = field(default_factory=list)
    """In the order of their launches."""
    buffers: list[GraphBuffer] = field(default_factory=list)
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
        self.unwatched = 0
        """Graphs that were compiled, and have not been seen to run."""
        self._known: dict[torch.UntypedStorage, GraphBuffer] = {}

    def buffers(self, values: Any, is_input: bool = False) -> tuple[GraphBuffer, ...]:
        tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
        for tensor in tensors:
            if tensor.untyped_storage() not in self._known:
                name = (
                    f"{'in' if is_input else 'buf'}{sum(each.is_input == is_input for each in self.schedule.buffers)}"
                )
                self.schedule.buffers.append(GraphBuffer(name, tuple(tensor.shape), tensor.dtype, is_input))
                self._known[tensor.untyped_storage()] = self.schedule.buffers[-1]
        return tuple(dict.fromkeys(self._known[tensor.untyped_storage()] for tensor in tensors))

    def note(self, origin: str, name: str, values: Any) -> None:
        self.schedule.kernels.append(KernelCall(origin, name, self.buffers(values)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace == "ferrum":
            name = op.name().removeprefix("ferrum::")
            device = next(value.device for value in args if isinstance(value, Tensor))
            watching = backends.module(device, "runtime.capture").watching
            with self, watching(lambda kernel, tensors: self.note("ferrum", kernel, tensors)):
                return OPS[name].run(*args, **kwargs or {})
        result = op(*args, **kwargs or {})
        is_view = op.is_view or op.overloadpacket in inductor.UNSAFE_VIEWS
        is_free = is_view or "empty" in op.name() or op.namespace == "inductor"
        if not is_free and self.buffers((result, kwargs)):
            self.note("torch", str(op.overloadpacket), (result, args, kwargs))
        return result

    def compile_inner(self, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        computes = any(node.op == "call_function" for node in module.graph.nodes)
        compiled = inductor.compile_fx_inner(module, *args, **kwargs)
        if computes:
            self.unwatched += 1
            modules = {each: kernel_names(each) for each in inductor.generated_modules(compiled)}
            if not modules or (inductor.has_generated_kernels(compiled) and not any(modules.values())):
                raise _cannot_count()
            inductor.wrap_call(compiled, functools.partial(self._run, modules))
        return compiled

    def _run(self, modules: dict[ModuleType, set[str]], call: Any, inputs: list[Any]) -> Any:
        self.unwatched -= 1
        self.buffers(inputs, is_input=True)
        with contextlib.ExitStack() as undo:
            for module, names in modules.items():
                for name in names:
                    undo.callback(setattr, module, name, kernel := getattr(module, name))
                    setattr(module, name, _WatchedKernel(self, name, kernel))
            with interrupts.dispatching_to(self):
                return call(inputs)


@dataclass
class _WatchedKernel:
    """Stands in for a kernel of Inductor's. C++ ones are called; Triton and Metal ones are launched by a method."""

    watcher: _Watcher
    name: str
    launch: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.watcher.note("inductor", self.name, args)
        with without_dispatch_modes():  # a first launch tunes itself on copies
            return self.launch(*args, **kwargs)

    def __getattr__(self, method: str) -> "_WatchedKernel":
        return _WatchedKernel(self.watcher, self.name, getattr(self.launch, method))


def _cannot_count() -> RuntimeError:
    return RuntimeError(f"explain cannot find the kernels that Inductor generates in torch {torch.__version__}")


def explain(
    function: Callable[..., Any], *args: Any, dynamic: bool = False, options: dict[str, Any] | None = None
) -> Schedule:
    """Compiles `function` as one graph with the ferrum back end, calls it once without gradients, and says what ran.

    `dynamic` and `options` are as for `torch.compile`. Print the result to read it.
    """
    watcher = _Watcher()

    def watched(module: GraphModule, inputs: Sequence[Any]) -> Any:
        settings = (options or {}) | _CALLS_FROM_PYTHON
        return backend(module, inputs, options=settings, inner_compile=watcher.compile_inner)

    def call(*args: Any) -> Any:
        return function(*args)

    # Dynamo keeps its graphs and the sizes it has seen with the code object, so each call gets a new one.
    call.__code__ = call.__code__.replace(co_name=f"explained_{next(_calls)}")
    with interrupts.no_grad(), inductor.patch_aot_config(enable_autograd_cache=False):
        torch.compile(call, backend=watched, fullgraph=True, dynamic=dynamic)(*args)
    if watcher.unwatched:
        raise _cannot_count()
    return watcher.schedule
