"""Notes a function's launches and torch ops in place of running them, and replays them."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from torch_ferrum.recording import arena
from torch_ferrum.recording.arena import Buffer, View
from torch_ferrum.recording.diversion import Diversion
from torch_ferrum.torch_internals import (
    EagerDispatchMode,
    decompose,
    schema,
    tree_leaves,
    tree_map_only,
    without_autocast,
)

Result = TypeVar("Result")

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__, Tensor.__dlpack__}


class KernelStep(NamedTuple):
    kernel: Any
    views: list[View | None]


class TorchStep(NamedTuple):
    op: Any
    arguments: tuple[Any, Any]
    results: list[View | None]


Binder = Callable[[Sequence[KernelStep]], Callable[[], None]]
"""A back end's way to replay consecutive launches."""


class Recording:
    def __init__(
        self, steps: Sequence[KernelStep | TorchStep], memory: UntypedStorage, diversion: Diversion, bind: Binder
    ) -> None:
        self.memory = memory
        """Holds the intermediates."""
        self._steps = steps  # owns the plans and storages that the lists point to
        self._diversion = diversion
        self._runs: list[Callable[[], None]] = []
        for kind, group in itertools.groupby(steps, type):
            run: list[Any] = list(group)
            self._runs += [bind(run)] if kind is KernelStep else map(_torch_run, run)

    def replay(self) -> None:
        if self._diversion.sink is not None:
            raise RuntimeError("a captured function cannot be replayed while another is being captured")
        for run in self._runs:
            run()


def _torch_run(step: TorchStep) -> Callable[[], None]:
    (args, kwargs), targets = tree_map_only(View, View.tensor, (step.arguments, step.results))

    @torch.inference_mode()
    def run() -> None:
        with without_autocast():  # any casts are steps of their own
            results = tree_leaves(step.op(*args, **kwargs))
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(result)

    return run


def _refuse(name: object) -> NoReturn:
    raise RuntimeError(f"a captured function must not read a tensor's values on the host, as {name} does")


def _updated_elementwise(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The argument that a pointwise op overwrites and returns, if it plainly keeps its shape.

    Such an op needs no trial on meta tensors. The first of those imports torch's compiler, which takes seconds.
    """
    if torch.Tag.pointwise not in func.tags or not schema(func).is_mutable or len(schema(func).returns) != 1:
        return None
    target = args[0] if schema(func).arguments[0].is_write else kwargs.get("out")
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    shapes = {x.shape for x in inputs}
    if target is None or target.shape not in shapes:
        return None
    return target if all(shape == target.shape[-len(shape) :] for shape in shapes) else None


class _NoHostReads(TorchFunctionMode):
    """Catches the reads that bypass the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            _refuse(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class _Recorder(EagerDispatchMode):
    """Notes each step in place of running it. It holds no intermediate, so it can tell which ones outlive the run."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
        self.steps: list[KernelStep | TorchStep] = []
        self.buffers: weakref.WeakKeyDictionary[UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self.intermediates: list[Buffer] = []

    def launch(self, kernel: Any, tensors: Sequence[Tensor | None]) -> None:
        self.steps.append(KernelStep(kernel, [None if tensor is None else self._view(tensor) for tensor in tensors]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if func.namespace == "ferrum":
                return func.redispatch(self._keys, *args, **kwargs)
            # Only its parts say whether an op like `reshape` or `to` copies.
            if (result := decompose(func, *args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket in _ALLOCATIONS:
            return self._adopt(func(*args, **kwargs))
        if torch.Tag.data_dependent_output in func.tags:
            _refuse(func)
        if (target := _updated_elementwise(func, args, kwargs)) is not None:
            self.steps.append(TorchStep(func, tree_map_only(Tensor, self._view, (args, kwargs)), [None]))
            return target
        return self._record_torch_op(func, args, kwargs)

    def _record_torch_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        originals: dict[int, Tensor] = {}

        def to_meta(tensor: Tensor) -> Tensor:
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor
            return meta

        def from_meta(meta: Tensor) -> Tensor:
            if (original := originals.get(id(meta))) is not None:
                return original if original.shape == meta.shape else original.resize_(meta.shape)
            return self._adopt(torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device))

        meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
        device = kwargs.get("device") or next((each.device for each in originals.values() if not each.is_cpu), "cpu")
        if any(argument.name == "device" and argument.kwarg_only for argument in schema(func).arguments):
            meta_kwargs["device"] = torch.device("meta")
        try:
            results = tree_map_only(Tensor, from_meta, func(*meta_args, **meta_kwargs))
        except (NotImplementedError, RuntimeError):
            if torch.Tag.dynamic_output_shape in func.tags:
                _refuse(func)
            raise
        given = set(map(id, originals.values()))
        fresh = [
            self._view(leaf) if isinstance(leaf, Tensor) and id(leaf) not in given else None
            for leaf in tree_leaves(results)
        ]
        self.steps.append(TorchStep(func, tree_map_only(Tensor, self._view, (args, kwargs)), fresh))
        return results

    def _adopt(self, tensor: Tensor) -> Tensor:
        if tensor.device.type == self._device.type:
            self.buffers[tensor.untyped_storage()] = buffer = Buffer()
            self.intermediates.append(buffer)
        return tensor

    def _view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self.buffers.get(storage) or Buffer(storage)
        buffer.use(len(self.steps), storage.nbytes())
        return View.of(tensor, buffer)


def record(
    diversion: Diversion, bind: Binder, function: Callable[[], Result], device: torch.device, shared: Recording | None
) -> tuple[Recording, Result]:
    recorder = _Recorder(device)
    with diversion.to(recorder.launch), _NoHostReads(), recorder:
        result = function()
    for storage, buffer in recorder.buffers.items():
        buffer.storage = storage  # someone still holds it, so it stays where it is
    dead = [buffer for buffer in recorder.intermediates if buffer.storage is None]
    memory = arena.place(dead, shared.memory if shared else None, device)
    return Recording(recorder.steps, memory, diversion, bind), result
