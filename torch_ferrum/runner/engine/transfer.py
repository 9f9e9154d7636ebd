"""Copies between the host and the device that make neither wait."""

import functools
import itertools
from collections.abc import Sequence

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


@functools.cache
def _upload_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _arrived(staged: Tensor, device: torch.device) -> Tensor:
    """On a GPU, it crosses the bus while earlier steps run. In their stream, each copy would leave the device idle."""
    if not is_asynchronous(device):
        return staged.to(device)
    current, side = torch.accelerator.current_stream(device), _upload_stream(device)
    # A stream object holds the one that it replaces, so threads must not enter the same.
    with torch.Stream(side.stream_id, side.device_index, side.device_type):
        tensor = staged.to(device, non_blocking=True)
    current.wait_stream(side)
    tensor.record_stream(current)
    return tensor


class Mailbox:
    """Device memory at a fixed address, through which captured steps get their inputs."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._views = functools.lru_cache(1024)(functools.partial(_views, self._memory))

    def send(self, *arrays: numpy.ndarray) -> Sequence[Tensor]:
        """Uploads the arrays in one copy. Arrays of the same sizes always land at the same, aligned addresses."""
        starts, whole, views = self._views(*[(array.shape, array.dtype) for array in arrays])
        staged = host_buffer(len(whole), whole.device)
        data = staged.numpy()
        for start, array in zip(starts, arrays, strict=True):
            data[start : start + array.nbytes] = array.reshape(-1).view(numpy.uint8)
        whole.copy_(_arrived(staged, whole.device))
        return views


def _views(memory: Tensor, *forms: tuple[tuple[int, ...], numpy.dtype]) -> tuple[list[int], Tensor, tuple[Tensor, ...]]:
    """Where arrays of these shapes and dtypes start in `memory`, the part that they take, and a view of each."""
    arrays = [torch.from_numpy(numpy.empty(*form)) for form in forms]
    *starts, size = itertools.accumulate((a.nbytes + -a.nbytes % ALIGNMENT for a in arrays), initial=0)
    views = (memory[at : at + a.nbytes].view(a.dtype).view(a.shape) for at, a in zip(starts, arrays, strict=True))
    return starts, memory[:size], tuple(views)


def upload(indices: list[int], device: torch.device) -> Tensor:
    staged = host_buffer(8 * len(indices), device).view(torch.int64)
    staged.numpy()[:] = indices
    return _arrived(staged, device)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        self._copies = [tensor.to("cpu", non_blocking=is_asynchronous(device), copy=True) for tensor in tensors]
        self._arrival = torch.get_device_module(device).Event()
        self._arrival.record()

    def wait(self) -> list[numpy.ndarray]:
        self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]
