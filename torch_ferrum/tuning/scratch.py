"""Stand-ins for the caller's tensors, with the same strides and alignment."""

import math

import torch
from torch import Tensor

from torch_ferrum.launch import Spec

GUARD_BYTES = 256
"""On each side. An address also keeps its remainder by this, which covers what any library looks at."""

_PERIOD = 8191  # a prime, so that no row width is in step with it
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def span_bytes(tensor: Tensor) -> int:
    return Spec.of(tensor).span * tensor.itemsize


def bits(flat: Tensor) -> Tensor:
    """A view under which NaN equals itself."""
    return flat.view(_INTEGERS.get(flat.itemsize, torch.int64))


class Scratch:
    """`tensor` lies as the original does, inside `memory`, which also covers its gaps and the guards."""

    def __init__(self, original: Tensor) -> None:
        self._original, size = original, original.itemsize
        self.memory = original.new_empty((span_bytes(original) + 3 * GUARD_BYTES) // size)
        self._offset = (GUARD_BYTES + (original.data_ptr() - self.memory.data_ptr()) % GUARD_BYTES) // size
        self.tensor = self.within(self.memory)
        self.memory.fill_(math.nan if original.is_floating_point() else 1)

    def within(self, memory: Tensor) -> Tensor:
        """The tensor's elements in a copy of `memory`."""
        return memory.as_strided(self._original.shape, self._original.stride(), self._offset)

    def load(self) -> None:
        """Takes the original's values, with floats shrunk unevenly: equal rows would hide a mix-up of rows."""
        span = Spec.of(self._original).span
        if span < self._original.numel() or 0 in self._original.stride():  # `copy_` refuses repeated elements
            self.memory[self._offset :][:span] = self._original.as_strided((span,), (1,))
        else:
            self.tensor.copy_(self._original)
        if self.memory.is_floating_point():
            factors = torch.empty(_PERIOD, device="cpu").uniform_(0.5, 1, generator=torch.Generator().manual_seed(0))
            factors, rest = factors.to(self.memory), len(self.memory) % _PERIOD
            self.memory[:rest] *= factors[:rest]
            self.memory[rest:].view(-1, _PERIOD).mul_(factors)
