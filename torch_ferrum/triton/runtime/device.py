"""Facts about a GPU, and timing on it."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from torch_ferrum.torch_internals import hold_cuda_stream
from torch_ferrum.triton.runtime import virtual_memory
from torch_ferrum.triton.runtime.compiler import ahead
from torch_ferrum.triton.runtime.fallback import first_that_loads as first_that_loads

COMPUTES_ASYNCHRONOUSLY = True
THREAD_SAFE = True


class Hardware(NamedTuple):
    capability: int
    sm_count: int
    shared_bytes: int
    """The most shared memory that one program may use. An SM has a kilobyte more, which it keeps for each program."""
    runs_gluon: bool = True

    def stages(self, stage_bytes: int, most: int, reserved: int = 0) -> int:
        """How many pipeline stages fit in a program's shared memory beside `reserved` bytes. At least one."""
        return max(min((self.shared_bytes - reserved) // stage_bytes, most), 1)

    @property
    def overlaps_launches(self) -> bool:
        """Whether to use programmatic dependent launch (PDL)."""
        return self.capability >= 90 and os.environ.get("FERRUM_PDL") != "0"

    @property
    def has_tcgen05(self) -> bool:
        """Whether the tensor cores are those of the B200, which read no operand from registers."""
        return 100 <= self.capability < 120

    @property
    def has_clusters(self) -> bool:
        """They need an edit of the PTX, which two of Triton's settings rule out."""
        settings = triton.knobs.compilation
        return self.capability >= 90 and not (settings.store_binary_only or settings.override)


STAND_IN = Hardware(capability=80, sm_count=8, shared_bytes=99 << 10, runs_gluon=False)
"""What planners assume for CPU tensors, in Triton's interpreter."""

_properties: Callable[[torch.device], Any] = functools.cache(torch.cuda.get_device_properties)


def hardware(device: torch.device) -> Hardware:
    if device.type == "cpu":
        return STAND_IN
    gpu = _properties(device)
    return Hardware(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def describe(device: torch.device) -> dict[str, str]:
    name = "Triton interpreter" if device.type == "cpu" else _properties(device).name
    capability = "none" if device.type == "cpu" else "sm_{0.major}{0.minor}".format(_properties(device))
    return {"name": name, "capability": capability, "compiler": f"Triton {triton.__version__}"}


def free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def weight_memory(sizes: list[int], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """Bytes on the host that count as the device's, since its kernels reach them over the bus."""
    if device.type == "cpu":
        return weight_memory([size], device)[0]
    return torch.as_tensor(virtual_memory.MappedHostMemory(size, device), device=device)


def reserver(device: torch.device) -> type[virtual_memory.Reservation] | None:
    """What makes memory that grows in place, if the device has such."""
    return virtual_memory.Reservation if virtual_memory.is_supported(device) else None


def cache_bytes(device: torch.device) -> int:
    return _properties(device).L2_cache_size


def is_capturing() -> bool:
    """Whether this thread's launches are only being recorded or compiled."""
    return ahead.wanted is not None or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def seconds(run: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Holds the stream for about 0.2 ms while the host queues the work, so that only the device is timed.
        hold_cuda_stream(400_000)
        start.record()
        run()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
