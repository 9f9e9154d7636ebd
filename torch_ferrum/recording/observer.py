"""For a device that records its own graph: finds the tensors that the graph depends on."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_ferrum.recording.memory import Storages, written_arguments
from torch_ferrum.torch_internals import TorchDispatchMode, tree_leaves


def _plain_tensors(values: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, torch.nn.Parameter))
    return [tensor for tensor in tensors if tensor.layout == torch.strided]


class Observer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._made = Storages()
        self.written = Storages()
        self.used: set[UntypedStorage] = set()
        """The memory that the function did not make itself."""
        self.constants: list[tuple[Tensor, Tensor]] = []
        """Each such tensor in the host's memory, and the values that went into the graph."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function keeps its own kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            self._made.add(args[0].untyped_storage())
        given = _plain_tensors((args, kwargs))
        for tensor in _plain_tensors([*written_arguments(func, args, kwargs)]):
            self.written.add(tensor.untyped_storage())
            if self._is_callers_on_host(tensor) and not (tensor.is_pinned() and self._any_on_device(given)):
                self._refuse(f"write to a tensor on {tensor.device}, as {func} does")
        for tensor in given:
            if tensor.untyped_storage() not in self._made:
                self.used.add(tensor.untyped_storage())
        result = func(*args, **kwargs)
        self._note_results(func, given, _plain_tensors(result))
        return result

    def _note_results(self, func: Any, given: list[Tensor], results: list[Tensor]) -> None:
        made = [tensor for tensor in results if tensor.untyped_storage() not in self.used]
        self._made.update(tensor.untyped_storage() for tensor in made)
        if torch.Tag.nondeterministic_seeded in func.tags and not self._any_on_device(results):
            self._refuse(f"draw random numbers elsewhere, as {func} does")
        if func.is_view and not made:
            return
        for tensor in filter(self._is_callers_on_host, given):
            if not (tensor.is_pinned() and tensor.dim() and self._any_on_device(results)):  # a copy is in the graph
                self.constants.append((tensor.detach(), tensor.clone()))

    def _is_callers_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage() not in self._made

    def _any_on_device(self, tensors: list[Tensor]) -> bool:
        return any(tensor.device.type == self._device.type for tensor in tensors)

    def _refuse(self, action: str) -> None:
        raise RuntimeError(f"a function captured on {self._device} must not {action}: a replay would skip that")
