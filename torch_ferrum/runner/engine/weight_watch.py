"""Notices that a model has changed: its weights, its modules or their settings."""

import itertools
import operator
from collections import defaultdict

import torch
from torch import Tensor

from torch_ferrum import torch_internals
from torch_ferrum.runner.models.decoder import Decoder

_ROW_BYTES = 8 * 4093
"""A prime number of words, so that the rows and columns of the checksum line up with those of no weight."""


class _WatchedParameter(torch.nn.Parameter):
    """Counts writes through `.data` too, which torch would hide from the version counter."""

    data = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


class WeightWatch:
    """Compares a model's modules, their attributes and their tensors with what they were when it was made."""

    def __init__(self, model: Decoder) -> None:
        self._modules = list(model.modules())
        names = ("__dict__", *torch_internals.MODULE_TABLES, *torch_internals.HOOK_TABLES)
        self._tables = [getattr(module, name) for module in self._modules for name in names]
        self._members = self._current_members()
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        for tensor in self._tensors:
            if type(tensor) is torch.nn.Parameter:
                tensor.__class__ = _WatchedParameter
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        self._places = self._current_places()
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._versions = list(map(torch_internals.version, self._counted))
        self._checksum: list[Tensor] | None = None

    def has_moved(self) -> bool:
        """Whether captured steps are out of date."""
        members = self._current_members()
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        return not (is_same and self._current_places() == self._places)

    def has_changed(self) -> bool:
        """As far as torch knows. It counts no write by NumPy, a fused optimizer or a collective."""
        return self.has_moved() or list(map(torch_internals.version, self._counted)) != self._versions

    def read(self) -> None:
        """Notes what the weights hold."""
        self._checksum = self._current_checksum()

    def reads_differently(self) -> bool:
        """Reads every weight, and waits for the device. If they were never read, any of them may have changed."""
        return self._checksum is None or not all(map(torch.equal, self._current_checksum(), self._checksum))

    def _current_checksum(self) -> list[Tensor]:
        """A part for each device, as some tables stay on the host."""
        parts = defaultdict[torch.device, list[Tensor]](list)
        for storage in dict.fromkeys(self._storages):
            memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            parts[storage.device] += (part.view(torch.uint8) for part in _sums(memory))
        return [torch.cat(each) for device, each in parts.items() if device.type != "meta"]

    def _current_places(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in self._tensors]

    def _current_members(self) -> list[object]:
        return [*map(type, self._modules), *itertools.chain.from_iterable(map(dict.values, self._tables))]


def _sums(memory: Tensor) -> tuple[Tensor, ...]:
    """Of the rows and of the columns of its words, then the bytes that are left. Either sum alone would miss a swap."""
    if not (whole := len(memory) // _ROW_BYTES * _ROW_BYTES):
        return (memory,)
    words = memory[:whole].view(-1, _ROW_BYTES).view(torch.int64)
    return words.sum(1), words.sum(0), memory[whole:]
