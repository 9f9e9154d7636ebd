"""Facts about an Apple GPU, and timing on it. CPU tensors get here only under the tests' emulator."""

import platform
import time
from collections.abc import Callable

import torch

from torch_ferrum.mps.runtime.launcher import diversion

COMPUTES_ASYNCHRONOUSLY = False
"""The GPU does, but the runner then needs pinned host memory to stay ahead, and that is untried on a Mac."""
THREAD_SAFE = False
"""Torch can crash when two threads use MPS at once."""

_CACHE_BYTES = 96 << 20  # Metal does not tell; this errs on the large side
_EMULATED_BYTES = 1 << 30


def describe(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"name": "Metal emulator"}
    return {"name": torch.backends.mps.get_name(), "compiler": f"Metal of macOS {platform.mac_ver()[0]}"}


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _EMULATED_BYTES
    return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)


def weight_memory(sizes: list[int], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """An Apple GPU shares the host's."""
    return weight_memory([size], device)[0]


def reserver(device: torch.device) -> None:
    """No memory here grows in place."""


def cache_bytes(device: torch.device) -> int:
    return 0 if device.type == "cpu" else _CACHE_BYTES


def is_capturing() -> bool:
    return diversion.sink is not None


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """Includes the host's time to encode the launches and to wait, which is alike for all candidates."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start
