"""Every name and convention of Triton that is private, or that its releases have changed.

Where one is gone, a public path takes over, or the kernels that need it fail to compile and give way to others.
"""

import contextlib
import copy
import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource, CompiledKernel

missing: list[str] = []
"""The names that this release of Triton lacks."""


def _find(*paths: str) -> Any:
    """The first that exists of an object's names, which are `module:attribute` within Triton. Else None."""
    for path in paths:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(f"triton.{path}")
    missing.append(paths[0])
    return None


_GLUON = "experimental.gluon.language"
_TMA, _CP_ASYNC = f"{_GLUON}.nvidia.hopper.tma", f"{_GLUON}.nvidia.ampere.async_copy"
sync_warps = _find(f"{_GLUON}:barrier", f"{_GLUON}:thread_barrier")
tma_load = _find(f"{_TMA}:async_load", f"{_TMA}:async_copy_global_to_shared")
tma_async_store = _find(f"{_TMA}:async_store", f"{_TMA}:async_copy_shared_to_global")
cp_async = _find(f"{_CP_ASYNC}:async_load", f"{_CP_ASYNC}:async_copy_global_to_shared")
reinterpreted = _find(*(f"{_GLUON}:shared_memory_descriptor.{name}" for name in ("reinterpret", "_reinterpret")))

_GluonSource = _find("experimental.gluon:GluonASTSource", "experimental.gluon._runtime:GluonASTSource")
_CudaLauncher = _find("backends.nvidia.driver:CudaLauncher")
_CudaUtils = _find("backends.nvidia.driver:CudaUtils")
_encode_descriptor = _find("backends.nvidia.driver:make_tensordesc_arg")
_cache_manager = _find("runtime.cache:get_cache_manager")


def name_of(function: Any) -> str:
    return function.fn.__name__


@functools.cache
def _parameters(function: Callable[..., None]) -> dict[str, Any]:
    return {name: kind for name, kind in function.__annotations__.items() if name != "return"}


def parameters_of(function: Any) -> dict[str, Any]:
    """The annotations of a kernel's parameters, in order."""
    return _parameters(function.fn)


def descriptor_type(element: str, block: list[int], layout: Any) -> str:
    """What a kernel's signature calls a TMA descriptor."""
    return f"tensordesc<{element}{block},{layout!r}>"


def source_of(function: Any, types: tuple[Any, ...], constants: dict[Any, Any], divisors: dict[Any, int]) -> Any:
    """What `triton.compile` takes. The keys are the arguments' paths."""
    signature = dict(zip(parameters_of(function), types, strict=True))
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors.items()}
    return (_GluonSource if function.is_gluon() else ASTSource)(function, signature, constants, attributes)


class _NotCached(BaseException):
    """Passes the handlers of failed compilations."""


def is_cached(source: Any, compile_source: Callable[[Any], object]) -> bool:
    """Whether Triton's cache has all that `compile_source` needs. If this cannot be told, it is put there."""

    def refuse(*args: Any) -> None:
        raise _NotCached

    source.make_ir = refuse  # the first step of a compilation
    try:
        compile_source(source)
    except _NotCached:
        return False
    return True


def ptx_override(ptx: str) -> dict[str, str]:
    """The options with which `triton.compile` assembles this text in place of its own."""
    folder = _cache_manager(hashlib.sha256(ptx.encode()).hexdigest())
    return {"ir_override": folder.get_file("edited.ptx") or folder.put(ptx, "edited.ptx")}


def build_driver() -> None:
    """Leaves in Triton's cache its bindings to the driver, for which it runs a C compiler."""
    if _CudaUtils:
        _CudaUtils()


def build_launcher(compiled: Any) -> None:
    """The same for a kernel's launcher."""
    if _CudaLauncher:
        _CudaLauncher(compiled.src, compiled.metadata)


@functools.cache
def launches_directly() -> bool:
    """Whether Triton's public launch comes down to the call that `starter` makes. A stand-in kernel shows it."""
    calls: list[tuple] = []
    stand_in = SimpleNamespace(function="code", packed_metadata="metadata", run=lambda *args: calls.append(args))
    stand_in._init_handles = stand_in.launch_metadata = lambda *args: None
    try:
        CompiledKernel.__getitem__(stand_in, (2, 3, 1))("argument", stream="stream")
        hooks = (None, triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook)
    except Exception:
        return False
    return calls == [(2, 3, 1, "stream", "code", "metadata", *hooks, "argument")]


Encoder = Callable[[Any], list[Any]]
"""Gives the arguments that stand for a TMA descriptor. They hold no tensor, and serve any number of launches."""


class Starter(NamedTuple):
    """`start(stream, *prefix, *arguments)` launches a loaded kernel."""

    start: Callable[..., None]
    prefix: tuple[Any, ...] = ()
    encoders: tuple[Encoder, ...] = ()
    """One for each descriptor. If there are none, `start` takes the descriptors themselves."""


def starter(compiled: Any, grid: tuple[int, int]) -> Starter:
    if not launches_directly():
        launch = compiled[*grid, 1]
        return Starter(lambda stream, *arguments: launch(*arguments, stream=stream))
    launcher, encoders = _apart_from_encoding(compiled.run)
    no_profiler = (None, None, None)
    prefix = (compiled.function, compiled.packed_metadata, *no_profiler)
    return Starter(functools.partial(launcher.__call__, *grid, 1), prefix, encoders)


def _apart_from_encoding(launcher: Any) -> tuple[Any, tuple[Encoder, ...]]:
    """Triton wraps the launch in a function that encodes every descriptor anew."""
    wrapper = getattr(launcher, "launch", None)
    wrapped = inspect.getclosurevars(wrapper).nonlocals if type(wrapper) is FunctionType else {}
    formats = wrapped.get("tensordesc_meta")
    if not (_encode_descriptor and "launcher" in wrapped and formats and all(formats)):
        return launcher, ()
    bare = copy.copy(launcher)
    bare.launch = wrapped["launcher"]
    unused = [None] * (len(inspect.signature(_encode_descriptor).parameters) - 2)

    def encode(metadata: dict[str, Any], descriptor: Any) -> list[Any]:
        return _encode_descriptor(descriptor, metadata, *unused)

    return bare, tuple(functools.partial(encode, metadata) for metadata in formats)


@functools.cache
def interpreter_scalar() -> Callable[[Any, Any], Any]:
    """Mends Triton's interpreter, and gives a function that makes a typed scalar for it from a NumPy array."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def splat_keeping_masks(builder: Any, kind: Any, scalar: Any) -> Any:
        """The interpreter labels a comparison with its operands' type, so broadcasting it would give integers."""
        is_mask = scalar.data.dtype == bool
        return splat(builder, kind, TensorHandle(scalar.data, triton.language.int1) if is_mask else scalar)

    InterpreterBuilder.create_splat = splat_keeping_masks
    return lambda data, kind: triton.language.tensor(TensorHandle(data, kind), kind)
