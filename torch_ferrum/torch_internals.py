"""Every private name of torch that the package uses, apart from the compiler's, which `inductor_internals` has.

Any release may move one. Where a public path does the same job, that takes over and only speed is lost. Otherwise the
feature that needs the name raises when it is used, and the import still succeeds.
"""

import contextlib
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

missing: list[str] = []
"""The names that this release of torch lacks."""


def find(path: str, fallback: Any = None) -> Any:
    """The object at `module:attribute`. If it is gone, `fallback`, or else a class that raises when it is used."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path)
    if fallback is not None:
        return fallback

    name = path.replace(":", ".").rstrip(".")

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"this feature of torch_ferrum needs {name}, which torch {torch.__version__} does not have")

    return type(f"missing {name}", (), {"__new__": refuse})


TorchDispatchMode: Any = find("torch.utils._python_dispatch:TorchDispatchMode")
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
is_in_dispatch_mode = find("torch.utils._python_dispatch:is_in_torch_dispatch_mode")
tree_leaves = find("torch.utils._pytree:tree_leaves")
tree_map_only = find("torch.utils._pytree:tree_map_only")
negated_view = find("torch:_neg_view")
BEFORE_SWAP = "_use_count"
"""The method that `swap_tensors` calls on both tensors before it changes either."""
use_count = find(f"torch:Tensor.{BEFORE_SWAP}")

UNDECLARED_VIEWS = {
    find(f"torch:ops.aten.{name}", False) for name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
}
"""Ops whose results share their argument's memory, though their schemas do not say so."""

increment_version = find("torch:_C._increment_version", torch.autograd.graph.increment_version)
forward_ad_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level", 0)
"""Negative if no tensor can have a tangent."""
is_transformed = find("torch:_C._are_functorch_transforms_active", lambda: False)
"""Whether the caller runs under `vmap`, `grad` or another of `torch.func`."""
hold_cuda_stream = find("torch.cuda:_sleep", lambda cycles: None)
has_amx = find("torch.cpu:_is_amx_tile_supported", lambda: False)
has_bf16_products = find("torch.cpu:_is_avx512_bf16_supported", lambda: False)
enable_amx = find("torch.cpu:_init_amx", lambda: False)


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not hide its handler from Dynamo, since that imports Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module keeps the attributes that are not in its `__dict__`."""
version = operator.attrgetter("_version")
"""Of a tensor: counts the writes to it and to its views."""
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = tuple(find(f"torch.nn.modules.module:_global{name}", {"unknown": None}) for name in HOOK_TABLES)


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether a call runs other code than its class's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or GLOBAL_HOOKS[0] or GLOBAL_HOOKS[1]
    return bool(hooks) or "forward" in module.__dict__


def hidden_from_dynamo(mode: Any) -> Any:
    """The mode for use around compiled functions, if there can be any."""
    return _hidden(mode) if "torch._dynamo.eval_frame" in sys.modules else mode


@functools.cache
def _hidden(mode: Any) -> type:
    return type(mode.__name__, (mode,), {"__torch_dispatch__": torch.compiler.disable(mode.__torch_dispatch__)})


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def version_of(tensor: Tensor) -> int:
    """How often autograd has seen it written."""
    return tensor._version


_has_kernel = find("torch:_C._dispatch_has_kernel_for_dispatch_key", False)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op as the ops it is made of, as eager does. NotImplemented for any other op."""
    if not (_has_kernel and hasattr(op, "_op_dk")):
        return op.decompose(*args, **kwargs)  # prefers the compiler's Python versions, once those are imported
    key = torch.DispatchKey.CompositeImplicitAutograd
    return op._op_dk(key, *args, **kwargs) if _has_kernel(op.name(), key.name) else NotImplemented


def _any_requires_grad(*args: Any, **kwargs: Any) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in (*args, *kwargs.values()))


any_requires_grad = find("torch:_C._any_requires_grad", _any_requires_grad)
below_autograd = find("torch:_C._AutoDispatchBelowAutograd", torch.no_grad)


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    off = functools.partial(torch.autocast, enabled=False)
    with off("cpu"), off("cuda"), off("mps"):
        yield


without_autocast = find("torch:_C._DisableAutocast", _without_autocast)


def _convolution(*args: Any) -> Tensor:
    *operands, benchmark, deterministic, enabled, allow_tf32 = args
    with torch.backends.cudnn.flags(enabled, benchmark, deterministic=deterministic, allow_tf32=allow_tf32):
        return torch.convolution(*operands)


convolution = find("torch:_convolution", _convolution)
"""`torch.convolution`, then cuDNN's switches: benchmark, deterministic, enabled and allow_tf32."""

_dispatch_modes = find("torch:_C._len_torch_dispatch_stack", lambda: 1)
has_function_mode = find("torch:_C._is_torch_function_mode_enabled", lambda: True)
without_function_modes = find("torch:_C.DisableTorchFunction")
_function_mode_stack = find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_DefaultDevice = find("torch.utils._device:DeviceContext")
_is_profiled = find("torch:_C._autograd._profiler_enabled", lambda: True)


def function_modes_are_harmless(*others: type) -> bool:
    """Whether each is one of these, or that of `torch.set_default_device` and of `with torch.device(...)`."""
    return all(type(mode) in (_DefaultDevice, *others) for mode in _function_mode_stack())


def is_watched() -> bool:
    """Whether a mode or the profiler would see this thread's calls to the dispatcher."""
    return bool(_dispatch_modes() or has_function_mode() or _is_profiled())


current_cuda_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # only in CUDA builds
current_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_DIRECT_ALLOCATORS = {kind: find(f"torch:_C._dynamo.guards._empty_strided_{kind}", False) for kind in ("cpu", "cuda")}


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty_strided`, at its quickest."""
    dispatched = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    # Inductor's way in takes less than half the time, but dispatch modes, such as a capture, would not see it.
    direct, modes = _DIRECT_ALLOCATORS.get(device.type), _dispatch_modes
    if not direct:
        return dispatched
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return lambda: dispatched() if modes() else direct(shape, strides, dtype)
    index, current = device.index, current_cuda_device
    return lambda: dispatched() if modes() or current() != index else direct(shape, strides, dtype)


_TensorGuards = find("torch:_C._dynamo.guards.TensorGuards", False)


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether its arguments are of the same kinds as these strided tensors, and laid out alike. It holds none.

    It may also say no under another mode of torch's.
    """
    if _TensorGuards:
        sizes, strides = [[*each.shape] for each in tensors], [[*each.stride()] for each in tensors]
        check = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        if check(*tensors):  # it refuses a tensor that comes twice
            return check
    layouts = [*map(_layout, tensors)]
    return lambda *others: [*map(_layout, others)] == layouts


def _layout(x: Any) -> tuple[Any, ...] | None:
    is_strided = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    return (type(x), x.dtype, x.device, x.shape, x.stride(), x.is_neg()) if is_strided else None


stop_allocating_to_pool = find("torch.cuda.memory:_cuda_endAllocateToPool", lambda device, pool: None)
InferenceMode = find("torch:_C._InferenceMode", torch.inference_mode)
"""Enters and leaves in C++, where no interrupt can land."""
function_modes = find("torch:_C._len_torch_function_stack")
_pop_function_mode = find("torch:_C._pop_torch_function_stack")
_pop_dispatch_mode = find("torch:_C._pop_torch_dispatch_stack")
_mode_flags = vars(find("torch.utils._python_dispatch:"))
_tell_dynamo = find("torch:_C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals", lambda flag: None)
_FLAG_NAMES = [name for name in _mode_flags if name.startswith("_is_in_")]


def eager_stance() -> tuple[object, str, object] | None:
    """The assignment by which `torch.compiler.set_stance` turns compiled functions off, if there can be any."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return (eval_frame, "_stance", eval_frame.DynamoStance("force_eager")) if eval_frame else None


def function_mode_restorer() -> Callable[[], None]:
    """Gives a function that ends every function mode entered since. Unlike a mode's `__exit__`, it can be repeated."""
    depth = function_modes()

    def restore() -> None:
        while function_modes() > depth:
            _pop_function_mode()

    return restore


def dispatch_mode_restorer() -> Callable[[], None]:
    """The same for dispatch modes. It also restores the flags that they set, which all threads share."""
    depth, flags = _dispatch_modes(), {name: _mode_flags[name] for name in _FLAG_NAMES}

    def restore() -> None:
        _mode_flags.update(flags)
        _tell_dynamo(flags.get("_is_in_any_mode_without_ignore_compile_internals", False))
        while _dispatch_modes() > depth:
            _pop_dispatch_mode(None)

    return restore
