"""Packs a recording's intermediates into one allocation, so that replays stay small and warm in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from torch_ferrum.launch import Spec
from torch_ferrum.torch_internals import negated_view

_ALIGNMENT = 64  # as torch's allocator gives


@dataclass(eq=False)
class Buffer:
    """The memory behind some tensors, and the steps that need it. An intermediate has no storage until it is placed."""

    storage: UntypedStorage | None = None
    offset: int = 0
    size: int = 0
    steps: range = range(0)
    _owner: UntypedStorage | None = None

    def use(self, step: int, size: int) -> None:
        self.size = max(self.size, -(-size // _ALIGNMENT) * _ALIGNMENT)
        self.steps = range(self.steps.start if self.steps else step, step + 1)

    def allocate(self, device: torch.device) -> None:
        """Gives an output memory of its own, which stays valid even if the output leaves it.

        A multiprocessing queue moves a tensor to shared memory from another thread, perhaps in the middle of a replay.
        """
        self._owner = UntypedStorage(self.size, device=device)
        self.storage = self._owner[:] if device.type == "cpu" and self.size else self._owner


@dataclass(frozen=True)
class View:
    """A tensor that does not keep its memory."""

    buffer: Buffer
    spec: Spec
    offset: int
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, tensor: Tensor, buffer: Buffer) -> "View":
        offset = int(tensor.storage_offset()) * tensor.itemsize
        return cls(buffer, Spec.of(tensor), offset, tensor.is_conj(), tensor.is_neg())

    def address(self) -> int:
        assert self.buffer.storage is not None
        return self.buffer.storage.data_ptr() + self.buffer.offset + self.offset

    def tensor(self) -> Tensor:
        assert self.buffer.storage is not None
        tensor = torch.empty(0, dtype=self.spec.dtype, device=self.spec.device)
        start = (self.buffer.offset + self.offset) // tensor.itemsize
        tensor.set_(self.buffer.storage, start, self.spec.shape, self.spec.strides)
        tensor = tensor.conj() if self.conjugated else tensor
        return negated_view(tensor) if self.negated else tensor


def place(buffers: Sequence[Buffer], spare: UntypedStorage | None, device: torch.device) -> UntypedStorage:
    """Puts each buffer in the lowest gap that is free during its steps. Uses `spare` if that is large enough."""
    live: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.steps.start):
        live = sorted(
            (other for other in live if other.steps.stop > buffer.steps.start), key=lambda other: other.offset
        )
        for other in live:
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = max(buffer.offset, other.offset + other.size)
        live.append(buffer)
    size = max((buffer.offset + buffer.size for buffer in buffers), default=0)
    memory = spare if spare is not None and spare.nbytes() >= size else UntypedStorage(size, device=device)
    for buffer in buffers:
        buffer.storage = memory
    return memory
