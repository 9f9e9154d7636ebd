"""For a device that records its own graph: finds the tensors that the graph depends on."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_ferrum.recording.closure import ClosureFinder, plain_tensors
from torch_ferrum.recording.memory import Storages, written_arguments
from torch_ferrum.torch_internals import EagerDispatchMode


class Observer(EagerDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._made = Storages()
        self.written = Storages()
        self.used: set[UntypedStorage] = set()
        """The memory that the function did not make itself."""
        self.closure = ClosureFinder()
        self.constants: list[tuple[Tensor, Tensor]] = []
        """Each such tensor in the host's memory, and the values that went into the graph."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function keeps its own kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:  # from `torch.tensor` and its like
            self._made.add(args[0].untyped_storage())
            self.closure.after(args)
        given = plain_tensors((args, kwargs))
        self.closure.before(func, given)
        self.used.update(tensor.untyped_storage() for tensor in given if tensor.untyped_storage() not in self._made)
        for tensor in plain_tensors([*written_arguments(func, args, kwargs)]):
            self.written.add(tensor.untyped_storage())
            if self._stays_outside(tensor, given):
                self._refuse(f"write to a tensor on {tensor.device}, as {func} does")

        result = func(*args, **kwargs)
        if isinstance(result, list):  # a C++ op may leave some undefined, and torch takes no None back in a list
            result = [torch.empty(0) if each is None else each for each in result]
        results = plain_tensors(result)
        self.closure.after(results)
        if torch.Tag.nondeterministic_seeded in func.tags and not self._any_on_device(results):
            self._refuse(f"draw random numbers elsewhere, as {func} does")
        made = {tensor.untyped_storage() for tensor in results} - self.used
        self._made.update(made)
        if made or not func.is_view:
            read = (tensor for tensor in given if self._stays_outside(tensor, given + results))
            self.constants += [(tensor.detach(), tensor.clone()) for tensor in read]
        return result

    def _stays_outside(self, tensor: Tensor, operands: list[Tensor]) -> bool:
        """Whether it is the caller's, in memory that the graph cannot reach. A graph can copy pinned memory."""
        if not tensor.is_cpu or tensor.untyped_storage() in self._made:
            return False
        return not (tensor.dim() and tensor.is_pinned() and self._any_on_device(operands))

    def _any_on_device(self, tensors: list[Tensor]) -> bool:
        return any(tensor.device.type == self._device.type for tensor in tensors)

    def _refuse(self, action: str) -> None:
        raise RuntimeError(f"a function captured on {self._device} must not {action}: a replay would skip that")
