"""Brings the tokens that each row's constraint allows to the device, as one bit each."""

import numpy
import torch
from torch import Tensor

from torch_ferrum.runner.constraints import Constraint, fill_bitmasks
from torch_ferrum.runner.engine.transfer import host_buffer, is_asynchronous


class TokenMasks:
    def __init__(self, max_rows: int, vocabulary: int, device: torch.device) -> None:
        self._bits = torch.zeros(max_rows, 4 * -(-vocabulary // 32), dtype=torch.uint8, device=device)
        bits_of_bytes = numpy.unpackbits(numpy.arange(256, dtype=numpy.uint8), bitorder="little")
        self._unpacked = torch.from_numpy(bits_of_bytes).view(torch.int64).to(device)

    def send(self, constraints: list[Constraint | None]) -> None:
        """Into the first rows. None allows every token."""
        target = self._bits[: len(constraints)]
        staged = host_buffer(target.numel(), target.device).view(target.shape)
        fill_bitmasks(constraints, staged.numpy())
        target.copy_(staged, non_blocking=is_asynchronous(target.device))

    def unpack(self, rows: int, vocabulary: int) -> Tensor:
        """Looks up eight bools at a time."""
        words = self._unpacked.index_select(0, self._bits[:rows].flatten().int())
        return words.view(torch.bool).view(rows, -1)[:, :vocabulary]
