"""Notices that a model's weights have changed, in a few dozen microseconds."""

import itertools
import operator

import torch
from torch import Tensor

from torch_ferrum import torch_internals
from torch_ferrum.runner.engine.transfer import Download

_SAMPLED_BYTES = 256


class _WatchedParameter(torch.nn.Parameter):
    """Counts writes through `.data` too, which torch would hide from the version counter."""

    data = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


class WeightWatch:
    """Compares a model's modules, parameters and buffers with what they were when it was made."""

    def __init__(self, *models: torch.nn.Module) -> None:
        modules = itertools.chain.from_iterable(model.modules() for model in models)
        tables = (getattr(module, name) for module in modules for name in torch_internals.MODULE_TABLES)
        self._tables = list(filter(None, tables))
        self._members = self._current_members()
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        for tensor in self._tensors:
            if type(tensor) is torch.nn.Parameter:
                tensor.__class__ = _WatchedParameter
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._versions = list(map(torch_internals.version, self._counted))
        dense = (tensor.detach() for tensor in self._tensors if tensor.is_contiguous() and tensor.numel())
        self._starts = [tensor.view(-1).view(torch.uint8)[:_SAMPLED_BYTES] for tensor in dense]
        self._sample = self._current_sample()

    @property
    def sees_writes(self) -> bool:
        """Torch counts no writes to a tensor that was made in inference mode."""
        return len(self._counted) == len(self._tensors)

    def is_in_place(self) -> bool:
        """Whether the tensors that it knows have kept their memory, so that a captured step may still read it."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def has_moved(self) -> bool:
        members = self._current_members()
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        return not (is_same and self.is_in_place())

    def has_changed(self) -> bool:
        return self.has_moved() or list(map(torch_internals.version, self._counted)) != self._versions

    def reads_differently(self) -> bool:
        """Compares the start of each tensor, which waits for the device. Torch counts no write by a fused optimizer."""
        return not (self.is_in_place() and self._current_sample() == self._sample)

    def _current_sample(self) -> bytes:
        (sample,) = Download([torch.cat(self._starts)]).wait()
        return sample.tobytes()

    def _current_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))
