"""A device-neutral face on torch's caching allocator, which holds every output and workspace.

`device` defaults to the current CUDA GPU, or the CPU if there is none. Torch keeps no cache for the CPU.
"""

import torch

from torch_ferrum.ops.backends import PACKAGES

Device = torch.device | str | None


def has_cache(device: Device = None) -> bool:
    """Whether torch keeps freed memory of this device for reuse."""
    return _resolve(device).type != "cpu"


def cached_bytes(device: Device = None) -> int:
    """Memory that torch holds but no tensor uses; 0 where there is no cache."""
    device = _resolve(device)
    if not has_cache(device):
        return 0
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def empty(device: Device = None) -> None:
    """Returns cached memory to the driver, on all GPUs. A block stays while a tensor uses any part of it."""
    if has_cache(device):
        torch.get_device_module(_resolve(device)).empty_cache()


def enable(device: Device = None) -> bool:
    """Turns caching on, for all GPUs. Returns False, and changes nothing, where there is no switch."""
    return _switch(device, on=True)


def disable(device: Device = None) -> bool:
    """Turns caching off, for all GPUs, and empties the cache. Returns False where there is no switch.

    Every output then costs a call to the driver, and `capture` fails.
    """
    switched = _switch(device, on=False)
    empty(device)
    return switched


def _switch(device: Device, *, on: bool) -> bool:
    if _resolve(device).type != "cuda":
        return False
    torch.cuda.init()  # Before this, torch ignores the switch.
    if torch.cuda.get_allocator_backend() != "native":
        return False
    torch.cuda.memory.caching_allocator_enable(on)
    return True


def _resolve(device: Device) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if device.type not in PACKAGES:
        raise ValueError(f"device must be {' or '.join(PACKAGES)}, got {device}")
    if not torch.get_device_module(device).is_available():
        raise ValueError(f"device must be present, got {device} and torch sees no {device.type.upper()} device")
    return device
