"""Copies between the host and the device that make neither wait."""

import itertools

import numpy
import torch
from torch import Tensor

from torch_ferrum.launch import ALIGNMENT
from torch_ferrum.ops import backends


def is_asynchronous(device: torch.device) -> bool:
    return backends.module(device, "runtime.device").COMPUTES_ASYNCHRONOUSLY


def host_buffer(size: int, device: torch.device) -> Tensor:
    """Bytes that `device` can fetch on its own. Torch reuses them only once the copies that read them have run."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_asynchronous(device))


class Mailbox:
    """Device memory at a fixed address, through which captured steps get their inputs."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)

    def send(self, *arrays: numpy.ndarray) -> list[Tensor]:
        """Uploads the arrays in one copy. Arrays of the same sizes always land at the same, aligned addresses."""
        *starts, size = itertools.accumulate((a.nbytes + -a.nbytes % ALIGNMENT for a in arrays), initial=0)
        staged = host_buffer(size, self._memory.device)
        data, views = staged.numpy(), []
        for start, array in zip(starts, arrays, strict=True):
            place = slice(start, start + array.nbytes)
            data[place] = array.reshape(-1).view(numpy.uint8)
            views.append(self._memory[place].view(torch.from_numpy(array).dtype).view(array.shape))
        self._memory[:size].copy_(staged, non_blocking=is_asynchronous(self._memory.device))
        return views


def upload(indices: list[int], device: torch.device) -> Tensor:
    staged = host_buffer(8 * len(indices), device).view(torch.int64)
    staged.numpy()[:] = indices
    return staged.to(device, non_blocking=is_asynchronous(device))


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=is_asynchronous(tensor.device), copy=True)
        self._arrival = torch.get_device_module(tensor.device).Event()
        self._arrival.record()

    def wait(self) -> list:
        self._arrival.synchronize()
        return self._copy.tolist()
