"""Which back end serves which device. Each is imported on its first call."""

import importlib
from types import ModuleType

import torch

PACKAGES = {"cpu": "torch_ferrum.csrc", "cuda": "torch_ferrum.triton", "mps": "torch_ferrum.mps"}


def module(device: torch.device, name: str) -> ModuleType:
    """The device's planners for the op family `name`, or its `advantage`, `runtime.capture` or `runtime.device`."""
    if device.type not in PACKAGES:
        raise ValueError(f"torch_ferrum has kernels for {', '.join(PACKAGES)}, not for {device.type}")
    return importlib.import_module(f"{PACKAGES[device.type]}.{name}")


def best_device() -> torch.device:
    """The current CUDA GPU if there is one, else the CPU. Metal is untried on a Mac, so it must be asked for."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
