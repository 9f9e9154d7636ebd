"""Notes a function's launches and torch ops in place of running them."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from torch_ferrum import interrupts
from torch_ferrum.recording import arena, host_reads
from torch_ferrum.recording.arena import Buffer, View
from torch_ferrum.recording.closure import ClosureFinder
from torch_ferrum.recording.diversion import Diversion
from torch_ferrum.recording.memory import Addresses, Storages, written_arguments
from torch_ferrum.recording.replay import Binder, KernelStep, Recording, Step, TorchStep
from torch_ferrum.torch_internals import (
    UNDECLARED_VIEWS,
    EagerDispatchMode,
    decompose,
    eager_stance,
    schema,
    tree_leaves,
    tree_map_only,
)

Result = TypeVar("Result")

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_SHAPED_BY_SHAPES = {aten.amax, aten.cat, aten.floor_divide, aten.gather, aten.masked_fill_, aten.ones_like}
_SHAPED_BY_SHAPES |= {aten.scatter_, aten.scatter_add_, aten.sort, aten.topk}
"""Cheap ops beside the pointwise ones, whose results have the same shapes whatever the values."""


def _updated_elementwise(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The argument that a pointwise op overwrites and returns, if it plainly keeps its shape.

    Such an op needs no trial.
    """
    if torch.Tag.pointwise not in func.tags or not schema(func).is_mutable or len(schema(func).returns) != 1:
        return None
    target = args[0] if schema(func).arguments[0].is_write else kwargs.get("out")
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    shapes = {x.shape for x in inputs}
    if target is None or target.shape not in shapes:
        return None
    return target if all(shape == target.shape[-len(shape) :] for shape in shapes) else None


class _Recorder(EagerDispatchMode):
    """Notes each step in place of running it. It holds no intermediate, so it can tell which ones outlive the run."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
        self.steps: list[Step] = []
        self.buffers: weakref.WeakKeyDictionary[UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self.intermediates: list[Buffer] = []
        self.used: set[Buffer] = set()
        self.returned: set[Buffer] = set()
        self.written = Storages()
        self.closure = ClosureFinder()
        self._literals: dict[UntypedStorage, Tensor] = {}

    def launch(self, kernel: Any, tensors: Sequence[Tensor | None]) -> None:
        self.steps.append(KernelStep(kernel, [None if tensor is None else self._view(tensor) for tensor in tensors]))

    def let_go(self, output: Tensor) -> Tensor | View:
        """Stands in for an output that the function allocated, to find out whether anyone else holds its memory."""
        storage = output.untyped_storage()
        if storage in self._literals and storage.resizable():
            self.written.add(storage)  # the caller may change it
        if type(output) is not Tensor or not (storage in self.buffers or self._writes_to_foreign(storage)):
            return output
        view = self._view(output)
        self.returned.add(view.buffer)
        return view

    def resets(self) -> list[TorchStep]:
        """Steps that give each tensor made from Python data its first values again, if the function changes them."""
        changed = [literal for storage, literal in self._literals.items() if storage in self.written]
        if any(map(self._writes_to_foreign, self._literals)) or not self._targets_live_on():
            raise RuntimeError(
                "a captured function must not write to a NumPy array or a buffer: make its tensor beforehand"
            )
        return [TorchStep(aten.copy_.default, ((self._view(each), each.clone()), {}), [None]) for each in changed]

    def _writes_to_foreign(self, storage: UntypedStorage) -> bool:
        """Memory that is not torch's might be new in each call, or kept between them."""
        return storage in self.written and not storage.resizable()

    def _targets_live_on(self) -> bool:
        """No mode sees `frombuffer` or unpickling, but a tensor that only the recording holds was made during it."""
        held = (each for each in self.used if each.storage is not None and each.storage in self.written)
        targets = {each: weakref.ref(each.storage) for each in held}
        for buffer in targets:
            buffer.storage = None
        for buffer, storage in targets.items():
            buffer.storage = storage()
        return all(buffer.storage is not None for buffer in targets)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:  # from `torch.tensor` and its like
            self._literals[args[0].untyped_storage()] = args[0].detach()
            self.closure.after(args)
        self.closure.before(func, (args, kwargs))
        result = self._record(func, args, kwargs)
        self.closure.after(result)
        return result

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.inplace_view not in func.tags:
            self.written.update(tensor.untyped_storage() for tensor in written_arguments(func, args, kwargs))
        with self:
            if func.namespace == "ferrum":
                return func.redispatch(self._keys, *args, **kwargs)
            # Only its parts say whether an op like `reshape` or `to` copies.
            if (result := decompose(func, *args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view or func.overloadpacket in UNDECLARED_VIEWS or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.overloadpacket in _ALLOCATIONS:
            return self._adopt(func(*args, **kwargs))
        if torch.Tag.data_dependent_output in func.tags:
            host_reads.refuse(func)
        if (target := _updated_elementwise(func, args, kwargs)) is not None:
            self.steps.append(TorchStep(func, tree_map_only(Tensor, self._view, (args, kwargs)), [None]))
            return target
        # The first trial on meta tensors imports torch's compiler, which takes far longer than one on zeros.
        if torch.Tag.pointwise in func.tags or func.overloadpacket in _SHAPED_BY_SHAPES:
            with contextlib.suppress(RuntimeError, IndexError):  # such as a division of integers by zero
                return self._record_torch_op(func, args, kwargs, "cpu")
        return self._record_torch_op(func, args, kwargs, "meta")

    def _record_torch_op(self, func: Any, args: Any, kwargs: Any, trial_device: str) -> Any:
        """A trial on stand-ins gives the shapes of its results."""
        originals: dict[int, Tensor] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            tried = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=trial_device)
            if not tried.is_meta:
                tried.new_empty(0).set_(tried.untyped_storage()).zero_()
            originals[id(tried)] = tensor
            return tried

        def real(tried: Tensor) -> Tensor:
            if (original := originals.get(id(tried))) is not None:
                return original if original.shape == tried.shape else original.resize_(tried.shape)
            return self._adopt(torch.empty_strided(tried.shape, tried.stride(), dtype=tried.dtype, device=device))

        trial_args, trial_kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        device = kwargs.get("device") or next((each.device for each in originals.values() if not each.is_cpu), "cpu")
        if any(argument.name == "device" and argument.kwarg_only for argument in schema(func).arguments):
            trial_kwargs["device"] = torch.device(trial_device)
        try:
            results = tree_map_only(Tensor, real, func(*trial_args, **trial_kwargs))
        except (NotImplementedError, RuntimeError):
            if torch.Tag.dynamic_output_shape in func.tags:
                host_reads.refuse(func)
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
        self.used.add(buffer)
        return View.of(tensor, buffer)


def _uncompiled(function: Callable[[], Result]) -> Result:
    """Inductor's kernels would run at once, unrecorded, and Dynamo would try to compile the recorder."""
    stance = eager_stance()
    with interrupts.assigned(*stance) if stance else contextlib.nullcontext():
        return function()


def record(
    diversion: Diversion,
    bind: Binder,
    function: Callable[[], Result],
    device: torch.device,
    shared: Recording | None,
    borrow: bool,
) -> tuple[Recording, Result]:
    """Even with `borrow` it follows the caller's memory, which costs little."""
    recorder = _Recorder(device)
    with diversion.to(recorder.launch), interrupts.under(host_reads.NoHostReads()), interrupts.dispatching_to(recorder):
        result = _uncompiled(function)
    result = tree_map_only(Tensor, recorder.let_go, result)
    closure = recorder.closure.finish()
    if not borrow and recorder.closure.has_dropped_one and recorder.buffers:
        raise RuntimeError(
            "a captured function must not replace a tensor that it closes over, as `self.h = self.h + x` does: a "
            "replay would read the old one again. Write in place"
        )
    steps = [*recorder.resets(), *recorder.steps]
    for storage, buffer in recorder.buffers.items():
        buffer.storage = storage  # someone still holds it, so it stays where it is
    for buffer in recorder.returned:
        if buffer.storage is None:
            buffer.allocate(device)
    storages = (buffer.storage for buffer in recorder.used if buffer.storage is not None)
    addresses = Addresses(storages)
    dead = [buffer for buffer in recorder.intermediates if buffer.storage is None]
    memory = arena.place(dead, shared.memory if shared else None, device)
    recording = Recording(steps, memory, addresses, None if borrow else closure, recorder.written, diversion, bind)
    return recording, tree_map_only(View, View.tensor, result)
